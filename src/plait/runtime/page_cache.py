"""Has bulk writes reuse their pages of the kernel's cache, on machines where new ones are dear.

A virtual machine may be given each page of its memory only at first use. Growing the cache can then cost
more than the disk takes to write the data, so the oldest written pages are better given back.
"""

import threading
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

BULK_BYTES = 128 << 10
TAIL_BYTES = 32 << 20  # stay in the cache, for the readers that follow the log
WRITES_PER_RELEASE = 32  # pages are given back for so many more writes like the dear one
MAX_WRITES_LISTED = 4096


class BulkWrite(NamedTuple):
    name: str
    end: int
    size: int
    cpu_seconds: float


class PageCache:
    """`release(name, end)` gives back a file's pages up to a place. Any thread may call."""

    def __init__(self, release: Callable[[str, int], None]) -> None:
        self._release = release
        self._lock = threading.Lock()
        self._writes: deque[BulkWrite] = deque()  # still cached, oldest first
        self._bytes = 0

    def synced(self, write: BulkWrite, sync_seconds: float) -> None:
        wanted = write.size * WRITES_PER_RELEASE if write.cpu_seconds > sync_seconds else 0
        ends: dict[str, int] = {}
        with self._lock:
            writes = self._writes
            writes.append(write)
            self._bytes += write.size
            if len(writes) > MAX_WRITES_LISTED:
                self._bytes -= writes.popleft().size
            while wanted > 0 and self._bytes - writes[0].size >= TAIL_BYTES:
                oldest = writes.popleft()
                self._bytes -= oldest.size
                wanted -= oldest.size
                ends[oldest.name] = oldest.end
        for name, end in ends.items():
            self._release(name, end)
