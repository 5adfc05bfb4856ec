"""JSON lines: each is stored as written, under the key in one of its fields."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from plait.cli.failures import BadInput
from plait.cli.inputs.blocks import TOO_LONG, Block, Chunk
from plait.client.values import MAX_RECORD_BYTES

_QUOTE, _BACKSLASH = b'"\\'


def json_chunks(blocks: Iterable[Block], field: str) -> Iterator[Chunk]:
    # Only the key is built. The rest of a line is checked and passed over.
    keyed = msgspec.defstruct("Keyed", [("key", msgspec.Raw)], rename={"key": field}, gc=False)
    decoder: msgspec.json.Decoder[Any] = msgspec.json.Decoder(keyed)
    for block in blocks:
        values: list[bytes] = []
        keys: list[bytes | None] = []
        for number, line in enumerate(block.lines(), block.line):
            try:
                key = _key(bytes(decoder.decode(line).key), field)
                if key and len(key) + len(line) > MAX_RECORD_BYTES:
                    raise ValueError(f"with its key, {TOO_LONG}")
            except (ValueError, msgspec.DecodeError, RecursionError) as error:
                if not line.strip():
                    continue
                yield Chunk(values, keys)
                raise BadInput(number, _cause(error, line, field)) from None
            values.append(line)
            keys.append(key)
        yield Chunk(values, keys)


def _key(raw: bytes, field: str) -> bytes | None:
    """A string gives its text, and a number its digits as written."""
    if raw[0] == _QUOTE:
        return msgspec.json.decode(raw, type=str).encode() if _BACKSLASH in raw else raw[1:-1]
    if raw[0] in b"[{":
        raise ValueError(f"the field {field!r} holds an array or an object, which cannot be a key")
    return None if raw == b"null" else raw


def _cause(error: Exception, line: bytes, field: str) -> str:
    if isinstance(error, msgspec.ValidationError):
        if line.lstrip().startswith(b"{"):
            return f"it has no field {field!r}"
        return "it is not a JSON object, and --key needs one on each line"
    if isinstance(error, msgspec.DecodeError):
        if b"}\r{" in line:
            return "its lines end in CR alone; convert them to LF"
        if re.search(rb"[:,\[]\s*(NaN|-?Infinity)\s*[,\]}]", line):
            return f"JSON has no NaN or Infinity ({error}); write null"
        return f"it is not a whole JSON object ({error}); --key needs one on each line, or --csv"
    return "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
