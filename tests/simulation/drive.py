"""What a simulated disk holds: a cache that reads see, and a platter that survives a loss of power."""

from random import Random


class Inode:
    def __init__(self, sector_bytes: int) -> None:
        self.cache = bytearray()
        self.platter = bytearray()
        self._sector_bytes = sector_bytes
        # Each version of each sector since the last sync, by its place; or a new size, with None.
        self._unsynced: list[tuple[int, bytes | None]] = []

    def write(self, at: int, data: bytes) -> None:
        if data:
            _put(self.cache, at, data)
            sector = self._sector_bytes
            for start in range(at - at % sector, at + len(data), sector):
                self._unsynced.append((start, bytes(self.cache[start : start + sector])))

    def resize(self, size: int) -> None:
        _resize(self.cache, size)
        self._unsynced.append((size, None))

    def sync(self) -> None:
        self._store(self._unsynced)

    def fail_sync(self, random: Random) -> None:
        """As on Linux, the pages count as clean from now on, whether or not they were written."""
        share = random.choice([0, 0.5])
        self._store([change for change in self._unsynced if change[1] is None or random.random() < share])

    def lose_power(self, random: Random) -> None:
        share = random.choice([0, 0.5, 0.9, 1])
        self._store([change for change in self._unsynced if random.random() < share])
        self.evict()

    def evict(self) -> None:
        if not self._unsynced:
            self.cache = self.platter.copy()

    def _store(self, changes: list[tuple[int, bytes | None]]) -> None:
        for at, data in changes:
            if data is None:
                _resize(self.platter, at)
            else:
                _put(self.platter, at, data)
        self._unsynced = []


class Drive:
    def __init__(self, random: Random, capacity_bytes: int = 16 << 20) -> None:
        self.random = random
        self.sector_bytes = random.choice([128, 512, 4096])
        self.latency_seconds = random.choice([0.0001, 0.002, 0.01])
        self.capacity_bytes = capacity_bytes
        self.identity = 1
        self.whereabouts = "here"
        self.files: dict[str, Inode] = {}
        self.was_filled = False
        self._foreign_bytes = 0
        self._synced_files: dict[str, Inode] = {}
        self._unsynced_names: list[dict[str, Inode | None]] = []

    def used_bytes(self) -> int:
        return sum(len(inode.cache) for inode in self.files.values())

    def has_synced(self, content: bytes) -> bool:
        """Whether some file would hold these bytes after any loss of power."""
        return any(content in inode.platter for inode in reversed(self._synced_files.values()))

    def synced_names(self) -> list[str]:
        return [name for name in self._synced_files if not name.endswith(".tmp")]

    def free_bytes(self) -> int:
        return max(0, self.capacity_bytes - self._foreign_bytes - self.used_bytes())

    def fill(self, leaving_bytes: int) -> None:
        """Another program takes the free space."""
        self.was_filled = True
        self._foreign_bytes = self.capacity_bytes - self.used_bytes() - leaving_bytes

    def free(self) -> None:
        self._foreign_bytes = 0

    def change_names(self, change: dict[str, Inode | None]) -> None:
        """One atomic step, in which None removes a name."""
        _rename(self.files, change)
        self._unsynced_names.append(change)

    def sync_names(self) -> None:
        self._synced_files = dict(self.files)
        self._unsynced_names = []

    def lose_power(self) -> None:
        share = self.random.choice([0, 0.5, 1])
        self.files = self._synced_files
        for change in self._unsynced_names:
            if self.random.random() < share:
                _rename(self.files, change)
        self.sync_names()
        for inode in self.files.values():
            inode.lose_power(self.random)


def _rename(files: dict[str, Inode], change: dict[str, Inode | None]) -> None:
    for name, inode in change.items():
        if inode is None:
            files.pop(name, None)
        else:
            files[name] = inode


def _resize(content: bytearray, size: int) -> None:
    content[size:] = bytes(max(0, size - len(content)))


def _put(content: bytearray, at: int, data: bytes) -> None:
    if at > len(content):
        _resize(content, at)
    content[at : at + len(data)] = data
