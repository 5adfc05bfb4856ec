"""Batches of records that are alike but for their values: one size, one time, no keys and no headers.

The framing of such records repeats at a fixed stride, so a batch is built, checked and taken apart with
a few slices, and no step for each record. The bytes are the same that the general builder makes.
"""

import re
import struct
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from typing import Annotated, NamedTuple

import msgspec

from plait.wire.batch import HEADER_BYTES

MIN_RECORDS = 32  # fewer are quicker one by one
MAX_RECORDS = 32768
_SHAPES_KEPT = 128
_UNPACKED_AT_ONCE = 32
_NOT_NEGATIVE, _NEGATIVE = bytes(range(0, 128, 2)), bytes(range(1, 128, 2))  # the numbers of one byte
_LAST_BYTE = b"\0"  # a record ends with its number of headers
# A first record without a key: its length, attributes, distance in time, number, key, and value's size.
_FIRST = re.compile(rb"[\x80-\xff]{0,3}[\0-\x7f]\0\0\0\x01([\x80-\xff]{0,3}[\0-\x7f])")


def _varint(number: int) -> bytes:
    zigzag, encoded = 2 * number, bytearray()
    while zigzag >= 0x80:
        encoded.append(zigzag & 0x7F | 0x80)
        zigzag >>= 7
    return bytes(encoded) + bytes([zigzag])


def _number(varint: bytes) -> int:
    zigzag = 0
    for byte in reversed(varint):
        zigzag = zigzag << 7 | byte & 0x7F
    return zigzag >> 1


def _each(digits: Iterable[int], times: int) -> bytes:
    return b"".join(bytes([digit]) * times for digit in digits)


# A record's number takes one, two or three bytes. For each width: its first number, and each byte.
_LOWEST = bytes(range(128, 256, 2))
_NUMBERS = [
    (0, [_NOT_NEGATIVE]),
    (64, [_LOWEST * 127, _each(range(1, 128), 64)]),
    (8192, [_LOWEST * 128 * 3, _each(range(128, 256), 64) * 3, _each(range(1, 4), 8192)]),
]


class _Run(NamedTuple):
    """Records with numbers of one width. `framing` comes before each value, with zeros for the number."""

    first: int
    records: int
    framing: bytes
    number_at: int  # the distance in time is just before it
    number_bytes: list[bytes]  # for as many records as may have this width
    stride: int


@lru_cache(_SHAPES_KEPT)
def _runs(records: int, size: int) -> list[_Run]:
    runs = []
    after_number = b"\x01" + _varint(size)  # no key
    for first, columns in _NUMBERS:
        if (count := min(records - first, len(columns[0]))) > 0:
            # The record's length, its attributes and its distance in time.
            before_number = _varint(2 + len(columns) + len(after_number) + size + len(_LAST_BYTE)) + b"\0\0"
            framing = before_number + bytes(len(columns)) + after_number
            stride = len(framing) + size + len(_LAST_BYTE)
            runs.append(_Run(first, count, framing, len(before_number), columns, stride))
    return runs


def alike(items: Sequence[object]) -> list[bytes] | None:
    """The items, if they are values for `build`. It looks at their types and sizes in one quick pass."""
    if MIN_RECORDS <= len(items) <= MAX_RECORDS and type(first := items[0]) is bytes:
        with suppress(msgspec.ValidationError, BufferError):
            return msgspec.convert(items, _all_of_size(len(first)), builtin_types=(bytes,))
    return None


@lru_cache(_SHAPES_KEPT)
def _all_of_size(size: int) -> type[list[bytes]]:
    return list[Annotated[bytes, msgspec.Meta(min_length=size, max_length=size)]]


def build(values: list[bytes]) -> bytearray:
    """A batch with a blank header, of values that are `alike`."""
    batch = bytearray(HEADER_BYTES)
    for run in _runs(len(values), len(values[0])):
        start, some = len(batch), values[run.first : run.first + run.records]
        some[0] = b"".join((batch, run.framing, some[0]))  # so that the bulk of it is copied only once
        some[-1] += _LAST_BYTE
        batch = bytearray(_LAST_BYTE + run.framing).join(some)
        for at, column in enumerate(run.number_bytes, start + run.number_at):
            batch[at :: run.stride] = column[: run.records]
    return batch


def value_size(plain: memoryview, records: int, *, latest_ms: int | None = None) -> int | None:
    """The size of the values, if the batch is exactly what `build` makes of as many.

    With `latest_ms`, a record's time may be up to 63 ms from the first's, as with a busy Kafka producer,
    and the highest must be exactly so much after it.
    """
    if not (MIN_RECORDS <= records <= MAX_RECORDS and (first := _FIRST.match(plain, HEADER_BYTES))):
        return None
    size, body = _number(first[1]), len(plain) - HEADER_BYTES
    shortest = len(first[0]) + size + len(_LAST_BYTE)
    if not 0 <= body // records - shortest <= len(_NUMBERS):  # so most other batches cost next to nothing
        return None
    runs = _runs(records, size)
    fits = sum(run.records * run.stride for run in runs) == body
    return size if fits and _has_framing(plain, runs, latest_ms) else None


def values(plain: memoryview, records: int, size: int) -> list[bytes]:
    """Of a batch for which `value_size` gave this size."""
    found: list[bytes] = []
    start = HEADER_BYTES
    for run in _runs(records, size):
        layout = f"{len(run.framing)}x{size}sx"
        rest = start + run.records // _UNPACKED_AT_ONCE * _UNPACKED_AT_ONCE * run.stride
        found += chain.from_iterable(struct.iter_unpack(layout * _UNPACKED_AT_ONCE, plain[start:rest]))
        found += struct.unpack_from(layout * (run.records % _UNPACKED_AT_ONCE), plain, rest)
        start += run.records * run.stride
    return found


def _has_framing(batch: memoryview, runs: list[_Run], latest_ms: int | None) -> bool:
    plain = bytes(batch)  # its strided slices are far quicker than a view's
    start, times = HEADER_BYTES, b""
    for _, records, framing, number_at, number_bytes, stride in runs:
        stop = start + records * stride
        expected = [framing[at : at + 1] * records for at in range(len(framing))]
        expected[number_at : number_at + len(number_bytes)] = [column[:records] for column in number_bytes]
        found = [plain[at:stop:stride] for at in range(start, start + len(framing))]
        if latest_ms is not None:
            expected[number_at - 1] = found[number_at - 1]
            times += found[number_at - 1]
        if found != expected or plain[start + stride - 1 : stop : stride] != _LAST_BYTE * records:
            return False
        start = stop
    return latest_ms is None or _is_highest(latest_ms, times)


def _is_highest(number: int, varints: bytes) -> bool:
    """Whether each byte is a whole number, and this one, which is not negative, is the highest of them."""
    if not 0 <= 2 * number < 0x80:
        return False
    return 2 * number in varints and not varints.translate(None, _NEGATIVE + _NOT_NEGATIVE[: number + 1])
