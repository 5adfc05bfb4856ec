"""The latest batches, kept in memory for the readers that follow the log."""

from collections import deque

from plait.log.append import Append
from plait.storage.index import Entry
from plait.wire.batch import STAMP_BYTES, stamp


class Recent:
    """It has every batch from some position up to the tail, and none that is aborted or swept.

    Only a read sets it going, and it stops when the readers do not keep up, so writers alone pay nothing.
    """

    def __init__(self) -> None:
        self._kept: deque[tuple[Entry, memoryview]] = deque()
        self._start: int | None = None
        self._bytes = self._max_bytes = self._unread_bytes = 0

    def since(self, position: int, tail: int, max_bytes: int) -> list[tuple[Entry, memoryview]] | None:
        """The batches that reach past a position, if it has them all. From now on it keeps so many bytes."""
        self._max_bytes, self._unread_bytes = max_bytes, 0
        if self._start is None:
            self._start = tail
        if position < self._start:
            return None
        found = []
        for pair in reversed(self._kept):
            if pair[0].position + pair[0].count <= position:
                break
            found.append(pair)
        return found[::-1]

    def add(self, entry: Entry, append: Append) -> None:
        if self._start is None:
            return
        self._unread_bytes += entry.size
        if self._unread_bytes > self._max_bytes:
            self.clear()
            return
        stored = stamp(append.header, append.offset, append.leader_epoch) + append.data[STAMP_BYTES:]
        self._kept.append((entry, memoryview(stored)))
        self._bytes += entry.size
        while self._bytes > self._max_bytes:
            oldest = self._kept.popleft()[0]
            self._start, self._bytes = oldest.position + oldest.count, self._bytes - oldest.size

    def clear(self) -> None:
        self._kept.clear()
        self._start, self._bytes = None, 0
