"""Decodes JSON objects to Polars columns, for stream jobs and for readers of frames."""

from collections.abc import Collection, Sequence
from datetime import UTC, date, datetime, timedelta
from typing import Annotated, Any, NamedTuple, TypedDict, cast

import msgspec
import polars as pl
from polars.exceptions import PanicException

from plait.errors import Invalid

EPOCH, MICROSECOND = datetime(1970, 1, 1, tzinfo=UTC), timedelta(microseconds=1)
FIRST_TIME = (datetime.min.replace(tzinfo=UTC) - EPOCH) // MICROSECOND
LAST_TIME = (datetime.max.replace(tzinfo=UTC) - EPOCH) // MICROSECOND

UNDECODABLE = (msgspec.DecodeError, TypeError, UnicodeError, RecursionError)
_FAILURES = (Exception, PanicException)
_PAST_FLOAT32 = 2.0**128 - 2.0**103  # from here on a number would become infinite
_FLOAT32 = Annotated[float, msgspec.Meta(gt=-_PAST_FLOAT32, lt=_PAST_FLOAT32)]
_PLAIN = {pl.String: str, pl.Boolean: bool, pl.Float64: float, pl.Float32: _FLOAT32, pl.Date: date}
_BITS = {pl.Int8: 8, pl.Int16: 16, pl.Int32: 32, pl.Int64: 64}
_UNSIGNED_BITS = {pl.UInt8: 8, pl.UInt16: 16, pl.UInt32: 32, pl.UInt64: 63}  # msgspec bounds no more
_NULL = msgspec.Raw(b"null")


class Decoded(NamedTuple):
    """The columns have a row for each value but the misfits: those are by index, each with its cause."""

    columns: list[pl.Series]
    misfits: dict[int, str]


