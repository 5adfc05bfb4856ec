"""An annex: the runs of one shard that a server has copied. They share the data directory, under a prefix."""

import re
from collections.abc import Callable, Iterable

from plait.errors import Corrupt
from plait.runtime.seams import Disk, File, T
from plait.storage.blocks import Kind, write_file
from plait.storage.segments import Segment, survey

_PREFIX = re.compile(r"shard(\d+)-")


def annexed_shards(names: Iterable[str]) -> list[int]:
    return sorted({int(match[1]) for name in names if (match := _PREFIX.match(name))})


class Annex:
    """A `Disk`. Its last segment is an empty journal, which is written last and so shows that it is whole."""

    def __init__(self, disk: Disk, shard: int) -> None:
        self._disk = disk
        self._prefix = f"shard{shard}-"

    def __str__(self) -> str:
        return self._prefix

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

    def open(self, name: str, *, write: bool = False) -> File:
        return self._disk.open(self._prefix + name, write=write)

    def create(self, name: str) -> File:
        return self._disk.create(self._prefix + name)

    def names(self) -> list[str]:
        return [
            name.removeprefix(self._prefix) for name in self._disk.names() if name.startswith(self._prefix)
        ]

    def rename(self, old: str, new: str) -> None:
        self._disk.rename(self._prefix + old, self._prefix + new)

    def remove(self, name: str) -> None:
        self._disk.remove(self._prefix + name)

    def sync_names(self) -> None:
        self._disk.sync_names()

    def space(self) -> tuple[int, int]:
        return self._disk.space()

    def identity(self) -> int:
        return self._disk.identity()

    def whereabouts(self) -> str:
        return self._disk.whereabouts()

    async def run(self, job: Callable[[], T], *, brief: bool = False) -> T:
        return await self._disk.run(job, brief=brief)

    def close(self) -> None:
        pass
