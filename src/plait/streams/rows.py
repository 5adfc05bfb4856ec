"""An epoch's rows are one Polars frame: the user's columns, and beside them a few of the engine's."""

import io
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from types import NoneType
from typing import Any

import msgspec
import polars as pl
from google_crc32c import value as crc32c
from polars.exceptions import PanicException

from plait import Corrupt, TooLarge
from plait.jobs.stored import END

RESERVED = "_plait_"
POSITION = RESERVED + "position"  # of the record that the row came from
TIME = RESERVED + "time"  # event time, in Unix microseconds
MARK = RESERVED + "mark"  # the watermark of the record's partition, once the record had come
HASH = RESERVED + "hash"
KEY = RESERVED + "key"
NULL_KEY = "\0"  # in that column
_NOT_NULL = RESERVED + "nul"
_IN_HEX = f"{NULL_KEY}{RESERVED}hex"  # begins the text of bytes that are not UTF-8, or that begin so
DUE = RESERVED + "due"  # a row of state is spent once the watermark has reached this
# Rows that a function made without a schema are never put in columns, whose types would depend on the rows
# around them. They stay in the epoch's `Outputs.loose`, and this is their number there.
LOOSE = RESERVED + "loose"

NEVER = END + 1

MAX_PIECE_BYTES = 6 << 20  # which fits a record
ROWS_AT_ONCE = 4096  # as Python's objects, which then stay in the CPU's cache
VALUES_AT_ONCE = 512  # of a column, on their way to a function; these stay in its nearest cache

_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"  # Arrow's mark, past which no reader looks
_CRC_RESIDUE = 0x48674BC7  # the CRC-32C of any bytes that end in their own

Frame = pl.DataFrame
Row = dict[str, Any]
Refuse = Callable[[Frame, Exception], None]  # is given a row that is left out, and why
FAILURES = (Exception, PanicException)
SCALARS = frozenset([NoneType, bool, int, float, str, bytes])


def framed(first: pl.Series, *others: pl.Series) -> Frame:
    """Polars' constructor is slower, and would make up a name for a column whose own is empty."""
    return first.to_frame().hstack(list(others), in_place=True)


def without(frame: Frame, *names: str) -> Frame:
    """`drop`, but without the cost of a query."""
    rest = frame.clone()
    for name in names:
        rest.drop_in_place(name)
    return rest


def visible(frame: Frame) -> Frame:
    return without(frame, *(name for name in frame.columns if name.startswith(RESERVED)))


def hidden(frame: Frame) -> list[pl.Series]:
    return [column for column in frame.get_columns() if column.name.startswith(RESERVED)]


def blank(schema: pl.Schema, *, timed: bool) -> Frame:
    own = (POSITION, TIME, MARK) if timed else (POSITION,)
    return Frame(schema={**schema, **dict.fromkeys(own, pl.Int64)})


def stacked(frames: Sequence[Frame]) -> Frame:
    """A column that some of them lack is null there."""
    if len(frames) == 1:
        return frames[0]
    names, types = frames[0].columns, frames[0].dtypes
    alike = all(frame.columns == names and frame.dtypes == types for frame in frames[1:])
    return pl.concat(frames, how="vertical" if alike else "diagonal_relaxed")


def in_order(frames: Sequence[Frame]) -> Frame:
    """Merged by the log's total order."""
    frame = stacked(frames)
    return frame if frame[POSITION].is_sorted() else frame.sort(POSITION, maintain_order=True)


def keyed(frame: Frame, keys: Sequence[str]) -> Frame:
    """With the key as text, and a hash of that. Polars' own hash may change from release to release."""
    texts = [_as_key(as_text(frame[key])) for key in keys]
    text = texts[0]
    for other in texts[1:]:
        text = text.str.len_bytes().cast(pl.String) + ":" + text + other
    if len(text) > ROWS_AT_ONCE and text.approx_n_unique() < len(text) // 4:  # type: ignore[operator]
        distinct = text.unique()
        hashes = _hashes(distinct).gather(places(text, distinct))
    else:
        hashes = _hashes(text)
    return frame.hstack([text.alias(KEY), hashes.alias(HASH)])


def as_text(keys: pl.Series) -> pl.Series:
    """Texts that are equal just if the keys are. A plain cast is not enough for these types."""
    if keys.dtype.is_float():
        keys = keys.set((keys == 0).fill_null(False), 0)  # it may be -0.0
    elif keys.dtype == pl.Time:
        return keys.dt.to_string("%T%.f")
    elif keys.dtype == pl.Duration:
        return keys.dt.to_string("iso")
    elif keys.dtype == pl.Binary:
        return pl.Series(keys.name, list(map(_bytes_as_text, keys.to_list())), pl.String)
    return keys.cast(pl.String)


def _bytes_as_text(key: bytes | None) -> str | None:
    if key is None:
        return None
    with suppress(UnicodeError):
        if not (text := key.decode()).startswith(_IN_HEX):
            return text
    return _IN_HEX + key.hex()


