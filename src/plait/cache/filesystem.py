"""The fsspec filesystem `plait::`."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields, replace
from functools import partial
from glob import escape, has_magic
from itertools import takewhile
from pathlib import Path
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.callbacks import DEFAULT_CALLBACK
from fsspec.implementations.chained import ChainedFileSystem
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import glob_translate, isfilelike, stringify_path

import plait
from plait.cache.cache import Cache, shared_cache
from plait.cache.files import ReadFile, WriteFile
from plait.cache.listing import Listing
from plait.cache.names import LOCAL, Naming, ancestors, filesystem_class, without_plait
from plait.cache.s3_deletes import raising_refusals
from plait.cache.settings import Settings
from plait.cache.stats import Stats
from plait.cache.store import Info

# How the store's own file would buffer, which has no bearing on what it reads.
_BUFFERING = {"block_size", "cache_type", "cache_options", "fill_cache", "size"}
# Libraries such as Zarr give these to any filesystem.
_IGNORED = {"asynchronous", "loop", "use_listings_cache", "listings_expiry_time", "max_paths"}


class PlaitFileSystem(ChainedFileSystem):  # type: ignore[misc]
    """A cache over the filesystem of `target_protocol`. docs/cache.md lists the options.

    A call with arguments that only the store knows, such as a version or a filter, goes straight to it.
    """

    protocol = "plait"
    _strip_tokenize_options = ("fo",)  # or else fsspec would keep an instance for each URL

    def __init__(
        self,
        target_protocol: str | None = None,
        target_options: dict[str, Any] | None = None,
        fo: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if not isinstance(target_protocol, str):
            raise plait.Invalid("name the store to cache, as in plait::s3://bucket or target_protocol='s3'")
        self._recipe = (target_protocol, dict(target_options or {}), _settings(target_protocol, options))
        self._shared = shared_cache(*self._recipe)
        self.root_marker = self.fs.root_marker
        self._strip_protocol = self._strip  # fsspec also calls it on the class, which knows no store

    @property
    def fs(self) -> Any:
        """The wrapped filesystem. Caches do not hear of a change made through it, except in `changing`."""
        return self._live().store.fs

    def stats(self) -> Stats:
        """This process's counts."""
        return replace(self._live().stats)

    def close(self) -> None:
        """Give up the lease and the connection, as exiting does. Any later call begins afresh."""
        self._shared.close()

    @contextmanager
    def changing(self, *paths: Any) -> Iterator[Any]:
        """In the block, change these paths and what is in them by any means. It yields the wrapped store."""
        with self._live().changing([_url(path) for path in paths]), raising_refusals(self.fs):
            yield self.fs

    def invalidate_cache(self, path: Any = None) -> None:
        """In this process alone; `plait.cache.invalidate` tells every cache."""
        self._live().forget(None if path is None else _url(path))

    def unstrip_protocol(self, name: str) -> str:
        return f"plait::{self.fs.unstrip_protocol(_url(name))}"

    # Metadata

    def info(self, path: Any, refresh: bool = False, **kwargs: Any) -> Info:
        return dict(self.fs.info(_url(path), **kwargs) if kwargs else self._ask("info", path, refresh))

    def ls(self, path: Any, detail: bool = False, refresh: bool = False, **kwargs: Any) -> list[Any]:
        if kwargs:
            return list(self.fs.ls(_url(path), detail=detail, **kwargs))
        listing = self._ask("ls", path, refresh)
        return list(map(dict.copy, listing)) if detail else [info["name"] for info in listing]

    def find(
        self,
        path: Any,
        maxdepth: int | None = None,
        withdirs: bool = False,
        detail: bool = False,
        **kwargs: Any,
    ) -> Any:
        if kwargs:
            return self.fs.find(_url(path), maxdepth=maxdepth, withdirs=withdirs, detail=detail, **kwargs)
        found = self._ask("find", path, False, maxdepth, bool(withdirs))
        return {name: dict(info) for name, info in found.items()} if detail else list(found)

    def exists(self, path: Any, **kwargs: Any) -> bool:
        """Unlike fsspec's own, it does not take a failure of the store for absence."""
        with suppress(FileNotFoundError, NotADirectoryError):
            return bool(self.info(path, **kwargs))
        return False

    def created(self, path: Any) -> Any:
        return self.fs.created(_url(path))

    def modified(self, path: Any) -> Any:
        return self.fs.modified(_url(path))

    def sign(self, path: Any, expiration: int = 100, **kwargs: Any) -> Any:
        return self.fs.sign(_url(path), expiration, **kwargs)

    # Content

    def cat_file(self, path: Any, start: int | None = None, end: int | None = None, **kwargs: Any) -> bytes:
        if kwargs:
            return bytes(self.fs.cat_file(_url(path), start=start, end=end, **kwargs))
        return self._live().cat(self._strip(path), start, end)

    def cat(self, path: Any, recursive: bool = False, on_error: str = "raise", **kwargs: Any) -> Any:
        if not (isinstance(path, list) or recursive or has_magic(_url(path))):
            return self.cat_file(path, **kwargs)
        paths = self.expand_path(path, recursive=recursive)
        if not isinstance(path, list) and paths == [self._strip(path)]:
            return self.cat_file(path, **kwargs)
        found = zip(
            paths, self._each([partial(self.cat_file, p, **kwargs) for p in paths], on_error), strict=True
        )
        return {p: data for p, data in found if on_error == "return" or not isinstance(data, Exception)}

    def cat_ranges(
        self, paths: Any, starts: Any, ends: Any, max_gap: Any = None, on_error: str = "return", **kwargs: Any
    ) -> list[Any]:
        plan = _Plan(self)
        AbstractFileSystem.cat_ranges(plan, paths, starts, ends, max_gap)
        return self._each([partial(self.cat_file, *step, **kwargs) for step in plan.steps], on_error)

    def get(
        self,
        rpath: Any,
        lpath: Any,
        recursive: bool = False,
        callback: Any = DEFAULT_CALLBACK,
        maxdepth: int | None = None,
        **kwargs: Any,
    ) -> None:
        plan = _Plan(self)
        AbstractFileSystem.get(plan, rpath, lpath, recursive, maxdepth=maxdepth)
        callback.set_size(len(plan.steps))
        download = super().get_file
        with self._downloading([target for _, target in plan.steps]):
            self._each([partial(_transfer, download, step, callback, kwargs) for step in plan.steps])

    def get_file(
        self,
        rpath: Any,
        lpath: Any = None,
        callback: Any = DEFAULT_CALLBACK,
        outfile: Any = None,
        **kwargs: Any,
    ) -> None:
        with self._downloading([lpath] if outfile is None else []):
            super().get_file(rpath, lpath, callback=callback, outfile=outfile, **kwargs)

    def _open(self, path: str, mode: str = "rb", autocommit: bool = True, **kwargs: Any) -> Any:
        cache = self._live()
        if mode == "rb":
            if kwargs.keys() <= _BUFFERING:
                info, _, version, _ = cache.ask_to_open(path)
                if info is None:
                    raise FileNotFoundError(path)
                if version:
                    return ReadFile(self, path, info, version)
            return self.fs.open(path, mode, **kwargs)
        keys = cache.begin([path])
        try:
            if "x" in mode and cache.store.is_s3 and self.fs.isfile(path):  # s3fs finds out only as it closes
                raise FileExistsError(path)
            file = self.fs._open(path, mode=mode, autocommit=autocommit, **kwargs)
        except BaseException as error:
            cache.end(keys, None if cache.store.is_s3 else error)  # s3fs uploads nothing yet
            raise
        is_in_place = cache.store.naming.is_local and (autocommit or "w" not in mode)
        return WriteFile(file, cache, keys, autocommit=autocommit, in_place=path if is_in_place else None)

    # Changes

    def pipe_file(self, path: Any, value: bytes, mode: str = "overwrite", **kwargs: Any) -> Any:
        if mode != "overwrite":  # not every store knows of it
            kwargs["mode"] = mode
        if self._intrans:
            if self._live().store.is_s3 and _url(path).endswith("/"):  # it would become a file
                raise plait.Invalid(f"a transaction cannot write the marker of a folder, such as {path}")
            return super().pipe_file(path, value, **kwargs)
        return self._change("pipe_file", path, value, **kwargs)

    def pipe(self, path: Any, value: bytes | None = None, **kwargs: Any) -> None:
        # The paths are not stripped, since "a/" is the marker of a folder.
        files: dict[Any, Any] = path if isinstance(path, dict) else {path: value}
        if self._intrans:
            for each, data in files.items():
                self.pipe_file(each, data, **kwargs)
            return
        with self.changing(*files) as store:
            self._each([partial(store.pipe_file, _url(p), data, **kwargs) for p, data in files.items()])

    def touch(self, path: Any, truncate: bool = True, **kwargs: Any) -> Any:
        return self._change("touch", path, truncate=truncate, **kwargs)

    def mkdir(self, path: Any, create_parents: bool = True, **kwargs: Any) -> Any:
        return self._change("mkdir", path, create_parents=create_parents, **kwargs)

    def makedirs(self, path: Any, exist_ok: bool = False) -> None:
        if exist_ok:  # libraries call this before each write, and an intent would cover all that is in it
            with suppress(OSError):
                if self.fs.info(_url(path))["type"] == "directory":
                    return
        self._change("makedirs", path, exist_ok=exist_ok)

    def rmdir(self, path: Any) -> Any:
        return self._change("rmdir", path)

    def rm_file(self, path: Any) -> Any:
        return self._change("rm_file", path)

    def rm(self, path: Any, recursive: bool = False, maxdepth: int | None = None, **kwargs: Any) -> Any:
        urls, wrapped = _urls(path), self._live().store
        is_glob = not wrapped.naming.is_local and any(map(has_magic, _listed(urls)))
        is_plain = maxdepth is None and not is_glob
        # Outside the intent, which a failure of the store would leave open.
        found = [] if is_plain else wrapped.listing.expand_path(urls, recursive, maxdepth)
        with self.changing(*self._reach(path)) as store:
            if is_plain:
                return store.rm(urls, recursive=recursive, **kwargs)
            if maxdepth is None:
                return self._remove_exactly(found, **kwargs)
            # s3fs and the local disk ignore it, and delete at every depth.
            self._each([partial(store.rm_file, p, **kwargs) for p in found if not store.isdir(p)])
            return None

    def mv(
        self, path1: Any, path2: Any, recursive: bool = False, maxdepth: int | None = None, **kwargs: Any
    ) -> Any:
        source, target = _urls(path1), _urls(path2)
        has_own = type(self.fs).mv is not AbstractFileSystem.mv
        if self.fs.async_impl or not has_own:  # Google's own goes by fsspec's plan too
            if self._strip(source) == self._strip(target):
                return None
            steps = self._copies(source, target, recursive, maxdepth)
            self._check_move(source, [to for _, to in steps], recursive, maxdepth)
        with self.changing(*self._reach(path1), *self._reach(path2)) as store:
            if has_own:
                return store.mv(source, target, recursive=recursive, maxdepth=maxdepth, **kwargs)
            self._each([partial(self._live().store.copy_to_move, *step) for step in steps])
            self._remove_exactly([copied for copied, _ in steps])
            return None

    def cp_file(self, path1: Any, path2: Any, **kwargs: Any) -> Any:
        with self.changing(path2) as store:
            return store.cp_file(_url(path1), _url(path2), **kwargs)

    def copy(
        self,
        path1: Any,
        path2: Any,
        recursive: bool = False,
        maxdepth: int | None = None,
        on_error: str | None = None,
        **kwargs: Any,
    ) -> None:
        steps = self._copies(_urls(path1), _urls(path2), recursive, maxdepth)
        with self.changing(*(target for _, target in steps)) as store:
            # In one call of the store's, a refusal would hide that another copy may still land.
            copy = partial(store.copy, recursive=recursive, on_error=on_error, **kwargs)
            self._each([partial(copy, [source], [target]) for source, target in steps])

    def put_file(self, lpath: Any, rpath: Any, callback: Any = DEFAULT_CALLBACK, **kwargs: Any) -> Any:
        with self.changing(rpath) as store:
            return store.put_file(lpath, _url(rpath), callback=callback, **kwargs)

    def put(
        self,
        lpath: Any,
        rpath: Any,
        recursive: bool = False,
        callback: Any = DEFAULT_CALLBACK,
        maxdepth: int | None = None,
        **kwargs: Any,
    ) -> None:
        plan = _Plan(self.fs)
        source, target = _urls(lpath), _urls(rpath)
        if isinstance(source, str) or isinstance(
            target, str
        ):  # fsspec's own walk follows, and hides failures
            Listing(LocalFileSystem()).expand_path(source, recursive, maxdepth)
        AbstractFileSystem.put(plan, source, target, recursive, maxdepth=maxdepth)
        callback.set_size(len(plan.steps))
        with self.changing(*(target for _, target in plan.steps)) as store:
            for are_folders in (True, False):
                steps = [step for step in plan.steps if os.path.isdir(step[0]) == are_folders]  # noqa: PTH112
                self._each([partial(_transfer, store.put_file, step, callback, kwargs) for step in steps])

    def _live(self) -> Cache:
        if self._shared.is_ended:  # it was closed, or this is a forked child
            self._shared = shared_cache(*self._recipe)
        return self._shared

    def _strip(self, path: Any) -> Any:
        if isinstance(path, list):
            return [self._strip(each) for each in path]
        return self._shared.store.fs._strip_protocol(_url(path))

    def _parent(self, path: Any) -> Any:
        return self.fs._parent(_url(path))

    def _isfilestore(self) -> bool:
        return bool(self.fs._isfilestore())

    def _ask(self, method: str, path: Any, refresh: bool, *arguments: Any) -> Any:
        if refresh:
            self.invalidate_cache(path)
        path = self._strip(path)
        if (value := self._live().ask(method, path, *arguments).value) is None:
            raise FileNotFoundError(path)
        return value

    def _change(self, method: str, path: Any, /, *arguments: Any, **kwargs: Any) -> Any:
        with self.changing(path) as store:
            return getattr(store, method)(_url(path), *arguments, **kwargs)

    @contextmanager
    def _downloading(self, targets: list[Any]) -> Iterator[None]:
        """A download writes to the local disk, which this cache or another may cache."""
        cache = self._live()
        paths = [str(Path(os.fsdecode(to)).absolute()) for to in targets if not isfilelike(to)]
        if cache.store.naming.is_local:
            with cache.changing(paths):
                yield
            return
        try:
            yield
        finally:
            naming = Naming(filesystem_class(LOCAL))
            cache.announce_download([name for path in paths for name in naming.changed_by(path)])

    def _copies(
        self, source: Any, target: Any, recursive: bool, maxdepth: int | None
    ) -> list[tuple[Any, ...]]:
        plan = _Plan(self._live().store.listing)
        AbstractFileSystem.copy(plan, source, target, recursive, maxdepth)
        return plan.steps

    def _check_move(self, source: Any, targets: list[str], recursive: bool, maxdepth: int | None) -> None:
        """The moves with which fsspec's own, a copy and then a removal, would lose files."""
        if recursive and maxdepth is not None:
            raise plait.Invalid("a move with maxdepth would delete the deeper files, and not copy them")
        for target, count in Counter(targets).items():
            if count > 1:
                raise plait.Invalid(f"the move would delete all but one of {count} files that go to {target}")
        patterns = self._strip(_listed(source))
        plain = {path.rstrip("/") for path in patterns}
        globs = [re.compile(glob_translate(path)) for path in plain if has_magic(path)]
        for target in self._strip(targets):
            for path in (target, *(ancestors(target) if recursive else ())):
                if path in plain or any(glob.match(path) for glob in globs):
                    raise plait.Invalid(f"the move would delete {target}, since its source covers that too")

    def _remove_exactly(self, paths: list[str], **kwargs: Any) -> Any:
        """Not whatever their folder or glob holds by now.

        `rm` would drop the slash of a folder's marker, and look for a name like a glob in a listing.
        """
        store = self.fs
        odd = {path for path in paths if path.endswith("/") or (has_magic(path) and not store.isdir(path))}
        self._each([partial(store.rm_file, path) for path in sorted(odd)])
        holders = {folder for path in odd for folder in ancestors(path)}  # which may have gone with them
        rest = [escape(p) for p in paths if p not in odd and (p not in holders or store.exists(p))]
        return store.rm(rest, **kwargs) if rest else None

    def _reach(self, patterns: Any) -> Iterator[str]:
        """For each path or glob, the folder or file that holds all its matches."""
        for path in self._strip(_listed(patterns)):
            yield "/".join(takewhile(lambda part: not has_magic(part), path.split("/"))) or self.root_marker

    def _each(self, calls: list[partial[Any]], on_error: str = "raise") -> list[Any]:
        return self._live().store.each(
            calls if on_error == "raise" else [partial(_outcome, c) for c in calls]
        )


