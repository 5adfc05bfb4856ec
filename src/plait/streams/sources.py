"""Turns a topic's JSON records into rows. A record that does not fit becomes a dead letter."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import polars as pl

from plait.columns import Decoder
from plait.streams.outputs import Outputs
from plait.streams.rows import MARK, POSITION, ROWS_AT_ONCE, TIME, Frame, in_order, integers
from plait.streams.times import TimeColumn

Records = tuple[Sequence[bytes | None], Sequence[int]]  # values and positions


class Run(NamedTuple):
    """Records of one partition, in order. `mark` is that partition's watermark before them."""

    pieces: Iterable[Records]
    mark: int


@dataclass(eq=False)
class Source:
    topic: str
    schema: pl.Schema
    optional: Collection[str]
    time: TimeColumn | None
    lateness: int

    def __post_init__(self) -> None:
        self._decoder = Decoder(self.schema, optional=self.optional)

    def rows(self, runs: Sequence[Run], out: Outputs) -> tuple[Frame | None, list[int]]:
        """The rows in total order, and each partition's watermark after them."""
        frames, marks = [], []
        for run in runs:
            parts = [self._columns(values, positions, out) for values, positions in _evened(run.pieces)]
            frame, mark = parts[0] if len(parts) == 1 else pl.concat(parts, rechunk=True), run.mark
            if self.time and len(frame):
                frame, mark = self._timed(frame, self.time, mark, out)
            frames.append(frame)
            marks.append(mark)
        frames = [frame for frame in frames if len(frame)]
        return in_order(frames) if frames else None, marks

    def _columns(self, values: Sequence[bytes | None], positions: Sequence[int], out: Outputs) -> Frame:
        columns, misfits = self._decoder.decode(values)
        if misfits:
            for index, cause in sorted(misfits.items()):
                out.bury("undecodable", f"topic {self.topic}: {cause}", positions[index], values[index])
            positions = [position for index, position in enumerate(positions) if index not in misfits]
        return Frame([*columns, integers(POSITION, positions)])

    def _timed(self, frame: Frame, time: TimeColumn, mark: int, out: Outputs) -> tuple[Frame, int]:
        """A row is judged by its own partition alone, so no order of reading can make it late."""
        frame = frame.hstack([time.read(frame[time.name])])
        if frame[TIME].has_nulls():
            missing = frame[TIME].is_null()
            detail = f"topic {self.topic}: {time.name} is null, or not a time in the years 1 to 9999"
            if time.dtype.is_numeric():
                detail += f" with time_unit={time.unit!r}"
            out.bury_rows("undecodable", detail, frame.filter(missing))
            frame = frame.filter(~missing)
        marks = integers(MARK, [mark]).append(frame[TIME] - self.lateness).cum_max()
        return frame.hstack([marks.slice(1)]), marks[-1]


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