class Decoder:
    """Fields not in the schema are passed over, unless `closed`. Those named `as_json` stay JSON text."""

    def __init__(
        self,
        schema: pl.Schema,
        *,
        optional: Collection[str],
        as_json: Collection[str] = (),
        closed: bool = False,
    ) -> None:
        self.schema = schema
        self._as_json = as_json
        fields: dict[str, tuple[Any, ...]] = {
            name: (msgspec.Raw, _NULL)
            if name in as_json
            else (_python_type(name, dtype), *([None] if name in optional else []))
            for name, dtype in schema.items()
        }
        struct = object_type(fields, closed=closed)
        self._decode = msgspec.json.Decoder(struct).decode
        # Written out, this takes a third of the time of `attrgetter`. The names are this module's own.
        self._getters = [
            eval(f"lambda all: [one.{field} for one in all]") for field in struct.__struct_fields__
        ]

    def decode(self, values: Sequence[Any]) -> Decoded:
        try:
            return Decoded(self._columns(list(map(self._decode, values))), {})
        except _FAILURES:
            pass
        records, indexes, misfits = [], [], {}
        for index, value in enumerate(values):
            try:
                records.append(self._decode(value or b""))
                indexes.append(index)
            except UNDECODABLE as error:
                misfits[index] = str(error) if value else "the record has no value"
        return Decoded(self._fitting(records, indexes, misfits), misfits)

    def _fitting(self, records: list[Any], indexes: list[int], misfits: dict[int, str]) -> list[pl.Series]:
        """Halves the records until those are found that decode, but that no column can hold."""
        try:
            return self._columns(records)
        except _FAILURES as error:
            if len(records) <= 1:
                misfits[indexes[0]] = str(error)
                return self._columns([])
        halves = slice(len(records) // 2), slice(len(records) // 2, None)
        first, second = (self._fitting(records[half], indexes[half], misfits) for half in halves)
        return [pl.concat(both, rechunk=True) for both in zip(first, second, strict=True)]

    def _columns(self, records: list[Any]) -> list[pl.Series]:
        return [
            _json_column(name, list(map(bytes, getter(records))))
            if name in self._as_json
            else _column(name, getter(records), dtype)
            for (name, dtype), getter in zip(self.schema.items(), self._getters, strict=True)
        ]


def object_type(fields: dict[str, tuple[Any, ...]], *, closed: bool) -> type[msgspec.Struct]:
    """A struct for JSON objects, from each field's type and perhaps its default."""
    for name in fields:
        if not is_field_name(name):
            raise Invalid(f"column {name!r}: a name cannot hold a quote, a backslash or a control character")
    names = {f"f{number}": name for number, name in enumerate(fields)}
    described: list[Any] = [(field, *fields[name]) for field, name in names.items()]
    return msgspec.defstruct(
        "Record",
        described,
        rename=names,
        kw_only=True,
        gc=False,
        forbid_unknown_fields=closed,
    )


def is_field_name(name: str) -> bool:
    """msgspec matches only names that JSON writes without an escape."""
    return not any(letter in '"\\' or letter < " " for letter in name)


def _column(name: str, values: list[Any], dtype: pl.DataType) -> pl.Series:
    if isinstance(dtype, pl.Datetime):  # named last, since a name could be taken for a pattern
        return (_fine_times if dtype.time_unit == "ns" else _times)(name, values, dtype).alias(name)
    if values and _has_lists(dtype):  # Polars would make a Series of each, at many times the cost
        text = pl.Series([msgspec.json.encode(values)]).cast(pl.String)
        return cast(pl.Series, text.str.json_decode(pl.List(dtype))[0]).alias(name)
    return pl.Series(name, values, dtype)


def _times(name: str, values: list[datetime | None], dtype: pl.Datetime) -> pl.Series:
    """One without a zone is in UTC."""
    values = [time and time.replace(tzinfo=time.tzinfo or UTC) for time in values]
    times = pl.Series(values, dtype=pl.Datetime("us", "UTC"))
    if not times.to_physical().is_between(FIRST_TIME, LAST_TIME).all():
        raise ValueError(f"{name} is not a time in the years 1 to 9999")
    return times.cast(dtype)


def _fine_times(name: str, values: list[str | None], dtype: pl.Datetime) -> pl.Series:
    """From text, since a `datetime` has no nanoseconds."""
    texts, fraction = pl.Series(values, dtype=pl.String), r"(\.[0-9]{6})([0-9]{1,3})[0-9]*"
    try:
        coarse = msgspec.convert(texts.str.replace(fraction, "$1").to_list(), list[datetime | None])
    except msgspec.ValidationError:
        raise ValueError(f"{name} is not an RFC 3339 time") from None
    rest = texts.str.extract(fraction, 2).str.pad_end(3, "0").cast(pl.Int128).fill_null(0)
    return (_times(name, coarse, dtype).to_physical() + rest).cast(pl.Int64).cast(dtype)


def _has_lists(dtype: Any) -> bool:
    if isinstance(dtype, pl.Struct):
        return any(_has_lists(field.dtype) for field in dtype.fields)
    return isinstance(dtype, pl.List)


def _json_column(name: str, values: list[bytes]) -> pl.Series:
    text = pl.Series(name, values, pl.Binary).cast(pl.String)
    return text.set(text == "null", None)


def _python_type(name: str, dtype: Any, *, nested: bool = False) -> Any:
    base = dtype.base_type()
    found: Any
    if base in _PLAIN:
        found = _PLAIN[base]
    elif bits := _BITS.get(base):
        found = Annotated[int, msgspec.Meta(ge=-(1 << bits - 1), le=(1 << bits - 1) - 1)]
    elif base == pl.UInt64 and not nested:  # Polars refuses a larger number, but in a list makes it null
        found = Annotated[int, msgspec.Meta(ge=0)]
    elif bits := _UNSIGNED_BITS.get(base):
        found = Annotated[int, msgspec.Meta(ge=0, le=(1 << bits) - 1)]
    elif base == pl.Datetime and not nested:
        found = str if dtype.time_unit == "ns" else datetime
    elif isinstance(dtype, pl.List):
        found = list[_python_type(name, dtype.inner, nested=True)]  # type: ignore[misc]
    elif isinstance(dtype, pl.Struct):
        fields = {field.name: _python_type(name, field.dtype, nested=True) for field in dtype.fields}
        found = cast(Any, TypedDict)("Fields", fields, total=False)
    else:
        raise Invalid(
            f"column {name!r}: JSON cannot be read as {dtype}; read a String or a number, and cast it"
        )
    return found | None