class _Plan:
    """Stands in for a filesystem, so that fsspec's own rules say which files a bulk call is about."""

    def __init__(self, fs: Any) -> None:
        self.steps: list[tuple[Any, ...]] = []
        self._fs = fs

    def _note(self, *step: Any, **_: Any) -> None:
        self.steps.append(step)

    cat_file = cp_file = get_file = put_file = _note

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fs, name)


def _settings(protocol: str, options: dict[str, Any]) -> Settings:
    options = {name: value for name, value in options.items() if name not in _IGNORED}
    if unknown := options.keys() - {field.name for field in fields(Settings)}:
        raise plait.Invalid(
            f"the cache has no option {min(unknown)!r}; the store's own go in target_options,"
            f" or under {protocol!r} in the storage options of a URL"
        )
    for name in ("mounts", "refresh"):
        if options.get(name) is not None:
            options[name] = tuple(_listed(options[name]))
    return Settings(**options)


def _url(path: Any) -> str:
    return without_plait(path if type(path) is str else stringify_path(path))


def _urls(paths: Any) -> str | list[str]:
    return [_url(path) for path in paths] if isinstance(paths, list | tuple | set) else _url(paths)


def _listed(paths: Any) -> list[str]:
    return [urls] if isinstance(urls := _urls(paths), str) else urls


def _transfer(move: Callable[..., object], step: tuple[Any, ...], callback: Any, kwargs: Any) -> None:
    with callback.branched(*step) as child:
        move(*step, callback=child, **kwargs)
    callback.relative_update()


def _outcome(call: Callable[[], Any]) -> Any:
    try:
        return call()
    except Exception as error:
        return error
