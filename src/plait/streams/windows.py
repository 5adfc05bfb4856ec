"""Tumbling, sliding and session windows. Their state is partial results, never the rows."""

from collections.abc import Mapping, Sequence
from math import gcd
from typing import cast

import polars as pl

from plait import Invalid
from plait.streams.agg import Aggregate, GuardedSum, Printed
from plait.streams.operators import Operator, Result, on_time
from plait.streams.outputs import Outputs
from plait.streams.rows import DUE, HASH, KEY, MARK, POSITION, RESERVED, TIME, Frame, keyed, stacked
from plait.streams.state import Table
from plait.streams.times import TimeColumn, in_words

START_COLUMN, END_COLUMN = "window_start", "window_end"
_START = RESERVED + "start"
_SESSION = RESERVED + "session"
_EVERYTHING = RESERVED + "everything"  # the key of a window that has none
_PAST_INT64 = 1 << 63


class _Windows(Operator):
    """A row of state is due at its window's end."""

    ordered = False

    def __init__(
        self, shape: str, keys: Sequence[str], aggregates: Mapping[str, Aggregate], time: TimeColumn
    ) -> None:
        super().__init__(f"{shape} by {list(keys)} of {[a.name for a in aggregates.values()]}")
        self.printed = tuple(a.name for a in aggregates.values() if isinstance(a.name, Printed))
        self.replayable = all(aggregate.deterministic for aggregate in aggregates.values())
        self._shown_keys, self._keys, self._time = list(keys), list(keys) or [_EVERYTHING], time
        self._parts: list[pl.Expr] = [] if keys else [pl.lit(0, pl.Int8).alias(_EVERYTHING)]
        self._merges: list[pl.Expr] = []
        self._results: list[pl.Expr] = []
        self._guarded: list[str] = []
        for number, (name, aggregate) in enumerate(aggregates.items()):
            names = [f"{RESERVED}{number}.{part}" for part in range(len(aggregate.parts))]
            columns = list(map(pl.col, names))
            self._parts += map(pl.Expr.alias, aggregate.parts, names)
            self._merges += map(pl.Expr.alias, aggregate.merged(*columns), names)
            self._results.append(aggregate.result(*columns).alias(name))
            self._guarded += names if isinstance(aggregate, GuardedSum) else ()

    def check_merges(self, rows: Frame) -> None:
        """One that does not aggregate would nest its part in one more list each time."""
        once = rows.select(*self._parts, POSITION).group_by(POSITION).agg(self._merges)
        for name, dtype in once.group_by(POSITION).agg(self._merges).schema.items():
            if dtype == pl.List(once.schema[name]):
                raise Invalid(
                    "agg: `merge` must aggregate each part to one value, as in lambda x: (x.sum(),)"
                )

    def fire(self, table: Table, watermark: int, out: Outputs) -> Result:
        due = table.due(watermark)
        return table, None if due is None else self.finish(due)

    def finish(self, due: Frame) -> Frame:
        return (
            (self.combine(due) if self.combine else due)
            .sort(DUE)
            .select(
                *self._shown_keys,
                self._time.write(self._start()).alias(START_COLUMN),
                self._time.write(pl.col(DUE)).alias(END_COLUMN),
                *self._results,
                (pl.col(DUE) - 1).alias(TIME),
            )
        )

    def _start(self) -> pl.Expr:
        return pl.col(_START)

    def _merged(self, frame: Frame, by: Sequence[str], merges: Sequence[pl.Expr]) -> Frame:
        """Sums have 128 bits only where they must: those are slower, and release 0.2.3 would pass them on."""
        wide = [
            name
            for name in self._guarded
            if frame[name].dtype == pl.Int128 or _may_pass_64_bits(frame[name], len(frame))
        ]
        if not wide:
            return frame.group_by(by).agg(merges)
        merged = frame.cast(dict.fromkeys(wide, pl.Int128)).group_by(by).agg(merges)
        return merged.cast({name: pl.Int64 for name in wide if not _may_pass_64_bits(merged[name], 1)})

    def _lifted(self, frame: Frame, out: Outputs, *more: pl.Expr) -> Frame | None:
        def lift(some: Frame) -> Frame:
            return some.select(*self._shown_keys, POSITION, *self._parts, *more)

        return out.attempt("agg", lift, frame) if len(frame) else lift(frame)


