"""The sidecar: the journal of the available objects. It shares the data directory, under a prefix."""

from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

from plait.errors import Corrupt
from plait.runtime.seams import Disk
from plait.storage.blocks import Block, BlockFile, Kind
from plait.storage.journal import MARK_NAME, Mark, recover_blocks
from plait.storage.prefixed import PrefixedDisk
from plait.storage.segments import Segment, survey

PREFIX = "available-"


class Found(NamedTuple):
    segment: Segment
    end: int
    mark: Mark | None
    torn: bool


class Sidecar(PrefixedDisk):
    """Each of its segments stands for all those before, so only the newest counts."""

    def __init__(self, disk: Disk) -> None:
        super().__init__(disk, PREFIX)

    def replay(self, visit: Callable[[Block], object]) -> Found | None:
        """Changes nothing. Raises Corrupt if anything that was synced is missing."""
        segments = [segment for name in self.names() for segment in survey([name])[0]]
        if not segments:
            if MARK_NAME in self.names():
                raise Corrupt("the journal is missing")
            return None
        segment, mark, end = max(segments), Mark.read(self), 0
        with closing(BlockFile.open(self, segment.name, Kind.JOURNAL)) as file:
            for block in recover_blocks(file, segment, mark):
                visit(block)
                end = block.end
            return Found(segment, end, mark, file.has_bytes_after(end))
