"""The layout of every file: a versioned header, then checksummed blocks."""

import struct
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from enum import Enum
from functools import reduce
from io import BytesIO
from typing import NamedTuple, cast

from google_crc32c import extend as extend_crc32c
from google_crc32c import value as crc32c

from plait.errors import Corrupt
from plait.runtime.seams import Buffer, Disk, File

FORMAT_VERSION = 2  # all earlier ones are read too
TEMPORARY_SUFFIX = ".tmp"

_FILE_MAGIC = b"PLAIT"
_FILE = struct.Struct("<5s3sIQ")  # magic, kind, version, salt
_CRC = struct.Struct("<I")
FILE_HEADER_BYTES = _FILE.size + _CRC.size

_BLOCK_MAGIC = b"\xf7BLK"
_BLOCK = struct.Struct("<4sIIII")  # magic, body size, trailer size, their CRC, the header's CRC
_PLACE = struct.Struct("<QQIII")  # what the header's CRC covers
BLOCK_HEADER_BYTES = _BLOCK.size
_SCAN_BYTES = 1 << 20


class DamagedHeader(Corrupt):
    """Unlike a header that is whole, and names a newer format."""


class NewerFormat(Corrupt):
    """Unlike damage, it is not to be passed over or moved away: what it holds or refers to is unknown."""


class Kind(Enum):
    JOURNAL = b"JNL"
    RUN = b"RUN"
    INDEX = b"IDX"
    MARK = b"MRK"
    MEMBER = b"MBR"
    STUB = b"STB"
    PART = b"PRT"
    CLAIM = b"CLM"


class Block(NamedTuple):
    """`body` holds record batches, and `trailer` says what they are."""

    at: int
    body: memoryview
    trailer: memoryview

    @property
    def end(self) -> int:
        return self.at + BLOCK_HEADER_BYTES + len(self.body) + len(self.trailer)


class BlockFile:
    """A file of blocks.

    A block's header is checksummed with its place and the file's random salt, so neither a misplaced
    write nor a user's record that imitates a block can pass for one.
    """

    def __init__(self, name: str, file: File, salt: int, version: int = FORMAT_VERSION) -> None:
        self.name = name
        self._version = version
        self.file = file
        self.salt = salt

    @classmethod
    def open(cls, disk: Disk, name: str, kind: Kind, *, write: bool = False) -> "BlockFile":
        file = disk.open(name, write=write)
        try:
            return cls(name, file, *_check_file_header(name, kind, file.read(0, FILE_HEADER_BYTES)))
        except BaseException:
            file.close()
            raise

    def raise_version(self, kind: Kind) -> None:
        """So that older releases refuse it. In place, which works on a full disk too."""
        if self._version < FORMAT_VERSION:
            self.file.write(0, _file_header(kind, self.salt))
            self.file.sync()
            self._version = FORMAT_VERSION

    def write(self, at: int, body: Sequence[Buffer], trailer: Buffer) -> int:
        """Write a block, and return where it ends."""
        size = sum(map(len, body))
        crc = extend_crc32c(reduce(extend_crc32c, body, 0), trailer)
        header_crc = crc32c(_PLACE.pack(self.salt, at, size, len(trailer), crc))
        self.file.write(at, [_BLOCK.pack(_BLOCK_MAGIC, size, len(trailer), crc, header_crc), *body, trailer])
        return at + BLOCK_HEADER_BYTES + size + len(trailer)

    def read(self, at: int) -> Block | None:
        """The block at a place, if a whole and undamaged one is there."""
        sizes = self._check_block_header(at, self.file.read(at, BLOCK_HEADER_BYTES))
        if sizes is None:
            return None
        body_size, trailer_size, crc = sizes
        data = memoryview(self.file.read(at + BLOCK_HEADER_BYTES, body_size + trailer_size))
        if len(data) != body_size + trailer_size or crc32c(data) != crc:
            return None
        return Block(at, data[:body_size], data[body_size:])

    def require(self, at: int) -> Block:
        block = self.read(at)
        if block is None:
            raise Corrupt(f"{self.name} is damaged at byte {at}")
        return block

    def blocks(self) -> Iterator[Block]:
        """Every block up to the first that is missing or damaged."""
        at = FILE_HEADER_BYTES
        while block := self.read(at):
            yield block
            at = block.end

    def has_bytes_after(self, at: int) -> bool:
        """Other than the zeros of allocated space."""
        starts = range(at, self.file.size(), _SCAN_BYTES)
        return any(self.file.read(start, _SCAN_BYTES).strip(b"\0") for start in starts)

    def has_block_after(self, at: int) -> bool:
        """Whether a block's header stands anywhere beyond this place."""
        for start in range(at + 1, self.file.size(), _SCAN_BYTES):
            data = self.file.read(start, _SCAN_BYTES + BLOCK_HEADER_BYTES)
            found = -1
            while (found := data.find(_BLOCK_MAGIC, found + 1)) >= 0:
                if self._check_block_header(start + found, data[found : found + BLOCK_HEADER_BYTES]):
                    return True
        return False

    def close(self) -> None:
        self.file.close()

    def _check_block_header(self, at: int, header: bytes) -> tuple[int, int, int] | None:
        if len(header) < BLOCK_HEADER_BYTES:
            return None
        magic, body, trailer, crc, header_crc = _BLOCK.unpack(header)
        if magic != _BLOCK_MAGIC or header_crc != crc32c(_PLACE.pack(self.salt, at, body, trailer, crc)):
            return None
        return body, trailer, crc


