"""Turns a topic's JSON records into rows. A record that does not fit becomes a dead letter."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime
from operator import attrgetter
from typing import Annotated, Any, NamedTuple, TypedDict, cast

import msgspec
import polars as pl

from plait import Invalid
from plait.streams.outputs import Outputs
from plait.streams.rows import FAILURES, MARK, POSITION, TIME, Frame, in_order, integers
from plait.streams.times import FIRST_TIME, LAST_TIME, TimeColumn

DECODED_AT_ONCE = 4096  # records, whose objects then stay in the CPU's cache
_PLAIN = {pl.String: str, pl.Boolean: bool, pl.Float64: float, pl.Float32: float, pl.Date: date}
_BITS = {pl.Int8: 8, pl.Int16: 16, pl.Int32: 32, pl.Int64: 64}
_UNSIGNED_BITS = {pl.UInt8: 8, pl.UInt16: 16, pl.UInt32: 32, pl.UInt64: 63}  # msgspec bounds no more
_UNDECODABLE = (msgspec.DecodeError, TypeError, UnicodeError, RecursionError)


class Run(NamedTuple):
    """Records of one partition, in order. `mark` is that partition's watermark before them."""

    values: Sequence[bytes | None]
    positions: Sequence[int]
    mark: int


@dataclass(eq=False)
class Source:
    topic: str
    schema: pl.Schema
    optional: Collection[str]
    time: TimeColumn | None
    lateness: int

    def __post_init__(self) -> None:
        names = {f"f{number}": name for number, name in enumerate(self.schema)}
        fields: list[Any] = [
            (field, _python_type(name, self.schema[name]), *([None] if name in self.optional else []))
            for field, name in names.items()
        ]
        struct = msgspec.defstruct("Record", fields, rename=names, kw_only=True, gc=False)
        self._decode = msgspec.json.Decoder(struct).decode
        self._getters = list(map(attrgetter, names))

    def rows(self, runs: Sequence[Run], out: Outputs) -> tuple[Frame | None, list[int]]:
        """The rows in total order, and each partition's watermark after them."""
        frames, marks = [], []
        for run in runs:
            spans = [
                slice(at, at + DECODED_AT_ONCE) for at in range(0, len(run.values) or 1, DECODED_AT_ONCE)
            ]
            parts = [self._columns(run.values[span], run.positions[span], out) for span in spans]
            frame, mark = parts[0] if len(parts) == 1 else pl.concat(parts, rechunk=True), run.mark
            if self.time and len(frame):
                frame, mark = self._timed(frame, self.time, mark, out)
            frames.append(frame)
            marks.append(mark)
        frames = [frame for frame in frames if len(frame)]
        return in_order(frames) if frames else None, marks

    def _columns(self, values: Sequence[Any], positions: Sequence[int], out: Outputs) -> Frame:
        try:
            return self._frame(list(map(self._decode, values)), positions)
        except FAILURES:
            pass
        records, kept = [], []
        for value, position in zip(values, positions, strict=True):
            try:
                records.append(self._decode(value or b""))
                kept.append((position, value))
            except _UNDECODABLE as error:
                detail = str(error) if value else "the record has no value"
                out.bury("undecodable", f"topic {self.topic}: {detail}", position, value)
        return self._fitting(records, kept, out)

    def _fitting(self, records: list[Any], origins: list[tuple[int, bytes]], out: Outputs) -> Frame:
        """Halves the records until those are found that decode, but that no column can hold."""
        try:
            return self._frame(records, [position for position, _ in origins])
        except FAILURES as error:
            if len(records) <= 1:
                out.bury("undecodable", f"topic {self.topic}: {error}", *origins[0])
                return self._frame([], [])
        halves = slice(len(records) // 2), slice(len(records) // 2, None)
        return pl.concat(self._fitting(records[half], origins[half], out) for half in halves)

    def _frame(self, records: list[Any], positions: Sequence[int]) -> Frame:
        columns = [
            _column(name, list(map(getter, records)), dtype)
            for (name, dtype), getter in zip(self.schema.items(), self._getters, strict=True)
        ]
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


def _column(name: str, values: list[Any], dtype: pl.DataType) -> pl.Series:
    if isinstance(dtype, pl.Datetime):  # one without a zone is in UTC
        values = [time and time.replace(tzinfo=time.tzinfo or UTC) for time in values]
        times = pl.Series(name, values, pl.Datetime("us", "UTC"))
        if not times.to_physical().is_between(FIRST_TIME, LAST_TIME).all():
            raise ValueError(f"{name} is not a time in the years 1 to 9999")
        return times.cast(dtype)
    return pl.Series(name, values, dtype)


def _python_type(name: str, dtype: Any, *, nested: bool = False) -> Any:
    base = dtype.base_type()
    found: Any
    if base in _PLAIN:
        found = _PLAIN[base]
    elif bits := _BITS.get(base):
        found = Annotated[int, msgspec.Meta(ge=-(1 << bits - 1), le=(1 << bits - 1) - 1)]
    elif bits := _UNSIGNED_BITS.get(base):
        found = Annotated[int, msgspec.Meta(ge=0, le=(1 << bits) - 1)]
    elif base == pl.Datetime and not nested:
        found = datetime
    elif isinstance(dtype, pl.List):
        found = list[_python_type(name, dtype.inner, nested=True)]  # type: ignore[misc]
    elif isinstance(dtype, pl.Struct):
        fields = {field.name: _python_type(name, field.dtype, nested=True) for field in dtype.fields}
        found = cast(Any, TypedDict)("Fields", fields, total=False)
    else:
        raise Invalid(
            f"column {name!r}: a source cannot read {dtype}; read a String or a number, and cast it"
        )
    return found | None
