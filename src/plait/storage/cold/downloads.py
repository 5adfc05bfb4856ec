"""Reads ranges of objects in whole chunks, which readers share and which stay in memory for a while."""

import asyncio
from collections import OrderedDict

from plait.errors import Error
from plait.runtime.bucket import Bucket, BucketError, MissingObject
from plait.storage.limits import Limits

MAX_DOWNLOADS = 4
# A reader holds memory that others need, so it gives up once nothing has arrived for this long.
PATIENCE_SECONDS = 3.0

_Chunk = tuple[str, int]
_Download = asyncio.Task[dict[int, bytes] | Error]


class Downloads:
    """While there is `trouble`, what is not in memory is refused at once."""

    def __init__(self, bucket: Bucket, limits: Limits) -> None:
        self._bucket = bucket
        self._chunk_bytes = limits.cold_chunk_bytes
        self._max_chunks = limits.cold_cache_bytes // limits.cold_chunk_bytes
        self._chunks: OrderedDict[_Chunk, bytes] = OrderedDict()  # least recently used first
        self._coming: dict[_Chunk, _Download] = {}
        self._turns = asyncio.Semaphore(MAX_DOWNLOADS)
        self._finished = 0
        self.trouble: str | None = None

    async def read(self, key: str, start: int, end: int, *, patient: bool) -> memoryview:
        """With one request at most. Raises BucketError or MissingObject."""
        numbers = range(start // self._chunk_bytes, (end - 1) // self._chunk_bytes + 1)
        found = {number: self._chunks[key, number] for number in numbers if (key, number) in self._chunks}
        for number in found:
            self._chunks.move_to_end((key, number))
        if lacking := [number for number in numbers if number not in found]:
            if self.trouble:
                raise BucketError(self.trouble)
            if new := [number for number in lacking if (key, number) not in self._coming]:
                self._begin(key, range(new[0], new[-1] + 1))
            for download in dict.fromkeys([self._coming[key, number] for number in lacking]):
                found |= await self._result(download, patient)
        data = memoryview(b"".join([found[number] for number in numbers]))
        skip = start % self._chunk_bytes
        return data[skip : skip + end - start]

    def forget(self, key: str) -> None:
        for chunk in [chunk for chunk in self._chunks if chunk[0] == key]:
            del self._chunks[chunk]

    def close(self) -> None:
        for download in self._coming.values():
            download.cancel()

    def _begin(self, key: str, numbers: range) -> None:
        download = asyncio.create_task(self._download(key, numbers))
        for number in numbers:
            self._coming.setdefault((key, number), download)

    async def _download(self, key: str, numbers: range) -> dict[int, bytes] | Error:
        size = self._chunk_bytes
        try:
            async with self._turns:
                if self.trouble:
                    return BucketError(self.trouble)
                data = await self._bucket.get(key, numbers.start * size, len(numbers) * size)
        except BucketError as error:
            self.trouble = str(error)
            return error
        except MissingObject as error:
            return error
        finally:
            for number in numbers:
                if self._coming.get((key, number)) is asyncio.current_task():
                    del self._coming[key, number]
        self.trouble = None
        self._finished += 1
        chunks = {number: data[at * size : (at + 1) * size] for at, number in enumerate(numbers)}
        self._chunks.update(((key, number), chunk) for number, chunk in chunks.items())
        while len(self._chunks) > self._max_chunks:
            self._chunks.popitem(last=False)
        return chunks

    async def _result(self, download: _Download, patient: bool) -> dict[int, bytes]:
        """A slow download goes on without its readers, so that their next try finds it."""
        while not download.done():
            finished = self._finished
            await asyncio.wait([download], timeout=None if patient else PATIENCE_SECONDS)
            if not download.done() and finished == self._finished:
                self.trouble = f"the bucket {self._bucket} has sent nothing for {PATIENCE_SECONDS:.0f} s"
                raise BucketError(self.trouble)
        if isinstance(outcome := download.result(), Error):
            raise type(outcome)(str(outcome))
        return outcome
