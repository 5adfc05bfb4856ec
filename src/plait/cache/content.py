"""Reads of one version of a file: from the blocks on disk, and from the store for the rest."""

from functools import partial
from itertools import groupby

from plait.cache.blocks import Blocks
from plait.cache.settings import MAX_BLOCK_BYTES
from plait.cache.stats import Stats
from plait.cache.store import Info, Store

FETCH_BYTES = MAX_BLOCK_BYTES  # in one call


class Content:
    def __init__(self, store: Store, blocks: Blocks, block_bytes: int, stats: Stats) -> None:
        self.block_bytes = block_bytes
        self._store = store
        self._blocks = blocks
        self._stats = stats
        self._cut = block_bytes.to_bytes(8)  # caches with other sizes of block may share the folder

    def read(self, path: str, info: Info, version: bytes, start: int, end: int) -> bytes:
        """Raises FileChanged rather than return any of another version. The range lies within the file."""
        if start >= end:
            return b""
        step, size, version = self.block_bytes, info["size"], version + self._cut
        numbers = range(start // step, (end - 1) // step + 1)
        parts = {n: self._blocks.get(version, n, min(step, size - n * step)) for n in numbers}
        if missing := [number for number, part in parts.items() if part is None]:
            self._stats.block_misses += 1
            runs = _runs(missing, FETCH_BYTES // step)
            fetched = self._store.each([partial(self._fetch, path, info, version, run) for run in runs])
            parts.update(zip((run[0] for run in runs), fetched, strict=True))
        else:
            self._stats.block_hits += 1
            self._stats.bytes_saved += end - start
        first = numbers[0] * step
        return b"".join(filter(None, parts.values()))[start - first : end - first]

    def _fetch(self, path: str, info: Info, version: bytes, run: list[int]) -> bytes:
        step = self.block_bytes
        data = self._store.read(path, info, run[0] * step, min((run[-1] + 1) * step, info["size"]))
        for place, number in enumerate(run):
            self._blocks.put(version, number, memoryview(data)[place * step : (place + 1) * step])
        return data


def _runs(numbers: list[int], longest: int) -> list[list[int]]:
    """Of consecutive numbers."""
    groups = groupby(enumerate(numbers), lambda pair: (pair[1] - pair[0], pair[0] // longest))
    return [[number for _, number in group] for _, group in groups]
