"""The `Disk` through which one process uses a simulated drive."""

import asyncio
import errno
import os
from collections.abc import Callable, Sequence

from plait.runtime.seams import Buffer, T
from tests.simulation.drive import Drive, Inode

CHANGES = (
    "create",
    "write",
    "half-written",
    "allocate",
    "truncate",
    "sync",
    "rename",
    "remove",
    "sync_names",
)


class Crashed(BaseException):
    """Unwinds the job of a dead process. Its cleanup code meets this again if it touches the disk."""


def os_error(number: int) -> OSError:
    return OSError(number, os.strerror(number))


class SimulatedDisk:
    """`before` hears of each change to the drive. It may raise OSError, or call `die`."""

    def __init__(self, drive: Drive, before: Callable[[str], None] = lambda call: None) -> None:
        self.drive = drive
        self.open_files = 0
        self._before = before
        self._dead = False

    def __str__(self) -> str:
        return "the simulated directory"

    def die(self) -> None:
        self._dead = True

    def begin(self, call: str) -> None:
        if not self._dead:
            self._before(call)
        if self._dead:
            raise Crashed

    def open(self, name: str, *, write: bool = False) -> "SimulatedFile":
        return SimulatedFile(self, self._find(name), write)

    def create(self, name: str) -> "SimulatedFile":
        self.begin("create")
        if name in self.drive.files:
            self.drive.files[name].resize(0)
        elif not self.drive.free_bytes():
            raise os_error(errno.ENOSPC)
        else:
            self.drive.change_names({name: Inode(self.drive.sector_bytes)})
        return self.open(name, write=True)

    def names(self) -> list[str]:
        return list(reversed(self.drive.files))

    def rename(self, old: str, new: str) -> None:
        self.begin("rename")
        self.drive.change_names({old: None, new: self._find(old)})

    def remove(self, name: str) -> None:
        self.begin("remove")
        self._find(name)
        self.drive.change_names({name: None})

    def sync_names(self) -> None:
        self.begin("sync_names")
        self.drive.sync_names()

    def space(self) -> tuple[int, int]:
        return self.drive.free_bytes(), self.drive.capacity_bytes

    def identity(self) -> int:
        return self.drive.identity

    def whereabouts(self) -> str:
        return self.drive.whereabouts

    async def run(self, job: Callable[[], T], *, brief: bool = False) -> T:
        loop, random = asyncio.get_running_loop(), self.drive.random
        done = loop.create_future()

        def work(report: Callable[..., object]) -> None:
            try:
                if not self._dead:
                    report(done.set_result, job())
            except Crashed:
                pass
            except Exception as error:
                report(done.set_exception, error)

        def delay() -> float:
            return random.expovariate(1 / self.drive.latency_seconds)

        def report_later(settle: Callable[[object], None], outcome: object) -> None:
            loop.call_later(delay(), lambda: done.cancelled() or settle(outcome))

        if brief and random.random() < 0.5:
            work(lambda settle, outcome: settle(outcome))
        else:
            loop.call_later(delay(), work, report_later)  # like a thread, it outlives a cancelled caller
        return await done

    def close(self) -> None:
        self.die()

    def _find(self, name: str) -> Inode:
        if name not in self.drive.files:
            raise os_error(errno.ENOENT)
        return self.drive.files[name]


class SimulatedFile:
    def __init__(self, disk: SimulatedDisk, inode: Inode, writable: bool) -> None:
        self._disk = disk
        self._inode = inode
        self._writable = writable
        disk.open_files += 1

    def read(self, at: int, size: int) -> bytes:
        return bytes(self._inode.cache[at : at + size])

    def write(self, at: int, pieces: Sequence[Buffer]) -> None:
        if not self._writable:
            raise os_error(errno.EBADF)
        data, drive = b"".join(pieces), self._disk.drive
        beyond = at + len(data) > self.size()
        fits = data[: max(0, self.size() + drive.free_bytes() - at)] if beyond else data
        self._disk.begin("write")
        try:
            self._disk.begin("half-written")
        except (OSError, Crashed):
            self._inode.write(at, fits[: drive.random.randint(0, len(fits))])
            raise
        self._inode.write(at, fits)
        if len(fits) < len(data):
            raise os_error(errno.ENOSPC)

    def allocate(self, size: int) -> None:
        self._disk.begin("allocate")
        possible = min(size, self.size() + self._disk.drive.free_bytes())
        if possible > self.size():
            self._inode.resize(possible)
        if possible < size:
            raise os_error(errno.ENOSPC)

    def truncate(self, size: int) -> None:
        self._disk.begin("truncate")
        self._inode.resize(size)

    def size(self) -> int:
        return len(self._inode.cache)

    def sync(self) -> None:
        try:
            self._disk.begin("sync")
        except OSError:
            self._inode.fail_sync(self._disk.drive.random)
            raise
        self._inode.sync()

    def close(self) -> None:
        del self._inode  # any later use is a bug, and fails
        self._disk.open_files -= 1
