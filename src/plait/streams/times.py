"""Durations and time columns. Inside the engine every time is in Unix microseconds."""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Literal

import polars as pl

from plait import Invalid
from plait.columns import EPOCH, FIRST_TIME, LAST_TIME, MICROSECOND
from plait.streams.rows import TIME, integers

Duration = str | timedelta
Unit = Literal["s", "ms", "us", "ns"]

SECOND = 1_000_000
MAX_DURATION = timedelta(days=36_500)
_MICROSECONDS_IN = {"s": SECOND, "ms": 1000, "us": 1}


def microseconds(name: str, duration: Duration, *, may_be_zero: bool = False) -> int:
    if isinstance(duration, str) and re.fullmatch(r"([0-9]{1,6}(us|ms|s|m|h|d|w))+", duration):
        duration = pl.select(pl.lit(EPOCH).dt.offset_by(duration) - EPOCH).item()
    if not isinstance(duration, timedelta):
        raise Invalid(f"{name} is a timedelta, or text such as 500ms, 10s, 1h30m or 7d; not {duration!r}")
    if not timedelta(0) <= duration <= MAX_DURATION or not (duration or may_be_zero):
        raise Invalid(f"{name} must be {'0 or more' if may_be_zero else 'above 0'}, and at most 100 years")
    return duration // MICROSECOND


def in_words(duration: int) -> str:
    units = {"d": 86_400 * SECOND, "h": 3600 * SECOND, "m": 60 * SECOND, **_MICROSECONDS_IN}
    return next(f"{duration // size}{unit}" for unit, size in units.items() if not duration % size)


@dataclass(frozen=True)
class TimeColumn:
    """How the user writes event times. `unit` is that of numbers."""

    name: str
    dtype: pl.DataType
    unit: Unit

    def __post_init__(self) -> None:
        if self.dtype not in (pl.Int64, pl.UInt64, pl.Int32, pl.UInt32, pl.Float64, pl.String, pl.Datetime):
            raise Invalid(
                f"time column {self.name!r} is {self.dtype}; it must be Int64, Float64, String or Datetime"
            )
        if self.unit not in (*_MICROSECONDS_IN, "ns"):
            raise Invalid(f"time_unit is s, ms, us or ns, not {self.unit!r}")

    @property
    def form(self) -> str:
        """What gives its values their meaning, and so that of stored watermarks."""
        return f" in {self.unit}" if self.dtype.is_numeric() else ""

    def read(self, column: pl.Series) -> pl.Series:
        """Null for whatever is not a time in the years 1 to 9999."""
        if column.dtype == pl.String:
            return _from_iso(column)
        if column.dtype == pl.Datetime:
            return column.dt.epoch("us").alias(TIME)
        if self.unit == "ns":
            return (column.cast(pl.Int64, strict=False) // 1000).alias(TIME)
        scale = _MICROSECONDS_IN[self.unit]
        if column.dtype.is_integer():
            column = column.cast(pl.Int64, strict=False)  # which can hold the bounds
        sane = column.is_between(FIRST_TIME // scale, LAST_TIME // scale)
        if not sane.all():
            column = column.set(~sane, None)
        times = (column * scale).round() if column.dtype.is_float() else column * scale
        return times.cast(pl.Int64).alias(TIME)

    def write(self, time: pl.Expr) -> pl.Expr:
        """Null for a time that the column's type cannot hold, as in nanoseconds after the year 2262."""
        if self.dtype == pl.String:
            return time.cast(pl.Datetime("us")).dt.strftime("%Y-%m-%dT%H:%M:%S%.fZ")
        if isinstance(self.dtype, pl.Datetime):
            return time.cast(pl.Datetime("us", self.dtype.time_zone)).cast(self.dtype, strict=False)
        if self.unit == "ns":
            return (time.cast(pl.Int128) * 1000).cast(self.dtype, strict=False)
        scale = _MICROSECONDS_IN[self.unit]
        return time / scale if self.dtype.is_float() else time // scale

    def check_fits(self, name: str, duration: int) -> None:
        if self.dtype.is_integer() and duration % _MICROSECONDS_IN.get(self.unit, 1):
            raise Invalid(f"{name} must be a whole number of the time column's unit, {self.unit}")


def _from_iso(column: pl.Series) -> pl.Series:
    """A time without a zone is in UTC. Polars reads the two common forms, and Python the rest."""
    times = integers(TIME, [None]).new_from_index(0, len(column))
    for form in ("%+", "%Y-%m-%dT%H:%M:%S%.f"):
        if times.has_nulls():
            times = times.fill_null(column.str.to_datetime(form, time_unit="us", strict=False).dt.epoch("us"))
    if times.has_nulls():
        rest = times.is_null().arg_true()
        times = times.scatter(rest, integers(TIME, list(map(_parse, column.gather(rest)))))
    return times.set(~times.is_between(FIRST_TIME, LAST_TIME).fill_null(True), None)


def _parse(text: str | None) -> int | None:
    with suppress(ValueError, TypeError):
        time = datetime.fromisoformat(text or "")
        return (time.replace(tzinfo=time.tzinfo or UTC) - EPOCH) // MICROSECOND
    return None
