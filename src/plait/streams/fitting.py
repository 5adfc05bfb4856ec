"""Gives a user's values the types of a schema. Polars would change some to fit, and here those raise."""

from collections.abc import Mapping
from decimal import Decimal
from itertools import chain
from typing import Any

import polars as pl

from plait.streams.rows import SCALARS

_NARROW_FLOATS = (pl.Float32, pl.Float16)
_SUSPECT = (*_NARROW_FLOATS, pl.Decimal, pl.Date, pl.Time, pl.Null)  # Polars checks other plain types itself


def typed(name: str, values: list[Any], dtype: Any) -> pl.Series:
    """A column of what a function returned."""
    if dtype in _NARROW_FLOATS:
        return fitted(pl.Series(name, values, pl.Float64), dtype)
    _check_members(name, values, dtype)
    column = pl.Series(name, values, dtype)
    if dtype in (pl.Decimal, pl.Null):
        for value, made in zip(values, column.to_list(), strict=True):
            if value != made and not _is_written_as(value, made):
                raise ValueError(f"column {name!r}: {value!r:.200} would become {made!r} as {column.dtype}")
    if column.dtype == dtype or (column.dtype == pl.Datetime and dtype == pl.Datetime) or _is_open(dtype):
        return column  # a time keeps its zone
    return fitted(column, dtype)  # Polars went by the values


def _check_members(name: str, values: list[Any], dtype: Any) -> None:
    """Inside a struct Polars would cast, and so make 1 of 1.5. It would make a list of a text's letters."""
    if isinstance(dtype, pl.Struct):
        rows = [value if type(value) is dict else _fields(name, value, dtype) for value in values]
        for field in dtype.fields:
            typed(field.name, [row.get(field.name) for row in rows], field.dtype)
    elif isinstance(dtype, pl.List | pl.Array):
        if wrong := [kind for kind in set(map(type, values)) if issubclass(kind, str | Mapping)]:
            raise TypeError(f"column {name!r}: a {wrong[0].__name__} is not a list")
        if dtype.inner.is_nested() or dtype.inner in _SUSPECT:
            lists = (value for value in values if isinstance(value, list | tuple | set | frozenset))
            typed(name, list(chain.from_iterable(lists)), dtype.inner)


def _fields(name: str, value: Any, dtype: pl.Struct) -> Mapping[str, Any]:
    if value is None or isinstance(value, Mapping):
        return value or {}
    if type(value) in SCALARS:
        raise TypeError(f"column {name!r}: {value!r:.200} is not a struct")
    names = [field.name for field in dtype.fields]
    if type(value) in (list, tuple) or hasattr(value, "__array__"):
        return dict(zip(names, value, strict=False))
    return {field: getattr(value, field, None) for field in names}


def _is_written_as(value: Any, made: Decimal | None) -> bool:
    if made is None:
        return False
    return made.as_tuple().exponent != 0 if isinstance(value, float) else Decimal(str(value)) == made


def _is_open(dtype: Any) -> bool:
    """Whether it has a struct that names no fields, which then has those of its values."""
    if isinstance(dtype, pl.Struct):
        return not dtype.fields or any(_is_open(field.dtype) for field in dtype.fields)
    return isinstance(dtype, pl.List | pl.Array) and _is_open(dtype.inner)


def fitted(column: pl.Series, dtype: Any) -> pl.Series:
    """As a type that the user has named. So a float may be rounded, and a time cut to its unit."""
    if column.dtype == dtype:
        return column
    check_kept(column, made := column.cast(dtype), exactly=False)
    return made


def check_kept(given: pl.Series, made: pl.Series, *, exactly: bool) -> None:
    """Raise if a cast has changed a value. `exactly` is for a type that the user did not choose."""
    old, new = given.dtype, made.dtype
    if old in (new, pl.Null):
        return
    if isinstance(old, pl.Struct) and isinstance(new, pl.Struct):
        fields = {field.name: field for field in made.struct.unnest()}
        for field in given.struct.unnest():
            check_kept(field, fields.get(field.name, field), exactly=exactly)
    elif isinstance(old, pl.List | pl.Array) and isinstance(new, pl.List | pl.Array):
        check_kept(given.explode(), made.explode(), exactly=exactly)
    elif exactly and (old.is_nested() != new.is_nested() or (old.is_temporal() and new.is_numeric())):
        raise TypeError(f"column {given.name!r} is {old} in one stream, and would become {new}; cast it")
    elif (kept := _kept(given, made, exactly=exactly)) is not None and not kept.all():
        value, became = given.filter(~kept)[0], made.filter(~kept)[0]
        raise ValueError(f"column {given.name!r}: {value!r:.200} would become {became!r} as {new}")


def _kept(given: pl.Series, made: pl.Series, *, exactly: bool) -> pl.Series | None:
    """Which values are as they were; or None, if Polars' own check is enough."""
    old, new = given.dtype, made.dtype
    if old == pl.String and new.is_decimal():
        return given.cast(pl.Float64).eq_missing(made.cast(pl.String).cast(pl.Float64))
    if old == pl.Datetime and new == pl.Time:
        return given.is_null()
    if old == pl.Datetime and new == pl.Date:
        return ((given == given.dt.truncate("1d")) & (made == given.dt.date())).fill_null(True)  # cast in UTC
    if not (old.is_numeric() or old.is_temporal()) or new == pl.String:
        return None
    if not exactly:
        if new.is_float():
            return (made.is_finite() | ~given.cast(pl.Float64).is_finite()).fill_null(True)
        if old.is_temporal() or (old.is_float() and isinstance(new, pl.Decimal) and new.scale):
            return None
    return made.cast(old, strict=False).eq_missing(given)
