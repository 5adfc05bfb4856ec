"""Aggregates, for a window's `agg`. A column is a name or a Polars expression; nulls are skipped."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import polars as pl
from msgspec import msgpack

from plait import Invalid
from plait.streams.fitting import typed
from plait.streams.rows import FAILURES, POSITION, TIME, Frame
from plait.streams.steps import check_by_row
from plait.streams.values import encode_partial

Column = str | pl.Expr


class Printed(str):
    """A name with Polars' text of an expression, which may differ from release to release."""


@dataclass(frozen=True)
class Aggregate:
    """An aggregate in Polars expressions, over a few columns of partial results.

    `parts` make those columns from one row. `merge` is given them, and makes one of each from a group of
    them, in any order. `result` makes the answer from them. Change `name` when their meaning changes.
    """

    name: str
    parts: tuple[pl.Expr, ...]
    merge: Callable[..., tuple[pl.Expr, ...]]
    result: Callable[..., pl.Expr] = lambda first, *_: first
    deterministic: bool = True

    def __post_init__(self) -> None:
        if not _are_expressions(self.parts):
            raise Invalid(f"aggregate {self.name}: `parts` is a tuple of expressions, as in (pl.col('x'),)")

    def merged(self, *columns: pl.Expr) -> tuple[pl.Expr, ...]:
        merged = self.merge(*columns)
        merged = tuple(merged) if isinstance(merged, Iterable) else ()
        if not _are_expressions(merged) or len(merged) != len(columns):
            raise Invalid(
                f"aggregate {self.name}: `merge` must return a tuple with an expression for each part,"
                " as in lambda x: (x.sum(),)"
            )
        return merged


class Sum(Aggregate):
    def guarded(self, rows: Frame) -> "GuardedSum | None":
        """If it would add up such rows as Int64, which wraps."""
        return (
            GuardedSum(self.name, self.parts, self.merge)
            if rows.select(self.parts).dtypes == [pl.Int64]
            else None
        )


class GuardedSum(Aggregate):
    """A window gives its partial results 128 bits for as long as 64 are too few."""


def count(column: Column | None = None) -> Aggregate:
    """Of the rows, or of those where the column is not null."""
    one = pl.lit(1, pl.Int64) if column is None else _of(column).is_not_null().cast(pl.Int64)
    return Aggregate(_name("count", "" if column is None else column), (one,), _sums)


def sum(column: Column) -> Aggregate:
    return Sum(_name("sum", column), (_widened(column),), _sums)


def min(column: Column) -> Aggregate:
    return Aggregate(_name("min", column), (_of(column),), lambda least: (least.min(),))


def max(column: Column) -> Aggregate:
    return Aggregate(_name("max", column), (_of(column),), lambda most: (most.max(),))


def mean(column: Column) -> Aggregate:
    parts = (_of(column) * _in_64_bits(1.0), *count(column).parts)
    return Aggregate(_name("mean", column), parts, _sums, lambda total, n: pl.when(n > 0).then(total / n))


def first(column: Column) -> Aggregate:
    """By event time, and then by position."""
    return _end("first", column, last=False)


def last(column: Column) -> Aggregate:
    """By event time, and then by position."""
    return _end("last", column, last=True)


def distinct(column: Column) -> Aggregate:
    """How many different values there are, exactly. Of a column of lists, it counts their items."""
    return _values("distinct", column, lambda values: values.list.len().cast(pl.Int64))


def unique(column: Column) -> Aggregate:
    """The different values, as a sorted list."""
    return _values("unique", column, lambda values: values.list.sort())


def custom(
    column: Column,
    *,
    start: Callable[[Any], Any],
    merge: Callable[[Any, Any], Any],
    result: Callable[[Any], Any] = lambda partial: partial,
    returns: Any = pl.Float64,
) -> Aggregate:
    """An aggregate in plain Python.

    `start` makes a partial result from one value, `merge` makes one from two, in any order, and `result`
    makes the answer, of type `returns`. A partial result is kept in MessagePack, so a tuple or a set
    comes back as a list. Anything else that would come back changed, such as a `Decimal`, is refused.
    """

    def merge_all(partials: pl.Series) -> bytes | None:
        present = list(map(msgpack.decode, partials.drop_nulls()))
        return encode_partial(reduce(merge, present)) if present else None

    def finish(partials: pl.Series) -> pl.Series:
        results = [None if data is None else result(msgpack.decode(data)) for data in partials.to_list()]
        try:
            return typed(partials.name, results, returns).cast(returns)  # a time keeps its zone till here
        except FAILURES as error:
            cause = str(error).splitlines()[0]
            raise Invalid(f"{name} has a result that does not fit `returns={returns}`: {cause}") from None

    name = _name("custom", column)
    return Aggregate(
        name,
        (_of(column).map_elements(lambda value: encode_partial(start(value)), pl.Binary),),
        lambda partials: (partials.implode().map_elements(merge_all, pl.Binary),),
        lambda partial: partial.map_batches(finish, returns),
        deterministic=False,
    )


def _are_expressions(given: object) -> bool:
    return isinstance(given, Sequence) and bool(given) and all(isinstance(one, pl.Expr) for one in given)


def _name(function: str, column: Column) -> str:
    name = f"{function}({column})"
    return Printed(name) if isinstance(column, pl.Expr) else name


def _of(column: Column) -> pl.Expr:
    if not isinstance(column, str | pl.Expr):
        raise Invalid(f"an aggregate takes a column's name or a Polars expression, not {column!r}")
    check_by_row("an aggregate", [column])
    return pl.col(column) if isinstance(column, str) else column


def _widened(column: Column) -> pl.Expr:
    """To 64 bits, so that a sum of narrow numbers does not wrap. Text is refused."""
    return _of(column) - _in_64_bits(0)


def _in_64_bits(number: float) -> pl.Expr:
    """A plain literal would take the type of the column that it meets."""
    return pl.lit(pl.Series([number])).first()


def _sums(*parts: pl.Expr) -> tuple[pl.Expr, ...]:
    return tuple(part.sum() for part in parts)


def _end(name: str, column: Column, *, last: bool) -> Aggregate:
    def merge(*parts: pl.Expr) -> tuple[pl.Expr, ...]:
        ordered = (part.sort_by(parts[1:], nulls_last=not last, maintain_order=True) for part in parts)
        return tuple(part.last() if last else part.first() for part in ordered)

    time = pl.when(_of(column).is_not_null()).then(TIME)
    return Aggregate(_name(name, column), (_of(column), time, pl.col(POSITION)), merge)


def _values(name: str, column: Column, result: Callable[[pl.Expr], pl.Expr]) -> Aggregate:
    parts = (pl.concat_list(_of(column)),)
    return Aggregate(_name(name, column), parts, lambda v: (v.explode().drop_nulls().unique(),), result)
