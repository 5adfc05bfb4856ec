"""Lets a set of files share the data directory with others, under a prefix."""

from collections.abc import Callable

from plait.runtime.seams import Disk, File, T


class PrefixedDisk:
    """A `Disk` that has only the files whose names begin with the prefix."""

    def __init__(self, disk: Disk, prefix: str) -> None:
        self._disk, self._prefix = disk, prefix

    def __str__(self) -> str:
        return self._prefix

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
