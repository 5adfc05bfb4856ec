"""What every operator with state has in common. Each is a stage of its own, behind a shuffle by key."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import polars as pl

from plait.streams.outputs import Outputs
from plait.streams.rows import MARK, TIME, Frame, in_order, stacked
from plait.streams.state import Store, Table

Result = tuple[Table, Frame | None]


class Operator(ABC):
    # Whether its state follows from its input alone, and so can be rebuilt by a replay.
    replayable = True
    # Whether a key's new rows of state replace the old. If not, a row's effect ends when it is due.
    replaces = True
    ordered = True  # whether the order of its input matters
    combine: Callable[[Frame], Frame] | None = None
    printed: tuple[str, ...] = ()  # the names in its signature that have Polars' text of an expression

    def __init__(self, signature: str) -> None:
        self.signature = signature  # state may be carried over to changed code only if this is the same

    def table(self, store: Store) -> Table:
        return Table(store, self.replaces, self.combine)

    def merged(self, frames: list[Frame]) -> Frame:
        return in_order(frames) if self.ordered else stacked(frames)

    @abstractmethod
    def prepare(self, side: int, frame: Frame, out: Outputs) -> Frame | None:
        """Before the shuffle: what it needs of the rows of one of its inputs, with their hashes."""

    @abstractmethod
    def take(self, table: Table, frame: Frame, out: Outputs) -> Result:
        """Take rows in. The rows that it gives need a mark and a position only if they have one."""

    def absorb(self, table: Table, frame: Frame) -> Table:
        """`take` in a replay, where only the state matters."""
        return self.take(table, frame, Outputs("stop"))[0]

    def fire(self, table: Table, watermark: int, out: Outputs) -> Result:
        """Give what is complete once the watermark is there."""
        return table, None


def on_time(frame: Frame, out: Outputs, late: pl.Expr | None = None) -> Frame:
    """Without its late rows, which become dead letters: by default, those behind their watermark."""
    late = pl.col(TIME) < pl.col(MARK) if late is None else late
    if frame[TIME].has_nulls():
        out.bury_rows("undecodable", "the row has no time", frame.filter(frame[TIME].is_null()))
        frame = frame.drop_nulls(TIME)
    is_late = frame.select(late.fill_null(False)).to_series()
    if not is_late.any():
        return frame
    out.bury_rows("late", "its partition's watermark had passed", frame.filter(is_late))
    return frame.filter(~is_late)
