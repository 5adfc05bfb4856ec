"""A key group's state: immutable blocks of columns, in runs that are sorted by the key's hash.

An epoch adds a run, and runs of like size are merged. So a checkpoint stores only the blocks that are new,
and going back to an earlier state costs nothing. Blocks stay in memory while they fit, and then go to disk.
"""

import sqlite3
import threading
import weakref
from bisect import bisect_left, bisect_right
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import count
from typing import cast

import polars as pl

from plait.jobs.stored import BEGINNING, Outline
from plait.streams import rows
from plait.streams.rows import DUE, HASH, KEY, NEVER, RESERVED, Frame

BLOCK_BYTES = 2 << 20
MERGED_AT_ONCE_BYTES = 16 << 20
FEWEST_RUNS_MERGED = 4
_HASHES = 1 << 32
_RUN = RESERVED + "run"


class Block:
    def __init__(self, store: "Store", number: int, outline: Outline, frame: Frame) -> None:
        self.store = store
        self.number = number
        self.outline = outline
        self.stored: int | None = None  # its position in the log, once a checkpoint has it
        self.in_memory: Frame | None = frame
        self.on_disk = False
        self.quiet = (BEGINNING, outline.first_due)  # no row is due strictly between these

    @property
    def frame(self) -> Frame:
        return self.store.read(self)


class Store:
    """One worker's blocks. Its file has no name, so nothing is left behind however the worker ends."""

    def __init__(self, memory_bytes: int) -> None:
        self._room = memory_bytes
        self._numbers = count()
        self._lock = threading.Lock()
        self._recent: OrderedDict[int, tuple[weakref.ref[Block], int]] = OrderedDict()
        self._dead: deque[int] = deque()
        self._disk = sqlite3.connect("", isolation_level=None, check_same_thread=False)
        self._disk.execute("PRAGMA journal_mode = OFF")
        self._disk.execute("CREATE TABLE blocks (number INTEGER PRIMARY KEY, data BLOB)")
        weakref.finalize(self, self._disk.close)

    def add(self, frame: Frame, size: int) -> Block:
        hashes, due = frame[HASH], frame[DUE]
        outline = Outline(len(frame), size, hashes[0], hashes[-1], cast(int, due.min()), cast(int, due.max()))
        block = Block(self, next(self._numbers), outline, frame)
        weakref.finalize(block, self._dead.append, block.number)
        with self._lock:
            self._keep(block)
        return block

    def read(self, block: Block) -> Frame:
        with self._lock:
            if (frame := block.in_memory) is None:
                found = self._disk.execute("SELECT data FROM blocks WHERE number = ?", [block.number])
                frame = block.in_memory = rows.decode(found.fetchone()[0])
                self._keep(block)
            else:
                self._recent.move_to_end(block.number)
            return frame

    def _keep(self, block: Block) -> None:
        while self._dead:
            number = self._dead.popleft()
            self._room += self._recent.pop(number, (None, 0))[1]
            self._disk.execute("DELETE FROM blocks WHERE number = ?", [number])
        self._recent[block.number] = (weakref.ref(block), block.outline.bytes)
        self._room -= block.outline.bytes
        while self._room < 0:
            _, (reference, size) = self._recent.popitem(last=False)
            self._room += size
            if (oldest := reference()) and oldest.in_memory is not None:
                if not oldest.on_disk:
                    data = rows.encode(oldest.in_memory)
                    self._disk.execute("INSERT INTO blocks VALUES (?, ?)", [oldest.number, data])
                oldest.in_memory, oldest.on_disk = None, True


Run = tuple[Block, ...]


