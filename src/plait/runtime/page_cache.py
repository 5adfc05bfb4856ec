"""Spares bulk commits the cost of the kernel's cache, where that is large beside the disk's own.

Caching a commit takes a copy and new pages, and a virtual machine may be given each page only at first use.
While nobody reads what is written, commits then go past the cache. While somebody does, they reuse its pages.
"""

import threading
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

BULK_BYTES = 128 << 10  # a bulk commit has more
TAIL_BYTES = 32 << 20  # stay in the cache, for the readers that follow the log
WRITES_PER_FINDING = 32  # what one cached write cost is taken to hold for so many more like it
NOTICEABLE_SHARE = 1 / 4  # of the time that its sync takes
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
        self._newest = ""  # the file of the last bulk commit
        self._unread_bytes = 0  # committed in bulk since that file was last read
        self._passes = 0  # how many more commits may go past the cache

    def note_read(self, name: str) -> None:
        if name == self._newest:
            self._unread_bytes = 0

    def should_pass(self, name: str, size: int) -> bool:
        """Asked once for each bulk commit."""
        with self._lock:
            passing = self._passes > 0 and self._unread_bytes >= TAIL_BYTES
            self._passes -= passing
            self._newest = name
            self._unread_bytes += size
            return passing

    def synced(self, write: BulkWrite, sync_seconds: float) -> None:
        """For a commit that went through the cache."""
        wanted = write.size * WRITES_PER_FINDING if write.cpu_seconds > sync_seconds else 0
        ends: dict[str, int] = {}
        with self._lock:
            if write.cpu_seconds > sync_seconds * NOTICEABLE_SHARE:
                self._passes = WRITES_PER_FINDING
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
