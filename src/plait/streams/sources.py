"""Turns a topic's JSON records into rows. A record that does not fit becomes a dead letter."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import polars as pl

from plait.columns import Decoder
from plait.jobs.stored import BEGINNING, DOUBTFUL
from plait.streams.layouts import VALUE, common_layout
from plait.streams.outputs import Outputs
from plait.streams.rows import MARK, POSITION, ROWS_AT_ONCE, TIME, Frame, framed, in_order, integers
from plait.streams.times import TimeColumn, in_words

Records = tuple[Sequence[bytes | None], Sequence[int]]  # values and positions


class Run(NamedTuple):
    """Records of one partition, in order. `mark` is that partition's watermark before them."""

    pieces: Iterable[Records]
    mark: int
    stamps: Iterable[tuple[int, int | None]]  # positions and timestamps, which are seldom needed


@dataclass(eq=False)
class Source:
    topic: str
    schema: pl.Schema
    optional: Collection[str]
    time: TimeColumn | None
    lateness: int
    max_ahead: int | None

    def __post_init__(self) -> None:
        self._decoder = Decoder(self.schema, optional=self.optional)

    def rows(
        self, runs: Sequence[Run], out: Outputs, *, aside: bool = False
    ) -> tuple[Frame | None, list[int]]:
        """The rows in total order, and each partition's watermark after them.

        `aside` says that another thread needs the interpreter meanwhile.
        """
        frames, marks = [], []
        for run in runs:
            read = self._read_aside if aside else self._read
            frame, mark = read(_evened(run.pieces), out), run.mark
            if self.time and len(frame):
                frame, mark = self._timed(frame, self.time, run, out)
            frames.append(frame)
            marks.append(mark)
        frames = [frame for frame in frames if len(frame)]
        return in_order(frames) if len(frames) > 1 else next(iter(frames), None), marks

    def _read(self, pieces: Iterable[Records], out: Outputs) -> Frame:
        parts = [self._columns(values, positions, out) for values, positions in pieces]
        return parts[0] if len(parts) == 1 else pl.concat(parts, rechunk=True)

    def _read_aside(self, pieces: Iterator[Records], out: Outputs) -> Frame:
        pieces = chain([first := next(pieces)], pieces)
        if (layout := common_layout(first[0], self.schema)) is None:
            return self._read(pieces, out)
        read, others = layout.read(_undecoded(pieces))
        if not len(others):
            return read
        rest = (
            (some[VALUE].to_list(), some[POSITION].to_list()) for some in others.iter_slices(ROWS_AT_ONCE)
        )
        return in_order([read, self._read(rest, out)])

    def _columns(self, values: Sequence[bytes | None], positions: Sequence[int], out: Outputs) -> Frame:
        columns, misfits = self._decoder.decode(values)
        if misfits:
            for index, cause in sorted(misfits.items()):
                out.bury("undecodable", f"topic {self.topic}: {cause}", positions[index], values[index])
            positions = [position for index, position in enumerate(positions) if index not in misfits]
        return framed(*columns, integers(POSITION, positions))

    def _timed(self, frame: Frame, time: TimeColumn, run: Run, out: Outputs) -> tuple[Frame, int]:
        """A row is judged by its own partition alone, so no order of reading can make it late."""
        frame = frame.hstack([time.read(frame[time.name])])
        if frame[TIME].has_nulls():
            missing = frame[TIME].is_null()
            detail = f"topic {self.topic}: {time.name} is null, or not a time in the years 1 to 9999"
            if time.dtype.is_numeric():
                detail += f" with time_unit={time.unit!r}"
            out.bury_rows("undecodable", detail, frame.filter(missing))
            frame = frame.filter(~missing)
        marks = integers(MARK, [run.mark]).append(frame[TIME] - self.lateness).cum_max()
        if (ahead := self.max_ahead) and marks[-1] - run.mark > ahead and (marks.diff() > ahead).any():
            marks = integers(MARK, [run.mark, *self._credible_marks(frame, run, ahead)])
            detail = (
                f"topic {self.topic}: {time.name} is more than max_ahead={in_words(ahead)!r} after both"
                " the record's timestamp and its partition's newest time"
            )
            out.bury_rows("early", detail, frame.filter(early := marks.slice(1).is_null()))
            frame, marks = frame.filter(~early), marks.drop_nulls()
        return frame.hstack([marks.slice(1)]), marks[-1]

    def _credible_marks(self, frame: Frame, run: Run, ahead: int) -> Iterator[int | None]:
        """The watermark after each row, or None for one that is early. It rests on the log alone.

        Times that are in the future already, as in a simulation, may leap as far again.
        """
        stamps, mark = dict(run.stamps), run.mark
        for position, time in zip(frame[POSITION], frame[TIME], strict=True):
            stamp = stamps[position]
            written = time if stamp is None else 1000 * stamp
            if time - written <= ahead + 2 * max(mark + self.lateness - written, 0) or mark == DOUBTFUL:
                yield (mark := max(mark, time - self.lateness))
            elif mark == BEGINNING:  # only the next row can tell a mistake from the start of a simulation
                yield (mark := DOUBTFUL)
            else:
                yield None


def _undecoded(pieces: Iterable[Records]) -> Frame:
    """It never lets go of the interpreter's lock, which would take long to get back from a busy function."""
    values, positions = pl.Series(VALUE, [], pl.Binary), integers(POSITION, [])
    for some, their_positions in pieces:
        values.append(pl.Series(VALUE, some, pl.Binary))
        positions.append(integers(POSITION, their_positions))
    return Frame([values, positions])


def _evened(pieces: Iterable[Records]) -> Iterator[Records]:
    """Large pieces are cut and small ones joined. It gives at least one."""
    values: list[bytes | None] = []
    positions: list[int] = []
    cut = False
    for more, their_positions in pieces:
        if not values and len(more) >= ROWS_AT_ONCE // 2:
            size, cut = len(more) // (len(more) // ROWS_AT_ONCE + 1) + 1, True
            for at in range(0, len(more), size):
                yield more[at : at + size], their_positions[at : at + size]
            continue
        values += more
        positions += their_positions
        if len(values) >= ROWS_AT_ONCE // 2:
            yield values, positions
            values, positions, cut = [], [], True
    if values or not cut:
        yield values, positions
