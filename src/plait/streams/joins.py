"""Joins by key: of two streams within an interval of time, and of a stream with a table."""

from collections.abc import Sequence
from typing import NamedTuple

import polars as pl

from plait import Invalid
from plait.jobs.stored import BEGINNING
from plait.streams.operators import Operator, Result, on_time
from plait.streams.outputs import Outputs
from plait.streams.rows import DUE, HASH, KEY, MARK, NEVER, POSITION, RESERVED, TIME, Frame, keyed, stacked
from plait.streams.shapes import schema_text
from plait.streams.state import Table
from plait.streams.times import in_words

_IS_RIGHT = RESERVED + "is_right"
_BUCKET = RESERVED + "bucket"
_RIGHT_TIME, _RIGHT_POSITION = RESERVED + "right_time", RESERVED + "right_position"
_RIGHT_MARK = RESERVED + "right_mark"


class Side(NamedTuple):
    schema: pl.Schema
    keys: Sequence[str]


class _Join(Operator):
    """Both sides' rows travel in one frame, under the names that they have in the result."""

    def __init__(self, shape: str, left: Side, right: Side, suffix: str) -> None:
        sides = (f"{schema_text(side.schema)} by {side.keys}" for side in (left, right))
        super().__init__(f"{shape} of {' and '.join(sides)}")
        kinds = [[_kind(side.schema[key]) for key in side.keys] for side in (left, right)]
        if kinds[0] != kinds[1]:
            raise Invalid(f"the two sides' keys must be alike, but are {kinds[0]} and {kinds[1]}")
        self._sides = (left, right)
        self._renamed = {
            name: name + suffix if name in left.schema else name
            for name in right.schema
            if name not in right.keys
        }
        self._left, self._right = left.schema.names(), list(self._renamed.values())
        if len({*self._left, *self._right}) < len(self._left) + len(self._right):
            raise Invalid(f"with the suffix {suffix!r}, two of the join's columns would have one name")
        self.signature += f" as {self._right}"
        self.schema = pl.Schema(
            {**left.schema, **{new: right.schema[old] for old, new in self._renamed.items()}}
        )

    def _sided(self, side: int, frame: Frame, *own: str | pl.Expr) -> Frame:
        """With the other side's columns too, as nulls."""
        mine = {new: old for old, new in self._renamed.items()} if side else {n: n for n in self._left}
        columns = [
            (pl.col(mine[name]) if name in mine else pl.lit(None, dtype)).alias(name)
            for name, dtype in self.schema.items()
        ]
        is_right = pl.lit(bool(side)).alias(_IS_RIGHT)
        return keyed(frame, self._sides[side].keys).select(*columns, KEY, HASH, POSITION, is_right, *own)

    def _with_keys(self, side: int, frame: Frame) -> Frame:
        """As in SQL, a null key matches nothing."""
        return frame.drop_nulls(list(self._sides[side].keys))


class IntervalJoin(_Join):
    """A pair's right row has a time from `before` ahead of its left row's to `after` behind it."""

    replaces = False

    def __init__(self, left: Side, right: Side, suffix: str, before: int, after: int) -> None:
        super().__init__(
            f"a join from {in_words(before)} before to {in_words(after)} after", left, right, suffix
        )
        self._before, self._after = before, after

    def prepare(self, side: int, frame: Frame, out: Outputs) -> Frame | None:
        due = pl.col(TIME) + (self._before if side else self._after) + 1
        mark = pl.col(MARK).fill_null(pl.col(TIME))
        return self._sided(side, self._with_keys(side, on_time(frame, out)), TIME, mark, due.alias(DUE))

    def take(self, table: Table, frame: Frame, out: Outputs) -> Result:
        known = table.find(frame)
        pairs = [self._pairs(frame, frame if known is None else stacked([known, frame]))]
        if known is not None:
            pairs.append(self._pairs(known, frame))
        joined = stacked(pairs).select(
            *self.schema,
            pl.max_horizontal(TIME, _RIGHT_TIME).alias(TIME),
            pl.when(pl.col(POSITION) > pl.col(_RIGHT_POSITION)).then(MARK).otherwise(_RIGHT_MARK).alias(MARK),
            pl.max_horizontal(POSITION, _RIGHT_POSITION).alias(POSITION),
            pl.min_horizontal(POSITION, _RIGHT_POSITION).alias(_RIGHT_POSITION),
        )
        return table.add(frame), joined.sort(POSITION, _RIGHT_POSITION).drop(_RIGHT_POSITION)

    def absorb(self, table: Table, frame: Frame) -> Table:
        return table.add(frame)

    def _pairs(self, lefts: Frame, rights: Frame) -> Frame:
        """Matched by bucket of time first, so that the work does not grow with the square of a key's rows."""
        time, width = pl.col(TIME), self._before + self._after + 1
        buckets = pl.int_ranges((time - self._before) // width, (time + self._after) // width + 1)
        left = lefts.lazy().filter(~pl.col(_IS_RIGHT))
        right = rights.lazy().filter(_IS_RIGHT)
        return (
            left.select(*self._left, KEY, TIME, MARK, POSITION, buckets.alias(_BUCKET))
            .explode(_BUCKET)
            .join(
                right.select(
                    *self._right,
                    KEY,
                    time.alias(_RIGHT_TIME),
                    pl.col(MARK).alias(_RIGHT_MARK),
                    pl.col(POSITION).alias(_RIGHT_POSITION),
                    (time // width).alias(_BUCKET),
                ),
                on=[KEY, _BUCKET],
            )
            .filter(pl.col(_RIGHT_TIME).is_between(time - self._before, time + self._after))
            .collect()
        )


class TableJoin(_Join):
    """Each left row meets the last right row of its key that came before it in the log's order."""

    def __init__(
        self, left: Side, right: Side, suffix: str, *, inner: bool, deleted: pl.Expr, timed: bool
    ) -> None:
        super().__init__("a join with a table", left, right, suffix)
        self._inner, self._deleted = inner, deleted
        self._carried = [TIME, MARK] if timed else []

    def prepare(self, side: int, frame: Frame, out: Outputs) -> Frame | None:
        if not side:
            return self._sided(side, frame, *self._carried, pl.lit(NEVER).alias(DUE))
        nulls = [pl.lit(None, pl.Int64).alias(name) for name in self._carried]
        due = pl.when(self._deleted).then(BEGINNING).otherwise(NEVER).alias(DUE)
        return self._sided(side, self._with_keys(side, frame), *nulls, due)

    def take(self, table: Table, frame: Frame, out: Outputs) -> Result:
        updates = frame.filter(_IS_RIGHT).select(*self._right, KEY, HASH, POSITION, DUE)
        lefts = frame.filter(~pl.col(_IS_RIGHT)).select(*self._left, KEY, HASH, POSITION, *self._carried)
        known = table.find(lefts)
        versions = (
            updates
            if known is None
            else stacked([known.with_columns(pl.lit(BEGINNING).alias(POSITION)), updates])
        )
        joined = lefts.join_asof(versions.drop(HASH), on=POSITION, by=KEY, check_sortedness=False)
        found = (pl.col(DUE) == NEVER).fill_null(False)
        joined = (joined.filter(found) if self._inner else joined).select(
            *self._left, *(pl.when(found).then(name) for name in self._right), POSITION, *self._carried
        )
        return table.add(updates.unique(KEY, keep="last")), joined


def _kind(dtype: pl.DataType) -> str:
    return "an integer" if dtype.is_integer() else str(dtype)
