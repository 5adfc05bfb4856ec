"""Turns what callers pass into what a batch holds, or says why it cannot."""

import operator
from collections.abc import Iterable, Mapping
from datetime import datetime

from plait.errors import Invalid, TooLarge, WrongType
from plait.wire.batch import HEADER_BYTES, MAX_BATCH_BYTES
from plait.wire.records import HEADER_OVERHEAD_BYTES, RECORD_OVERHEAD_BYTES, Headers
from plait.wire.topics import check_topic_name

Data = bytes | bytearray | memoryview | str
HeadersLike = Mapping[str, Data | None] | Iterable[tuple[str, Data | None]]

MAX_RECORD_BYTES = MAX_BATCH_BYTES - HEADER_BYTES - RECORD_OVERHEAD_BYTES


def as_bytes(data: Data | None) -> bytes | None:
    """A mutable buffer is copied, since the caller may reuse it before it is sent."""
    if data is None:
        return None
    if isinstance(data, str):
        try:
            return data.encode()
        except UnicodeEncodeError as error:
            raise Invalid(f"the text cannot be stored as UTF-8: {error}") from None
    if isinstance(data, bytes | bytearray | memoryview):
        return bytes(data)
    raise WrongType(f"keys, values and headers are bytes or str, not {type(data).__name__}; encode it first")


def as_headers(headers: HeadersLike) -> tuple[Headers, int]:
    """The headers, and the most bytes that they take."""
    pairs: Headers = []
    size = 0
    for pair in headers.items() if isinstance(headers, Mapping) else headers:
        try:
            name, value = () if isinstance(pair, str) else pair
        except (TypeError, ValueError):
            raise WrongType(
                f"headers are a dict, or pairs of name and value; {pair!r:.80} is no pair"
            ) from None
        if not isinstance(name, str):
            raise WrongType(f"a header's name is a str, not {type(name).__name__}")
        pairs.append((str.__str__(name), as_bytes(value)))
        size += HEADER_OVERHEAD_BYTES + len(as_bytes(name) or b"") + len(pairs[-1][1] or b"")
    return pairs, size


def as_topic(name: str) -> str:
    check_topic_name(name)
    return str.__str__(name)  # of an enum member, its value


def as_natural(name: str, number: int) -> int:
    try:
        plain = operator.index(number)
    except TypeError:
        raise WrongType(f"{name} is an int, not {type(number).__name__}") from None
    if not 0 <= plain < 1 << 62:
        raise Invalid(f"{name} is out of range: {plain}")
    return plain


def as_place(name: str, place: int | datetime) -> tuple[int | None, int | None]:
    """A position, or else a time in Unix milliseconds."""
    if not isinstance(place, datetime):
        return as_natural(name, place), None
    if place.tzinfo is None:
        raise Invalid(f"{name} needs a time zone, as in datetime.now(UTC) or {name}.astimezone()")
    return None, round(place.timestamp() * 1000)


def too_large(size: int, which: str = "the record") -> TooLarge:
    return TooLarge(f"{which} has {size} bytes; the limit is {MAX_RECORD_BYTES}")