class FixedWindows(_Windows):
    """One of `size` begins at every multiple of `step`."""

    replaces = False

    def __init__(
        self, keys: Sequence[str], aggregates: Mapping[str, Aggregate], time: TimeColumn, size: int, step: int
    ) -> None:
        super().__init__(f"windows of {in_words(size)} every {in_words(step)}", keys, aggregates, time)
        self._size, self._step = size, step
        self.combine = lambda frame: self._merged(frame, [HASH, DUE, *self._keys], self._merges)

    def prepare(self, side: int, frame: Frame, out: Outputs) -> Frame | None:
        """Aggregates before the shuffle: first by pane, a span whose rows share all their windows."""
        size, step, pane = self._size, self._step, gcd(self._size, self._step)
        frame = on_time(frame, out, self._first_end(pl.col(TIME)) <= pl.col(MARK))
        if (lifted := self._lifted(frame, out, (pl.col(TIME) // pane * pane + pane).alias(DUE))) is None:
            return None
        by, merges = [DUE, *self._keys], [*self._merges, pl.col(POSITION).max()]
        partial = self._merged(lifted, by, merges)
        if size != step:
            time = pl.col(DUE) - pane
            ends = pl.int_ranges(self._first_end(time), time + size + 1, step)
            partial = self._merged(partial.with_columns(ends.alias(DUE)).explode(DUE), by, merges)
        return keyed(partial, self._keys).drop(KEY)

    def take(self, table: Table, frame: Frame, out: Outputs) -> Result:
        return table.add(frame.drop(POSITION)), None

    def _start(self) -> pl.Expr:
        return pl.col(DUE) - self._size

    def _first_end(self, time: pl.Expr) -> pl.Expr:
        return (time - self._size) // self._step * self._step + (self._step + self._size)


class Sessions(_Windows):
    """A key's rows share one for as long as each comes less than `gap` after the one before."""

    def __init__(
        self, keys: Sequence[str], aggregates: Mapping[str, Aggregate], time: TimeColumn, gap: int
    ) -> None:
        super().__init__(f"sessions with a gap of {in_words(gap)}", keys, aggregates, time)
        self._gap = gap

    def prepare(self, side: int, frame: Frame, out: Outputs) -> Frame | None:
        bounds = (pl.col(TIME).alias(_START), (pl.col(TIME) + self._gap).alias(DUE))
        lifted = self._lifted(on_time(frame, out), out, *bounds)
        return None if lifted is None else self._joined(keyed(lifted, self._keys), pl.col(POSITION).max())

    def take(self, table: Table, frame: Frame, out: Outputs) -> Result:
        new, known = frame.drop(POSITION), table.find(frame)
        return table.add(self._joined(new if known is None else stacked([known, new]))), None

    def _joined(self, frame: Frame, *more: pl.Expr) -> Frame:
        """Sessions that overlap become one."""
        reached = pl.col(DUE).cum_max().shift().over(KEY)
        numbers = (pl.col(_START) >= reached).fill_null(True).cum_sum().alias(_SESSION)
        numbered = frame.sort(KEY, _START, maintain_order=True).with_columns(numbers)
        own = [pl.col(HASH, KEY, *self._keys).first(), pl.col(_START).min(), pl.col(DUE).max()]
        return self._merged(numbered, [_SESSION], [*own, *self._merges, *more]).drop(_SESSION)


def _may_pass_64_bits(numbers: pl.Series, terms: int) -> bool:
    """Whether a sum of so many of them may."""
    lowest, highest = cast(int, numbers.min() or 0), cast(int, numbers.max() or 0)
    return not -_PAST_INT64 <= lowest * terms <= highest * terms < _PAST_INT64