class NewFile:
    """A file being written under a temporary name. It appears whole, or not at all."""

    def __init__(self, disk: Disk, name: str, kind: Kind, salt: int) -> None:
        self._disk = disk
        self._blocks = BlockFile(name, disk.create(name + TEMPORARY_SUFFIX), salt)
        self._kind = kind
        self._open = True
        self.size = FILE_HEADER_BYTES

    def append(self, body: Sequence[Buffer], trailer: Buffer) -> None:
        self.size = self._blocks.write(self.size, body, trailer)

    def allocate(self, size: int) -> None:
        self._blocks.file.allocate(size)

    def flush(self) -> None:
        self._blocks.file.sync()

    def publish(self) -> None:
        self._blocks.file.write(0, _file_header(self._kind, self._blocks.salt))
        self.flush()
        self._disk.rename(self._blocks.name + TEMPORARY_SUFFIX, self._blocks.name)
        self._open = False
        self._blocks.close()
        self._disk.sync_names()

    def close(self) -> None:
        """Discard the file unless it was published."""
        if self._open:
            self._open = False
            self._blocks.close()
            with suppress(OSError):  # the next start removes it
                self._disk.remove(self._blocks.name + TEMPORARY_SUFFIX)


def unreadable(name: str, error: OSError) -> Corrupt:
    return Corrupt(f"{name} cannot be read: {error.strerror}")


def write_file(disk: Disk, name: str, kind: Kind, salt: int, trailers: Sequence[Buffer]) -> None:
    with closing(NewFile(disk, name, kind, salt)) as new:
        for trailer in trailers:
            new.append((), trailer)
        new.publish()


def encode_file(kind: Kind, salt: int, blocks: Sequence[tuple[Sequence[Buffer], Buffer]]) -> bytes:
    """A whole file in memory, from the body and trailer of each block."""
    content, at = _Content(), FILE_HEADER_BYTES
    content.write(0, _file_header(kind, salt))
    for body, trailer in blocks:
        at = BlockFile("", cast(File, content), salt).write(at, body, trailer)
    return content.data.getvalue()


def decode_file(name: str, kind: Kind, salt: int, data: bytes) -> list[Block]:
    """The blocks of what `encode_file` gave, of which there is at least one."""
    _check_file_header(name, kind, data[:FILE_HEADER_BYTES])
    file = BlockFile(name, cast(File, _Content(data)), salt)
    blocks = [file.require(FILE_HEADER_BYTES)]
    while blocks[-1].end < len(data):
        blocks.append(file.require(blocks[-1].end))
    return blocks


class _Content:
    """As much of a `File` as blocks need."""

    def __init__(self, data: bytes = b"") -> None:
        self.data = BytesIO(data)

    def read(self, at: int, size: int) -> bytes:
        self.data.seek(at)
        return self.data.read(size)

    def write(self, at: int, pieces: Sequence[Buffer]) -> None:
        self.data.seek(at)
        self.data.writelines(pieces)


def _file_header(kind: Kind, salt: int) -> list[bytes]:
    header = _FILE.pack(_FILE_MAGIC, kind.value, FORMAT_VERSION, salt)
    return [header, _CRC.pack(crc32c(header))]


def _check_file_header(name: str, kind: Kind, header: bytes) -> tuple[int, int]:
    """Its salt and version."""
    fields = header[: _FILE.size]
    if header[_FILE.size :] != _CRC.pack(crc32c(fields)):
        raise DamagedHeader(f"{name} has a damaged header")
    magic, found, version, salt = _FILE.unpack(fields)
    if (magic, found) != (_FILE_MAGIC, kind.value):
        raise Corrupt(f"{name} is not a Plait {kind.name.lower()} file")
    if version > FORMAT_VERSION:
        raise NewerFormat(
            f"{name} is in format {version}, and this Plait reads {FORMAT_VERSION}; upgrade Plait"
        )
    return salt, version
