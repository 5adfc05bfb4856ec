"""fsspec's walks take a folder that could not be listed for an empty one. These raise."""

from glob import has_magic
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.asyn import AsyncFileSystem
from fsspec.implementations.local import LocalFileSystem

import plait


class Listing:
    """Stands in for a store, so that fsspec's own rules run on these methods."""

    expand_path = AbstractFileSystem.expand_path

    def __init__(self, fs: Any) -> None:
        self._fs = fs
        self._has_flat_listing = fs.async_impl and type(fs)._find is not AsyncFileSystem._find

    def glob(self, path: str, **kwargs: Any) -> Any:
        if self._fs.async_impl and has_magic(path.partition("/")[0]):
            raise plait.Invalid(f"a change may not match buckets by a pattern, as {path} does")
        return AbstractFileSystem.glob(self, path, **kwargs)

    def find(self, path: str, maxdepth: int | None, withdirs: bool, detail: bool = True) -> Any:
        if maxdepth is not None or not self._has_flat_listing:
            return AbstractFileSystem.find(self, path, maxdepth, withdirs, detail)
        found = self._fs.find(path, withdirs=withdirs, detail=detail)
        if detail and isinstance(found, list):  # as adlfs gives for a file
            return {name: self._fs.info(name) for name in found}
        return found

    def walk(self, path: str, maxdepth: int | None, **kwargs: Any) -> Any:
        return AbstractFileSystem.walk(self, path, maxdepth, on_error=self._raise_if_failed, **kwargs)

    def _raise_if_failed(self, error: OSError) -> None:
        is_private = isinstance(self._fs, LocalFileSystem) and isinstance(
            error, PermissionError
        )  # lost+found
        if not (is_private or isinstance(error, FileNotFoundError | NotADirectoryError)):
            raise error

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fs, name)
