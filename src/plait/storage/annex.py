"""An annex: the runs of one shard that a server has copied. They share the data directory, under a prefix."""

import re
from collections.abc import Iterable

from plait.errors import Corrupt
from plait.runtime.seams import Disk
from plait.storage.blocks import Kind, write_file
from plait.storage.prefixed import PrefixedDisk
from plait.storage.segments import Segment, survey

_PREFIX = re.compile(r"shard(\d+)-")


def annexed_shards(names: Iterable[str]) -> list[int]:
    return sorted({int(match[1]) for name in names if (match := _PREFIX.match(name))})


class Annex(PrefixedDisk):
    """Its last segment is an empty journal, which is written last and so shows that it is whole."""

    def __init__(self, disk: Disk, shard: int) -> None:
        super().__init__(disk, f"shard{shard}-")

    def seal(self, end: Segment) -> None:
        write_file(self, end.name, Kind.JOURNAL, 0, ())

    def recover(self) -> list[Segment]:
        """Its segments. One that was never finished is removed."""
        try:
            segments, leftovers = survey(self.names())
        except Corrupt:
            if any(name.endswith(".journal") for name in self.names()):
                raise
            segments, leftovers = [], self.names()
        for name in leftovers:
            self.remove(name)
        return segments

    def wipe(self) -> None:
        for name in sorted(self.names(), key=lambda name: not name.endswith(".journal")):
            self.remove(name)
            if name.endswith(".journal"):  # from here on, a crash leaves an unfinished annex
                self.sync_names()
        self.sync_names()
