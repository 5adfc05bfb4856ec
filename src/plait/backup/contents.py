"""Reads a backup, a piece at a time, and checks all that it reads."""

from collections.abc import AsyncIterator, Callable, Container

from plait.available.replica import Step
from plait.backup.folder import Folder
from plait.backup.formats import Batches, Lane, Manifest, Piece
from plait.log.state import State
from plait.runtime.seams import T
from plait.storage.index import PARTITION_BITS, Entry

Found = tuple[Entry, memoryview]
# Told how many bytes have been read, and of how many.
Progress = Callable[[int, int], object]


class Contents:
    def __init__(self, folder: Folder, manifest: Manifest, progress: Progress) -> None:
        self._folder = folder
        self._manifest = manifest
        self._progress = progress
        self._done, self._total = 0, sum(piece.size for piece in manifest.pieces)

    async def state(self) -> State:
        """It comes first, and so does the news that a piece is missing."""
        self._folder.check_present(self._manifest, await self._folder.sizes())
        return State.restore(await self._read(self._manifest.state, bytes))

    async def batches(self, state: State) -> AsyncIterator[Found]:
        """Those that were kept at the cut, in position order."""
        manifest, tables = self._manifest, set(self._manifest.table_topics)
        ones = self._lane(manifest.records, state, state.topics_by_number.keys() - tables)
        others = self._lane(manifest.tables, state, tables)
        other = await anext(others, None)
        async for one in ones:
            while other and other[0].position < one[0].position:
                yield other
                other = await anext(others, None)
            yield one
        while other:
            yield other
            other = await anext(others, None)

    async def available(self) -> AsyncIterator[Step]:
        for piece in self._manifest.available:
            yield await self._read(piece, Step)

    async def _lane(self, lane: Lane, state: State, topics: Container[int]) -> AsyncIterator[Found]:
        for piece in lane.pieces:
            for entry, batch in (await self._read(piece, Batches)).checked(f"{self._folder}/{piece.key}"):
                partition = state.partitions.get(entry.key) if entry.key >> PARTITION_BITS in topics else None
                if partition and entry.end_offset > partition.start_offset:
                    yield entry, batch

    async def _read(self, piece: Piece, kind: type[T]) -> T:
        contents = await self._folder.piece(piece, kind)
        self._done += piece.size
        self._progress(self._done, self._total)
        return contents


async def verify(folder: Folder, manifest: Manifest, progress: Progress = lambda done, total: None) -> None:
    """Read all that a restore would. Raises Corrupt."""
    contents = Contents(folder, manifest, progress)
    async for _ in contents.batches(await contents.state()):
        pass
    async for _ in contents.available():
        pass
