"""Cuts the input at the ends of lines, and keeps count of them."""

import codecs
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from plait.cli.failures import BadInput
from plait.client.values import MAX_RECORD_BYTES

TOO_LONG = f"it is longer than a record may be ({MAX_RECORD_BYTES} bytes)"


class Block(NamedTuple):
    """Whole lines, of which the first has the number `line`. Only the input's last may lack its LF."""

    line: int
    data: bytes

    def lines(self) -> list[bytes]:
        data = self.data.replace(b"\r\n", b"\n") if b"\r" in self.data else self.data
        lines = data.split(b"\n")
        if not lines[-1]:
            lines.pop()
        return lines


class Chunk(NamedTuple):
    """Records that are ready to append."""

    values: list[bytes]
    keys: list[bytes | None] | None = None


def blocks(pieces: Iterable[bytes], encoding: str | None) -> Iterator[Block]:
    """With an `encoding` the blocks are valid UTF-8. Without one they are the bytes as they came."""
    line, rest = 1, b""
    try:
        for piece in _as_utf8(pieces, encoding) if encoding else pieces:
            data = rest + piece
            if len(data) > MAX_RECORD_BYTES:  # a piece is shorter than that, so only the first line can be
                first = data.partition(b"\n")[0].removesuffix(b"\r")
                if len(_block(line, first).data) > MAX_RECORD_BYTES:
                    raise BadInput(line, TOO_LONG)
            end = data.rfind(b"\n") + 1
            rest = data[end:]
            if end:
                yield _block(line, data[:end])
                line += data.count(b"\n")
    except UnicodeError as error:
        raise BadInput(
            line,
            f"it is not {encoding} text ({getattr(error, 'reason', error)});"
            " name the encoding, as in --encoding cp1252 or --encoding utf-16",
        ) from None
    if encoding is None and line == 1 and b"\r" in rest.rstrip(b"\r"):
        raise BadInput(line, "its lines end in CR alone; convert them, as with tr '\\r' '\\n'")
    if rest:
        yield _block(line, rest)


def _block(line: int, data: bytes) -> Block:
    return Block(line, data.removeprefix(codecs.BOM_UTF8) if line == 1 else data)


def _as_utf8(pieces: Iterable[bytes], encoding: str) -> Iterator[bytes]:
    decoder = codecs.getincrementaldecoder(encoding)()
    for piece in chain(filter(None, pieces), [b""]):
        state = decoder.getstate()
        try:
            yield decoder.decode(piece, final=not piece).encode()
        except UnicodeDecodeError as error:
            # What comes before the fault goes out first, so that the fault's line is known.
            decoder.setstate(state)
            yield decoder.decode(piece[: max(0, len(piece) - len(error.object) + error.start)]).encode()
            raise
