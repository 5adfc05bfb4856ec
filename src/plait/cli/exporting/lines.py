"""Writes batches as JSON lines."""

from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from plait import Batch, Record
from plait.cli.read import json_lines, shown, shown_headers
from plait.client.records import column_name

_fields_of = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def write(batches: Iterable[Batch], put: Callable[[bytes], object], *, decode: bool) -> int:
    """Returns the number of misfits."""
    misfits = 0
    for batch in batches:
        if decode:
            rows = list(map(_row, batch))
            misfits += sum("_misfit" in row for row in rows)
            put(msgspec.json.Encoder().encode_lines(rows))
        else:
            put(json_lines(batch))
    return misfits


def _row(record: Record) -> dict[str, Any]:
    """The value's fields are copied as they are written, so no number is rounded."""
    row = _fields(record.value) if record.value is not None else {}
    row["_position"], row["_topic"] = record.position, record.topic
    row["_partition"], row["_offset"] = record.partition, record.offset
    row["_timestamp"], row["_key"] = record.timestamp, shown(record.key)
    row["_headers"] = shown_headers(record.header_pairs) if record.header_pairs else {}
    row["_tombstone"] = record.value is None
    return row


def _fields(value: bytes) -> dict[str, Any]:
    try:
        text = value.decode()  # msgspec does not check what it only copies
        fields = _fields_of(text)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return {"_misfit": shown(value)}
    if "\n" in text or "\r" in text:  # which in valid JSON are only spacing
        fields = _fields_of(text.replace("\n", " ").replace("\r", " "))
    if '"_' in text or "\\u" in text:
        return {column_name(name): data for name, data in fields.items()}
    return fields
