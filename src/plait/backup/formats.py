"""What a backup's objects hold. Each is a versioned header, a SHA-256, and msgpack compressed with zstd."""

import struct
from collections.abc import Iterator
from hashlib import sha256
from typing import TypeVar

from msgspec import DecodeError, Struct, field, msgpack

from plait.errors import Corrupt
from plait.storage.blocks import NewerFormat
from plait.storage.index import Entry, unpack_rows
from plait.wire import compression

FORMAT_VERSION = 1
MAX_EXPANDED_BYTES = 1 << 30

_MAGIC = b"PLAITBAK"
_HEADER = struct.Struct("<8sI32s")  # magic, version, the digest of the version and the body

T = TypeVar("T")


class Owner(Struct):
    """Names the one log whose backups a folder holds."""

    log_id: str


class Piece(Struct, array_like=True, frozen=True):
    """An object that never changes, and that any number of backups may share."""

    key: str
    size: int
    digest: bytes
    raw_bytes: int  # of its contents, before compression
    start: int = 0  # the first position, if it holds batches


class Batches(Struct, array_like=True):
    """Index rows in position order, and their batches end to end."""

    rows: bytes
    data: memoryview

    def checked(self, source: str) -> Iterator[tuple[Entry, memoryview]]:
        at = 0
        for entry in unpack_rows(self.rows):
            batch = self.data[at : at + entry.size]
            if not entry.matches(batch):
                raise Corrupt(f"{source} has a damaged batch at position {entry.position}")
            yield entry, batch
            at += entry.size


class Lane(Struct):
    """The batches of some topics, in position order. The next backup keeps the pieces below `settled`."""

    pieces: list[Piece] = []
    settled: int = 0
    whole_bytes: int = 0  # its size when it was last copied from the beginning

    @property
    def raw_bytes(self) -> int:
        return sum(piece.raw_bytes for piece in self.pieces)

    def reusable(self) -> "Lane":
        return Lane(
            [piece for piece in self.pieces if piece.start < self.settled], self.settled, self.whole_bytes
        )


class Manifest(Struct):
    """One backup. It is written last, and names every piece, so it needs no other manifest."""

    name: str
    log_id: str
    hold: int  # a log that remembers this id descends from the backup's cut
    cut: int
    tail: int
    time_ms: int
    topics: int
    state: Piece
    table_topics: list[int] = []  # by number: those that `tables` has, and that do not count in `records`
    records: Lane = field(default_factory=Lane)
    tables: Lane = field(default_factory=Lane)
    available: list[Piece] = []
    notes: list[str] = []

    @property
    def pieces(self) -> list[Piece]:
        return [self.state, *self.records.pieces, *self.tables.pieces, *self.available]


class Intent(Struct):
    """A backup that is running or was interrupted, and the pieces of others that it may use."""

    time_ms: int
    borrowed: list[str]


def seal(contents: object) -> bytes:
    body = compression.shrink(msgpack.encode(contents))
    return _HEADER.pack(_MAGIC, FORMAT_VERSION, _digest(FORMAT_VERSION, body)) + body


def digest_of(sealed: bytes) -> bytes:
    return bytes(_HEADER.unpack_from(sealed)[2])


def unseal(sealed: bytes, kind: type[T], name: str) -> T:
    if len(sealed) < _HEADER.size or not sealed.startswith(_MAGIC):
        raise Corrupt(f"{name} is damaged: it does not begin with the header of a Plait backup")
    (_, version, digest), body = _HEADER.unpack_from(sealed), memoryview(sealed)[_HEADER.size :]
    if digest != _digest(version, body):
        raise Corrupt(f"{name} is damaged or cut short: it does not match its checksum")
    if version != FORMAT_VERSION:
        raise NewerFormat(
            f"{name} is in format {version}, and this Plait reads {FORMAT_VERSION}; upgrade Plait"
        )
    try:
        return msgpack.decode(compression.expand(compression.ZSTD, body, MAX_EXPANDED_BYTES), type=kind)
    except DecodeError as error:
        raise Corrupt(f"{name} does not hold what its name says: {error}") from None


def _digest(version: int, body: bytes | memoryview) -> bytes:
    digest = sha256(version.to_bytes(4, "little"))
    digest.update(body)
    return digest.digest()
