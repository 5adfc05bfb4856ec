"""Open files."""

import io
import os
from collections.abc import Callable
from typing import Any

from fsspec.spec import AbstractBufferedFile

from plait.cache.cache import Cache
from plait.cache.content import FETCH_BYTES

LINE_STEP_BYTES = 4096  # that fsspec reads at a time in search of a line's end
FIRST_BLOCKS_AHEAD, BLOCKS_AHEAD = 7, 31  # for a reader that begins at the beginning, and one that goes on


class ReadFile(AbstractBufferedFile):  # type: ignore[misc]
    """It reads the version that it opened, or raises FileChanged."""

    def __init__(self, fs: Any, path: str, info: dict[str, Any], version: bytes) -> None:
        super().__init__(fs, path, "rb", LINE_STEP_BYTES, cache_type="none", size=info["size"])
        self.details = dict(info)
        self._version = version
        self._window, self._window_start = b"", 0

    def _fetch_range(self, start: int, end: int) -> bytes:
        window, first, end = self._window, self._window_start, min(end, self.size)
        if not first <= start <= end <= first + len(window):
            cache: Cache = self.fs._live()
            step = cache.content.block_bytes
            is_sequential = first <= start <= first + len(window)
            blocks = (BLOCKS_AHEAD if window else FIRST_BLOCKS_AHEAD) if is_sequential else 0
            first, last = start // step * step, min(-(-end // step) * step, self.size)
            ahead = min(blocks * step, max(FETCH_BYTES - (last - first), 0)) // step * step
            window = cache.read(self.path, self.details, self._version, first, last, ahead)
            if len(window) <= 2 * FETCH_BYTES:
                self._window, self._window_start = window, first
        return window[start - first : end - first]

    def close(self) -> None:
        self._window = b""
        super().close()


class WriteFile(io.IOBase):
    """The store's own file. Its intent is open until it is closed; in a transaction, until that ends."""

    def __init__(self, file: Any, cache: Cache, keys: list[str], *, autocommit: bool) -> None:
        self._file = file
        self._owner = cache
        self._keys = keys
        self._autocommit = autocommit
        self._process = os.getpid()

    def write(self, data: Any) -> int:
        return int(self._file.write(data))

    def flush(self) -> None:
        self._file.flush()

    def seek(self, offset: int, whence: int = 0) -> int:
        return int(self._file.seek(offset, whence))

    def tell(self) -> int:
        return int(self._file.tell())

    def truncate(self, size: int | None = None) -> int:
        return int(self._file.truncate(size))

    def readable(self) -> bool:
        return "+" in getattr(self._file, "mode", "")

    def writable(self) -> bool:
        return not self.closed

    def seekable(self) -> bool:
        return bool(self._file.seekable())

    @property
    def closed(self) -> bool:
        return bool(self._file.closed) or not self._keys

    def close(self) -> None:
        if self._autocommit:
            self._finish(self._file.close)
        else:
            self._file.close()

    def commit(self) -> None:
        self._finish(self._file.commit)

    def discard(self) -> None:
        self._finish(self._file.discard)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._file, name)

    def __reduce__(self) -> str:
        raise TypeError("a file that is open for writing cannot be pickled")

    def __del__(self) -> None:
        """The collector may run on any thread and under any lock, so this waits for nothing of Plait's."""
        if self._keys and self._process == os.getpid():
            self._file.close()
            self._owner.end_later(self._keys)

    def _finish(self, last_step: Callable[[], object]) -> None:
        keys, self._keys = self._keys, []
        if keys:
            with self._owner.ending(keys):
                last_step()
