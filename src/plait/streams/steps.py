"""The operators that keep no state. Each turns an epoch's rows into others."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import polars as pl

from plait import Invalid
from plait.streams.outputs import Outputs
from plait.streams.rows import FAILURES, MARK, RESERVED, TIME, Frame, Row, as_dicts, hidden, visible
from plait.streams.times import TimeColumn

Work = Callable[[Frame], Frame]


@dataclass
class Columnar:
    what: str
    work: Work

    def __call__(self, frame: Frame, out: Outputs) -> Frame | None:
        [made] = (out.attempt(self.what, self.work, whole) for whole in out.timed([frame]))
        return made


@dataclass
class PerRow:
    kind: Literal["map", "flat_map", "filter"]
    function: Callable[[Row], Any]
    schema: pl.Schema | None

    def __call__(self, frame: Frame, out: Outputs) -> Frame | None:
        what, function, kind = named(self.kind, self.function), self.function, self.kind
        made: list[Any] = []
        origins: list[int] = []
        for number, row in enumerate(out.timed(as_dicts(frame))):
            try:
                result = function(row)
                if kind == "filter":
                    if result:
                        origins.append(number)
                elif kind == "map":
                    made.append(result)
                    origins.append(number)
                elif result is not None:
                    several = as_rows(result)
                    made += several
                    origins += [number] * len(several)
            except Exception as error:
                out.fail(what, frame.slice(number, 1), error)
        if len(origins) != len(frame) or kind == "flat_map":
            frame = frame[pl.Series(origins, dtype=pl.UInt32)]
        return frame if kind == "filter" else from_rows(what, made, frame, self.schema, out)


Step = Columnar | PerRow


def named(kind: str, function: object) -> str:
    return f"{kind}({getattr(function, '__name__', type(function).__name__)})"


def as_rows(result: Row | Iterable[Row]) -> list[Row]:
    return [result] if isinstance(result, dict) else list(result)


def from_rows(
    what: str, made: list[Any], origins: Frame, schema: pl.Schema | None, out: Outputs
) -> Frame | None:
    """What a function returned, as columns. `origins` has the row that each came from."""

    def build(some: Frame) -> Frame:
        first = some[number][0]
        rows = made[first : first + len(some)]
        if wrong := set(map(type, rows)) - {dict}:
            if unusable := [kind.__name__ for kind in wrong if not issubclass(kind, Mapping)]:
                raise TypeError(f"a row is a dict, not {unusable[0]}")
            rows = list(map(dict, rows))
        columns = _columns(rows, schema)
        if not columns:
            raise ValueError("a row needs at least one field")
        return Frame([*columns, *(column for column in hidden(some) if column.name != number)])

    number = RESERVED + "number"
    return out.attempt(what, build, origins.with_row_index(number)) if made else None


def _columns(rows: list[Row], schema: pl.Schema | None) -> list[pl.Series]:
    if schema is not None:
        return [pl.Series(name, [row.get(name) for row in rows], dtype) for name, dtype in schema.items()]
    names = list(rows[0])
    try:
        if set(map(len, rows)) == {len(names)}:
            return [_inferred(name, [row[name] for row in rows]) for name in names]
    except KeyError:
        pass
    names = list(dict.fromkeys(name for row in rows for name in row))
    return [_inferred(name, [row.get(name) for row in rows]) for name in names]


def _inferred(name: str, values: list[Any]) -> pl.Series:
    """Whole numbers among fractions are widened. No value is turned into text or null."""
    if isinstance(next((value for value in values if value is not None), None), dict | list | tuple):
        column = Frame([{name: value} for value in values], infer_schema_length=None).to_series()
    else:
        try:
            column = pl.Series(name, values)
        except FAILURES:
            column = pl.Series(name, values, pl.Float64)
    if column.dtype == pl.Object:
        raise TypeError(f"field {name!r} holds objects that no column can")
    return column


def projection(work: Work) -> Work:
    def project(frame: Frame) -> Frame:
        result = work(visible(frame))
        if len(result) != len(frame):
            raise Invalid("the expressions must give one value for each row; a window can aggregate")
        return result.hstack(hidden(frame))

    return project


def selection(condition: pl.Expr) -> Work:
    return lambda frame: frame.filter(visible(frame).select(condition).to_series())


def in_batches(function: Work, time: TimeColumn | None, schema: pl.Schema | None) -> Work:
    """Each row keeps its origin if the function keeps their number; or else they all come of the last."""

    def apply(frame: Frame) -> Frame:
        result = function(visible(frame))
        if not isinstance(result, Frame):
            raise TypeError(f"the function must return a polars.DataFrame, not {type(result).__name__}")
        if schema is not None:
            result = result.select(schema.names()).cast(schema)
        own = Frame(hidden(frame))
        if len(result) != len(frame):
            own = own[pl.repeat(len(frame) - 1, len(result), eager=True)]
        if (
            time
            and all(time.name in f for f in (frame, result))
            and time.read(frame[time.name]).equals(frame[TIME])
        ):
            times = time.read(result[time.name])
            if not times.equals(frame[TIME]):
                least = frame[MARK].fill_null(frame[TIME]).min()
                own = own.with_columns(times, pl.lit(least, pl.Int64).alias(MARK))
        elif time and len(result) != len(frame):  # better no time than a wrong one
            own = own.with_columns(pl.lit(None, pl.Int64).alias(TIME))
        return result.hstack(own)

    return apply


def is_by_row(expression: pl.Expr) -> bool:
    """It gets the benefit of any doubt."""
    if any(call in str(expression) for call in (".strptime(", ".is_in(")):  # Polars cannot tell for these
        return True
    try:
        return expression.meta.is_row_separable()
    except FAILURES:
        return True
