"""Writes a cold segment straight to the bucket, a few parts at a time."""

import asyncio
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

from plait.runtime.bucket import Bucket, BucketError
from plait.runtime.seams import Disk
from plait.storage.blocks import BLOCK_HEADER_BYTES, NewFile
from plait.storage.cold.formats import IN_STUB, Batch, Pointer, encode_part, finish_stub, part_key
from plait.storage.index import ROW, OpenIndex
from plait.storage.segments import Segment
from plait.wire.batch import read_header

MAX_UPLOADS = 3


class ColdWriter:
    """Batches come in position order. Those of a partition that `stays` are kept in the stub as well."""

    def __init__(
        self,
        bucket: Bucket,
        disk: Disk,
        folder: str,
        segment: Segment,
        stub: NewFile,
        part_bytes: int,
        stays: Callable[[int], bool],
    ) -> None:
        self._bucket = bucket
        self._disk = disk
        self._folder = folder
        self._segment = segment
        self._stub = stub
        self._part_bytes = part_bytes
        self._stays = stays
        self._index = OpenIndex()
        self._waiting: list[Batch] = []
        self._waiting_bytes = 0
        self._uploads: deque[asyncio.Task[BucketError | None]] = deque()
        self._starts = array("I")
        self._sent_bytes = self._records = 0
        self.batches = 0

    @property
    def size(self) -> int:
        return self._sent_bytes + self._waiting_bytes

    async def put(self, batches: Sequence[Batch]) -> None:
        for entry, batch in batches:
            if self._waiting_bytes >= self._part_bytes:
                await self._send(last=False)
            self._waiting.append((entry, batch))
            self._waiting_bytes += entry.size + ROW.size
        self.batches += len(batches)

    async def finish(self) -> None:
        """On return all parts are durable, and the stub is ready to be published."""
        await self._send(last=True)
        await self._wait_for_uploads(0)
        pointer = Pointer(self._folder, self._starts.tobytes(), self._sent_bytes, self._records)
        await self._disk.run(lambda: finish_stub(self._stub, pointer, self._index.encode(pointer.size)))

    def close(self) -> None:
        for upload in self._uploads:
            upload.cancel()

    async def _send(self, *, last: bool) -> None:
        await self._wait_for_uploads(MAX_UPLOADS - 1)
        batches, self._waiting, self._waiting_bytes = self._waiting, [], 0
        staying = [(entry, batch) for entry, batch in batches if self._stays(entry.key)]
        data = await self._disk.run(partial(self._encode, batches, staying, last))
        key = part_key(self._folder, self._segment, len(self._starts))
        self._uploads.append(asyncio.create_task(self._upload(key, data)))
        self._starts.append(self._sent_bytes)
        self._sent_bytes += len(data)

    def _encode(self, batches: list[Batch], staying: list[Batch], last: bool) -> bytes:
        data, entries = encode_part(self._segment, len(self._starts), self._sent_bytes, batches, last=last)
        local, at = {}, self._stub.size + BLOCK_HEADER_BYTES
        for entry, _ in staying:
            local[entry.position] = IN_STUB + at
            at += entry.size
        if staying:
            self._stub.append([batch for _, batch in staying], b"")
        for entry in entries:
            entry.location = local.get(entry.position, entry.location)
            self._index.add(entry)
        self._records += sum(read_header(batch).count for _, batch in batches)
        return data

    async def _upload(self, key: str, data: bytes) -> BucketError | None:
        try:
            await self._bucket.put(key, data)
        except BucketError as error:
            return error
        return None

    async def _wait_for_uploads(self, leaving: int) -> None:
        while len(self._uploads) > leaving:
            if error := await self._uploads.popleft():
                raise error
