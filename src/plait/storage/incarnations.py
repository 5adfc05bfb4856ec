"""The file that marks a directory as a cluster member's, and tells it from an older copy of itself."""

import struct
from contextlib import closing

from plait.runtime.seams import Disk
from plait.storage.blocks import FILE_HEADER_BYTES, BlockFile, Kind, write_file

MEMBER_NAME = "member"
REMEMBERED_INCARNATIONS = 100
_NUMBER = struct.Struct("<q")


def read_incarnations(disk: Disk) -> list[int]:
    """Those that this directory has asked to join as. With any, it is not a single server's."""
    if MEMBER_NAME not in disk.names():
        return []
    with closing(BlockFile.open(disk, MEMBER_NAME, Kind.MEMBER)) as file:
        return [number for (number,) in _NUMBER.iter_unpack(file.require(FILE_HEADER_BYTES).trailer)]


def add_incarnations(disk: Disk, *incarnations: int) -> None:
    tried = read_incarnations(disk)[-REMEMBERED_INCARNATIONS:]
    numbers = dict.fromkeys(number for number in (*tried, *incarnations) if number)
    write_file(disk, MEMBER_NAME, Kind.MEMBER, 0, [b"".join(map(_NUMBER.pack, numbers))])
