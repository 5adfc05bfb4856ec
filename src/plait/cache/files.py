"""Open files."""

import io
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from fsspec.spec import AbstractBufferedFile

from plait.cache.cache import Cache, open_files
from plait.cache.content import FETCH_BYTES
from plait.cache.intents import keys_for, name_in
from plait.cache.names import LOCAL, is_within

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

    def __reduce__(self) -> tuple[Any, ...]:
        return ReadFile, (self.fs, self.path, self.details, self._version), {"loc": self.loc}


class WriteFile(io.IOBase):
    """The store's own file. Its intent is open until it is closed; in a transaction, until that ends."""

    def __init__(
        self, file: Any, cache: Cache, keys: list[str], *, autocommit: bool, in_place: str | None
    ) -> None:
        """`in_place` is the path of a local file that is written directly, and so can be moved meanwhile."""
        self._file = file
        self._owner = cache
        self._keys = keys
        self._autocommit = autocommit
        self._in_place = in_place
        self._process = os.getpid()
        open_files[tuple(keys)] = cache

    def write(self, data: Any) -> int:
        return int(self._file.write(data))

    def flush(self) -> None:
        self._file.flush()
        if self._in_place and self._keys:
            self._owner.announce(self._moved_to(self._in_place, self._file.fileno(), self._keys))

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
        close = partial(self._close, self._keys, self._owner.announce)
        if self._autocommit:
            self._finish(close)
        else:
            close()

    def commit(self) -> None:
        self._finish(self._file.commit)

    def discard(self) -> None:
        if self._keys:
            self._finish(self._file.discard)
        else:  # a commit has failed
            self._file.discard()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._file, name)

    def __reduce__(self) -> str:
        raise TypeError("a file that is open for writing cannot be pickled")

    def __del__(self) -> None:
        """The collector may run on any thread and under any lock, so this waits for nothing of Plait's."""
        if self._keys and self._process == os.getpid():
            keys, moved = self._take_keys(), list[str]()
            try:
                self._close(keys, moved.extend)
            except BaseException as error:
                self._owner.end_later(keys + keys_for(moved), error)
                raise
            self._owner.end_later(keys + keys_for(moved))

    def _take_keys(self) -> list[str]:
        keys, self._keys = self._keys, []
        open_files.pop(tuple(keys), None)
        return keys

    def _close(self, keys: list[str], announce: Callable[[list[str]], None]) -> None:
        if not self._in_place or self._file.closed:
            self._file.close()
            return
        descriptor = os.dup(self._file.fileno())  # it may be moved until its last byte is written
        try:
            self._file.close()
        finally:
            moved = self._moved_to(self._in_place, descriptor, keys)
            os.close(descriptor)
            announce(moved)

    def _moved_to(self, path: str, descriptor: int, keys: list[str]) -> list[str]:
        """Its name if its intent no longer covers that, or the whole disk's if the system cannot tell."""
        opened = os.fstat(descriptor)
        if not opened.st_nlink:
            return []
        for link in (path, f"/proc/self/fd/{descriptor}"):
            with suppress(OSError):
                real = Path(link).resolve()
                if os.path.samestat(opened, real.stat()):
                    name = self._owner.store.naming.of(str(real)) or LOCAL
                    return [] if any(is_within(name, name_in(key)) for key in keys) else [name]
        return [LOCAL]

    def _finish(self, last_step: Callable[[], object]) -> None:
        if keys := self._take_keys():
            with self._owner.ending(keys):
                last_step()
