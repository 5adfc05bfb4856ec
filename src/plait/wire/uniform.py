"""Batches of records that are alike but for their values: one size, one time, no keys and no headers.

The framing of such records repeats at a fixed stride, so a batch is built, checked and taken apart with
a few slices, and no step for each record. The bytes are the same that the general builder makes.
"""

import struct
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from plait.wire.batch import HEADER_BYTES

MIN_RECORDS = 32  # fewer are quicker one by one
MAX_RECORDS = 8192
_UNPACKED_AT_ONCE = 32
_LAST_BYTE = b"\0"  # a record ends with its number of headers


def _varint(number: int) -> bytes:
    zigzag, encoded = 2 * number, bytearray()
    while zigzag >= 0x80:
        encoded.append(zigzag & 0x7F | 0x80)
        zigzag >>= 7
    return bytes(encoded) + bytes([zigzag])


# A record's number takes one byte below 64, and then two. For each width: its first number, and each byte.
_NUMBERS = [
    (0, [bytes(range(0, 128, 2))]),
    (64, [bytes(range(128, 256, 2)) * 127, b"".join(bytes([high]) * 64 for high in range(1, 128))]),
]


class _Run(NamedTuple):
    """Records with numbers of one width. `framing` comes before each value, with zeros for the number."""

    first: int
    records: int
    framing: bytes
    number_at: int
    number_bytes: list[bytes]
    stride: int


def _runs(records: int, size: int) -> Iterator[_Run]:
    after_number = b"\x01" + _varint(size)  # no key
    for first, columns in _NUMBERS:
        if (count := min(records - first, len(columns[0]))) > 0:
            # The record's length, its attributes and its distance in time.
            before_number = _varint(2 + len(columns) + len(after_number) + size + len(_LAST_BYTE)) + b"\0\0"
            framing = before_number + bytes(len(columns)) + after_number
            numbers = [column[:count] for column in columns]
            yield _Run(
                first, count, framing, len(before_number), numbers, len(framing) + size + len(_LAST_BYTE)
            )


def build(values: list[bytes]) -> bytearray | None:
    """A batch with a blank header, if the values have one size."""
    if not MIN_RECORDS <= len(values) <= MAX_RECORDS or len(values[0]) != len(values[-1]):
        return None
    if len(set(map(len, values))) > 1:
        return None
    batch = bytearray(HEADER_BYTES)
    for run in _runs(len(values), len(values[0])):
        start = len(batch)
        batch += run.framing
        batch += (_LAST_BYTE + run.framing).join(values[run.first : run.first + run.records])
        batch += _LAST_BYTE
        for at, column in enumerate(run.number_bytes, start + run.number_at):
            batch[at :: run.stride] = column
    return batch


def value_size(plain: memoryview, records: int) -> int | None:
    """The size of the values, if the batch is exactly what `build` makes of as many."""
    if not MIN_RECORDS <= records <= MAX_RECORDS:
        return None
    body = len(plain) - HEADER_BYTES
    for size in range(max(body // records - 13, 0), body // records - 6):  # framing takes 7 to 13 bytes
        runs = list(_runs(records, size))
        if sum(run.records * run.stride for run in runs) == body:
            return size if _has_framing(plain, runs) else None
    return None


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


def _has_framing(batch: memoryview, runs: list[_Run]) -> bool:
    if (
        batch[HEADER_BYTES : HEADER_BYTES + len(runs[0].framing)] != runs[0].framing
    ):  # the first's number is 0
        return False
    plain = bytes(batch)  # its strided slices are far quicker than a view's
    start = HEADER_BYTES
    for run in runs:
        stop = start + run.records * run.stride
        columns = {at: bytes([byte]) * run.records for at, byte in enumerate(run.framing)}
        columns.update(enumerate(run.number_bytes, run.number_at))
        columns[run.stride - 1] = _LAST_BYTE * run.records
        if any(plain[start + at : stop : run.stride] != column for at, column in columns.items()):
            return False
        start = stop
    return True