def _as_key(text: pl.Series) -> pl.Series:
    """A text that would pass for null gets a suffix, and so does one that would then pass for that."""
    if text.str.starts_with(NULL_KEY).any():
        text = text.str.replace(f"^{NULL_KEY}({_NOT_NULL})*$", "${0}" + _NOT_NULL)
    return text.fill_null(NULL_KEY)


def places(texts: pl.Series, distinct: pl.Series) -> pl.Series:
    """Where each text is among the distinct ones."""
    return texts.cast(pl.Enum(distinct)).to_physical()


def _hashes(texts: pl.Series) -> pl.Series:
    return pl.Series(HASH, list(map(zlib.crc32, texts.cast(pl.Binary).to_list())), pl.UInt32)


def items(column: pl.Series) -> Iterator[Any]:
    return chain.from_iterable(in_lists(column))


def in_lists(column: pl.Series) -> Iterable[list[Any]]:
    """Its values, made as they are needed. If any could fail to convert, all are made now."""
    if len(column) <= VALUES_AT_ONCE:
        return [column.to_list()]
    lists = (column.slice(at, VALUES_AT_ONCE).to_list() for at in range(0, len(column), VALUES_AT_ONCE))
    return lists if _always_converts(column.dtype) else list(lists)


def _always_converts(dtype: Any) -> bool:
    if isinstance(dtype, pl.Struct):
        return all(_always_converts(field.dtype) for field in dtype.fields)
    if isinstance(dtype, pl.List):
        return _always_converts(dtype.inner)
    return dtype.is_numeric() or dtype in (pl.String, pl.Binary, pl.Boolean)


def as_dicts(frame: Frame) -> Iterator[Row]:
    """The user's columns. Several times quicker than `to_dicts`."""
    frame = visible(frame)
    if (struct := _struct(tuple(frame.columns))) is None:
        return iter(frame.to_dicts())
    pieces = zip(*map(in_lists, frame.get_columns()), strict=True)
    return chain.from_iterable(map(msgspec.structs.asdict, map(struct, *columns)) for columns in pieces)


def encode(frame: Frame, *, compress: bool = False) -> bytes:
    """An Arrow IPC stream, and its CRC. Compressing many rows costs less than it saves in sending them."""
    worth_it = compress and len(frame) > ROWS_AT_ONCE
    stream = frame.rechunk().write_ipc_stream(None, compression="lz4" if worth_it else "uncompressed")
    stream.seek(0, io.SEEK_END)
    stream.write(crc32c(stream.getvalue()).to_bytes(4, "little"))
    return stream.getvalue()


def decode(data: bytes | memoryview, what: str = "a block of state on this worker") -> Frame:
    """Polars trusts the sizes in a stream, and a wrong one can abort the process. So the CRC comes first."""
    data = bytes(data)
    if not (data.endswith(_END_OF_STREAM) or crc32c(data) == _CRC_RESIDUE):  # up to 0.2.1, there was none
        raise Corrupt(f"{what} is damaged: its rows do not match their CRC")
    try:
        return pl.read_ipc_stream(data)
    except FAILURES as error:
        raise Corrupt(f"{what} is damaged: {error}") from None


def pieces(
    frame: Frame, max_bytes: int = MAX_PIECE_BYTES, refuse: Refuse | None = None, *, compress: bool = False
) -> Iterator[tuple[Frame, bytes]]:
    """Slices, in order, each with an encoding of at most `max_bytes`; or of a single row."""
    may_fit = frame.estimated_size() <= max_bytes or len(frame) == 1
    data = encode(frame, compress=compress) if may_fit else None
    if data is not None and len(data) <= (max_bytes if len(frame) > 1 else MAX_PIECE_BYTES):
        yield frame, data
    elif len(frame) == 1:
        error = TooLarge(f"one row, or the state of one key, has more than {MAX_PIECE_BYTES} bytes")
        if refuse is None:
            raise error
        refuse(frame, error)
    else:
        half = len(frame) // 2
        yield from pieces(frame.slice(0, half), max_bytes, refuse, compress=compress)
        yield from pieces(frame.slice(half), max_bytes, refuse, compress=compress)


def json_lines(frame: Frame) -> list[bytes]:
    if len(frame) == 1:
        return [frame.write_json().encode()[1:-1]]  # which spares a start of Polars' streaming engine
    frame.write_ndjson(buffer := io.BytesIO())
    return buffer.getvalue().split(b"\n")[:-1]


def as_builtin(value: Any) -> Any:
    """For what msgspec cannot encode by itself, such as NumPy's numbers."""
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"a row cannot hold a value of type {type(value).__name__}")


as_json = msgspec.json.Encoder(enc_hook=as_builtin).encode


def integers(name: str, values: Iterable[int | None]) -> pl.Series:
    if isinstance(values, range) and len(values) <= ROWS_AT_ONCE:  # Polars would run a query for it
        values = list(values)
    return pl.Series(name, values, pl.Int64)


@lru_cache(256)
def _struct(names: tuple[str, ...]) -> type[msgspec.Struct] | None:
    usable = names and all(name.isidentifier() and not name.startswith("__") for name in names)
    return msgspec.defstruct("Row", names, gc=False) if usable else None
