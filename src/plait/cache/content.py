"""Reads of one version of a file: from the blocks on disk, and from the store for the rest."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import groupby

from plait.cache.blocks import Blocks
from plait.cache.settings import MAX_BLOCK_BYTES
from plait.cache.stats import Stats
from plait.cache.store import Info, Store

FETCH_BYTES = MAX_BLOCK_BYTES  # in one call
# A large fetch is written to disk behind its reader's back, unless that has fallen this far behind.
WRITE_BEHIND_BYTES = 256 << 10
MAX_UNWRITTEN_BYTES = FETCH_BYTES


class Content:
    def __init__(self, store: Store, blocks: Blocks, block_bytes: int, stats: Stats) -> None:
        self.block_bytes = block_bytes
        self._store = store
        self._blocks = blocks
        self._stats = stats
        self._cut = block_bytes.to_bytes(8)  # caches with other sizes of block may share the folder
        self._writer = ThreadPoolExecutor(1, "plait-cache-disk")
        self._unwritten: dict[tuple[bytes, int], memoryview] = {}  # by version and number

    def read(self, path: str, info: Info, version: bytes, start: int, end: int, ahead: int = 0) -> bytes:
        """Raises FileChanged rather than return any of another version. The range lies within the file.

        If the store must be asked anyway, it returns up to `ahead` bytes more.
        """
        if start >= end:
            return b""
        step, size, version = self.block_bytes, info["size"], version + self._cut
        first, past = start // step, (end - 1) // step + 1
        parts = {number: self._kept(version, number, size) for number in range(first, past)}
        if None in parts.values():
            self._stats.block_misses += 1
            end = min(end + ahead, size)
            parts |= {n: self._kept(version, n, size) for n in range(past, (end - 1) // step + 1)}
            runs = _runs([number for number, part in parts.items() if part is None], FETCH_BYTES // step)
            fetched = self._store.each([partial(self._fetch, path, info, version, run) for run in runs])
            parts.update(zip((run[0] for run in runs), fetched, strict=True))
        else:
            self._stats.block_hits += 1
            self._stats.bytes_saved += end - start
        return b"".join(filter(None, parts.values()))[start - first * step : end - first * step]

    def has_an_end(self, version: bytes, size: int) -> bool:
        """Whether its first or last block is kept, which is where readers begin."""
        ends = [(version + self._cut, number) for number in (0, max(size - 1, 0) // self.block_bytes)]
        return any(end in self._unwritten or self._blocks.has(*end) for end in ends)

    def close(self) -> None:
        self._writer.shutdown()

    def _kept(self, version: bytes, number: int, file_size: int) -> bytes | None:
        if self._unwritten and (block := self._unwritten.get((version, number))):
            return bytes(block)
        return self._blocks.get(version, number, min(self.block_bytes, file_size - number * self.block_bytes))

    def _fetch(self, path: str, info: Info, version: bytes, run: list[int]) -> bytes:
        step = self.block_bytes
        data = self._store.read(path, info, run[0] * step, min((run[-1] + 1) * step, info["size"]))
        blocks = {(version, n): memoryview(data)[i * step : (i + 1) * step] for i, n in enumerate(run)}
        if len(data) >= WRITE_BEHIND_BYTES and len(self._unwritten) * step <= MAX_UNWRITTEN_BYTES:
            self._unwritten.update(blocks)
            with suppress(RuntimeError):  # the process is exiting
                self._writer.submit(self._write, blocks)
                return data
        self._write(blocks)
        return data

    def _write(self, blocks: dict[tuple[bytes, int], memoryview]) -> None:
        for place, block in blocks.items():
            self._blocks.put(*place, block)
            self._unwritten.pop(place, None)


def _runs(numbers: list[int], longest: int) -> list[list[int]]:
    """Of consecutive numbers."""
    groups = groupby(enumerate(numbers), lambda pair: (pair[1] - pair[0], pair[0] // longest))
    return [[number for _, number in group] for _, group in groups]
