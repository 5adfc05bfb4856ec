"""The two ways to write to a file: through the kernel's cache, or past it. Either needs a sync after."""

import errno
import fcntl
import mmap
import os
import threading
from collections.abc import Sequence

from plait.runtime.seams import Buffer

MAX_PIECES_PER_WRITE = 1024  # IOV_MAX on Linux and macOS
PAGE_BYTES = max(4096, mmap.PAGESIZE)
STAGE_BYTES = 4 << 20
_DIRECT: int = getattr(os, "O_DIRECT", 0)


def write_cached(descriptor: int, at: int, pieces: Sequence[Buffer], size: int) -> None:
    if len(pieces) > MAX_PIECES_PER_WRITE:
        pieces = [b"".join(pieces)]
    written = os.pwritev(descriptor, pieces, at)
    while written < size:  # the next attempt raises the reason for a short write
        written += os.pwrite(descriptor, b"".join(pieces)[written:], at + written)


class DirectWriter:
    """Whole pages go straight to the disk, and the ragged ends through the cache, so none goes both ways."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._stage: mmap.mmap | None = None  # memory that is aligned as the disk wants it
        self.works = bool(_DIRECT)  # until the file system refuses

    def write(self, descriptor: int, at: int, pieces: Sequence[Buffer]) -> None:
        """No other thread may be using the descriptor."""
        with self._lock:
            stage = self._stage = self._stage or mmap.mmap(-1, STAGE_BYTES, flags=mmap.MAP_PRIVATE)
            stage.seek(at % PAGE_BYTES)
            for piece in pieces:
                while len(piece) > (room := STAGE_BYTES - stage.tell()):
                    piece = memoryview(piece)
                    stage.write(piece[:room])
                    at, piece = self._empty(stage, descriptor, at), piece[room:]
                stage.write(piece)
            self._empty(stage, descriptor, at)

    def _empty(self, stage: mmap.mmap, descriptor: int, at: int) -> int:
        """Write what is staged for a place, and return where that ends."""
        data = memoryview(stage)[at % PAGE_BYTES : stage.tell()]
        stage.seek(0)
        if head := data[: -at % PAGE_BYTES]:
            write_cached(descriptor, at, [head], len(head))
        done = len(head)
        if size := (len(data) - done) // PAGE_BYTES * PAGE_BYTES:
            done += self._write_pages(descriptor, at + done, data[done : done + size])
        if rest := data[done:]:
            write_cached(descriptor, at + done, [rest], len(rest))
        return at + len(data)

    def _write_pages(self, descriptor: int, at: int, pages: memoryview) -> int:
        """Returns how many bytes were written."""
        flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
        try:
            fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | _DIRECT)
            return os.pwrite(descriptor, pages, at)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            self.works = False
            return 0
        finally:
            fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)
