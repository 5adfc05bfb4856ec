"""The operators that keep no state. Each turns an epoch's rows into others."""

import io
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import polars as pl

from plait import Invalid
from plait.streams.fitting import check_kept, fitted, typed
from plait.streams.outputs import Outputs
from plait.streams.rows import FAILURES, LOOSE, RESERVED, Frame, Row, framed, hidden, visible

Work = Callable[[Frame], Frame]


@dataclass
class Columnar:
    what: str
    work: Work

    def __call__(self, frame: Frame, out: Outputs) -> Frame | None:
        with out.timing():
            return out.attempt(self.what, self.work, frame)


@dataclass
class PerRow:
    kind: Literal["map", "flat_map", "filter"]
    function: Callable[[Row], Any]
    schema: pl.Schema | None

    def __call__(self, frame: Frame, out: Outputs) -> Frame | None:
        what, function, kind = named(self.kind, self.function), self.function, self.kind
        made: list[Any] = []
        origins: list[int] = []
        frame, rows = out.dicts(what, frame)
        with out.timing():
            for number, row in enumerate(rows):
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
    """What a function returned; as columns, given a schema. `origins` has the row that each came from."""

    def build(some: Frame) -> Frame:
        first = some[number][0]
        rows = made[first : first + len(some)]
        if wrong := set(map(type, rows)) - {dict}:
            if unusable := [kind.__name__ for kind in wrong if not issubclass(kind, Mapping)]:
                raise TypeError(f"a row is a dict, not {unusable[0]}")
            rows = list(map(dict, rows))
        if schema is None:
            start = len(out.loose)
            out.loose += rows
            columns = [pl.Series(LOOSE, range(start, len(out.loose)), pl.Int64)]
        else:
            columns = _columns(rows, schema)
        return framed(*columns, *(column for column in hidden(some) if column.name not in (number, LOOSE)))

    number = RESERVED + "number"
    return out.attempt(what, build, origins.with_row_index(number)) if made else None


def _columns(rows: list[Row], schema: pl.Schema) -> list[pl.Series]:
    """A row may lack fields, or have others. One that does both has most likely misspelt one."""
    try:
        return [typed(name, [row[name] for row in rows], dtype) for name, dtype in schema.items()]
    except KeyError:
        names = set(schema)
    for fields in dict.fromkeys(map(frozenset, rows)):
        if names - fields and fields - names:
            raise ValueError(f"the row has {set(fields - names)}, but not the schema's {names - fields}")
    return [typed(name, [row.get(name) for row in rows], dtype) for name, dtype in schema.items()]


def projection(work: Work) -> Work:
    def project(frame: Frame) -> Frame:
        result = work(visible(frame))
        if len(result) != len(frame):
            raise Invalid("the expressions must give one value for each row; a window can aggregate")
        return result.hstack(hidden(frame))

    return project


def widened(schema: pl.Schema, frame: Frame) -> Frame:
    made = pl.concat([Frame(schema=schema), frame], how="diagonal_relaxed")
    for column in frame.get_columns():
        check_kept(column, made.get_column(column.name), exactly=True)
    return made


def narrowed(sums: list[str], frame: Frame) -> Frame:
    """Totals that may have 128 bits, as Int64."""
    for name in sums:
        if (wide := frame.get_column(name)).dtype == pl.Int64:
            continue
        if (narrow := wide.cast(pl.Int64, strict=False)).has_nulls():
            total = wide.filter(narrow.is_null())[0]
            raise Invalid(f"{name} is {total}, which Int64 cannot hold; cast what is summed to pl.Int128")
        frame = frame.with_columns(narrow)
    return frame


def selection(condition: pl.Expr) -> Work:
    def select(frame: Frame) -> Frame:
        kept = visible(frame).select_seq(condition).to_series()
        return frame if len(kept) and kept.all(ignore_nulls=False) else frame.filter(kept)

    return select


def in_batches(function: Work, schema: pl.Schema | None, *, same_rows: bool) -> Work:
    """Each row keeps its origin if the function keeps their number; or else they all come of the last."""

    def apply(frame: Frame) -> Frame:
        result = function(visible(frame))
        if not isinstance(result, Frame):
            kind = f"{type(result).__module__}.{type(result).__name__}"
            raise TypeError(f"the function must return a polars.DataFrame, not {kind}")
        if schema is not None:
            result = framed(*(fitted(result.get_column(name), dtype) for name, dtype in schema.items()))
        own = Frame(hidden(frame))
        if len(result) != len(frame):
            if same_rows:
                raise ValueError(f"with same_rows=True it must return {len(frame)} row(s), not {len(result)}")
            own = own[pl.repeat(len(frame) - 1, len(result), eager=True)]
        return result.hstack(own)

    return apply


def check_by_row(what: str, expressions: Iterable[Any]) -> None:
    """One that looks at other rows would give answers that depend on where epochs end."""
    for expression in expressions:
        if isinstance(expression, list | tuple):
            check_by_row(what, expression)
        elif isinstance(expression, pl.Expr) and not _is_by_row(expression):
            raise Invalid(f"{what}: {expression} must give one value for each row, from that row alone")


def _is_by_row(expression: pl.Expr) -> bool:
    """It gets the benefit of any doubt."""
    try:
        if expression.meta.is_row_separable():
            return True
        if "python_udf" not in str(expression):  # which only pickle could rebuild
            tree = json.loads(expression.meta.serialize(format="json"), object_hook=_plainer)
            return pl.Expr.deserialize(io.StringIO(json.dumps(tree)), format="json").meta.is_row_separable()
    except FAILURES:
        pass
    return all(map(_is_by_row, expression.meta.pop()))


def _plainer(node: dict[str, Any]) -> dict[str, Any]:
    """Polars cannot tell for `is_in` and a strict `strptime`, so a comparison stands in for them."""
    match node.get("Function"):
        case {
            "input": [left, right],
            "function": {"Boolean": {"IsIn": _}} | {"StringExpr": {"Strptime": [_, {"strict": True}]}},
        }:
            is_constant = '"Column"' not in json.dumps(right)
            return {"BinaryExpr": {"left": left, "op": "Eq", "right": left if is_constant else right}}
    return node