@dataclass(frozen=True)
class Table:
    """Rows that are due at or before `watermark` are spent, and go when it is convenient.

    With `replaces`, the rows that are added for a key take the place of those it had.
    """

    store: Store
    replaces: bool
    combine: Callable[[Frame], Frame] | None = None  # makes fewer rows that mean the same
    runs: tuple[Run, ...] = ()  # oldest first
    watermark: int = BEGINNING

    @property
    def blocks(self) -> list[Block]:
        return [block for run in self.runs for block in run]

    def add(self, frame: Frame) -> "Table":
        if not len(frame):
            return self
        runs = (*self.runs, self._run(frame))
        first, newer = len(runs) - 1, _rows_in(runs[-1])
        while first and _rows_in(runs[first - 1]) <= 2 * newer:
            first -= 1
            newer += _rows_in(runs[first])
        if len(runs) - first >= FEWEST_RUNS_MERGED:
            runs = (*runs[:first], self._merged(runs[first:], oldest=first == 0))
        return replace(self, runs=tuple(filter(None, runs)))

    def find(self, keys: Frame) -> Frame | None:
        """The live rows of the keys that this frame has, and of any others with their hashes."""
        if not self.runs:
            return None
        hashes = keys[HASH].unique().sort()
        listed = hashes.to_list()
        found = self._current([[_matches(block, hashes, listed) for block in run] for run in self.runs])
        return _some(found.filter(found[DUE] > self.watermark)) if found is not None else None

    def due(self, through: int) -> Frame | None:
        """The rows that become spent as the watermark goes there."""
        if not (parts := list(self._coming(through))):
            return None
        found = self.find(rows.stacked(parts)) if self.replaces else rows.stacked(parts)
        return _some(found.filter(found[DUE] <= through)) if found is not None else None

    def reach(self, wanted: int, max_rows: int) -> int:
        """How far the watermark can go at once: to `wanted`, unless that makes too many rows due."""
        if sum(block.outline.rows for block in self.blocks if block.outline.first_due <= wanted) <= max_rows:
            return wanted
        counts = [part[DUE].value_counts() for part in self._coming(wanted)]
        if not counts:
            return wanted
        by_due = pl.concat(counts).group_by(DUE).sum().sort(DUE)
        enough = by_due.filter(pl.col("count").cum_sum() >= max_rows)
        return int(enough[DUE][0]) if len(enough) else wanted

    def advance(self, watermark: int) -> "Table":
        runs = (
            # A spent row must go on hiding those that it replaced.
            run if self.replaces and number else tuple(b for b in run if b.outline.last_due > watermark)
            for number, run in enumerate(self.runs)
        )
        return replace(self, runs=tuple(filter(None, runs)), watermark=watermark)

    def _coming(self, through: int) -> Iterator[Frame]:
        for block in self.blocks:
            after, before = block.quiet
            if through <= self.watermark or (after <= self.watermark and through < before):
                continue
            frame = block.frame
            later = frame[DUE].filter(frame[DUE] > through).min()
            block.quiet = (through, NEVER if later is None else cast(int, later))
            if len(part := frame.filter(frame[DUE].is_between(self.watermark, through, closed="right"))):
                yield part

    def _current(self, by_run: list[list[Frame | None]]) -> Frame | None:
        """Rows from several runs as one frame, without those that were replaced."""
        some = [[part for part in parts if part is not None] for parts in by_run]
        frames = [rows.stacked(parts) for parts in some if parts]
        if len(frames) < 2 or not self.replaces:
            return rows.stacked(frames) if frames else None
        numbered = [
            frame.hstack([pl.Series(_RUN, [number], pl.UInt8).new_from_index(0, len(frame))])
            for number, frame in enumerate(frames)
        ]
        newest = rows.stacked(numbered).filter(pl.col(_RUN) == pl.col(_RUN).max().over(KEY))
        return rows.without(newest, _RUN)

    def _merged(self, runs: tuple[Run, ...], *, oldest: bool) -> Run:
        """A range of hashes at a time, so that memory does not limit their size."""
        ranges = 1 + sum(block.outline.bytes for run in runs for block in run) // MERGED_AT_ONCE_BYTES
        merged: Run = ()
        for number in range(ranges):
            first, last = _HASHES * number // ranges, _HASHES * (number + 1) // ranges - 1
            frame = self._current([[_between(block, first, last) for block in run] for run in runs])
            if frame is not None and (oldest or not self.replaces):
                frame = _some(frame.filter(frame[DUE] > self.watermark))
            if frame is not None:
                merged += self._run(self.combine(frame) if self.combine else frame)
        return merged

    def _run(self, frame: Frame) -> Run:
        pieces = list(rows.pieces(frame.sort(HASH, maintain_order=True).rechunk(), BLOCK_BYTES))
        # A slice would keep the whole in memory.
        return tuple(
            self.store.add(piece if len(pieces) == 1 else rows.decode(data), len(data))
            for piece, data in pieces
        )


def _rows_in(run: Run) -> int:
    return sum(block.outline.rows for block in run)


def _some(frame: Frame) -> Frame | None:
    return frame if len(frame) else None


def _between(block: Block, first: int, last: int) -> Frame | None:
    outline = block.outline
    if outline.last_hash < first or last < outline.first_hash:
        return None
    frame = block.frame
    if first <= outline.first_hash and outline.last_hash <= last:
        return frame
    return _some(frame.filter(frame[HASH].is_between(first, last)))


def _matches(block: Block, hashes: pl.Series, listed: list[int]) -> Frame | None:
    """`hashes` are sorted and distinct, and `listed` has the same."""
    outline = block.outline
    start, stop = bisect_left(listed, outline.first_hash), bisect_right(listed, outline.last_hash)
    if start == stop:
        return None
    return _some(block.frame.filter(pl.col(HASH).is_in(pl.lit(hashes[start:stop]).implode())))
