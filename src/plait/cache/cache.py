"""One process's cache of one store. Filesystems with the same options share it, whatever their threads."""

import atexit
import logging
import multiprocessing.util
import os
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import lru_cache, partial
from typing import Any

from fsspec.utils import tokenize

import plait
from plait.cache.blocks import Blocks
from plait.cache.content import FETCH_BYTES, Content
from plait.cache.intents import keys_for, name_in
from plait.cache.link import Link
from plait.cache.mount import Mount
from plait.cache.names import as_url, is_within, outermost
from plait.cache.refresh import Refresher
from plait.cache.settings import Settings
from plait.cache.stats import Stats
from plait.cache.store import FileChanged, Store, is_linked
from plait.cache.tree import Answer, Tree

MAX_MOUNTS = 64
REMEMBERED_PLACES = 10_000

logger = logging.getLogger("plait.cache")


class Cache:
    def __init__(self, protocol: str, options: dict[str, Any], settings: Settings) -> None:
        self.settings = settings
        self.stats = Stats()
        self.is_ended = False
        self.store = Store(protocol, options, self.stats)
        self.tree = Tree(settings.max_entries)
        self._chosen = None if settings.mounts is None else outermost(self._names(settings.mounts))
        eager = outermost(self._names(settings.refresh))
        if len(self._chosen or ()) > MAX_MOUNTS:
            raise plait.Invalid(f"a cache may have at most {MAX_MOUNTS} mounts")
        if outside := [as_url(name) for name in eager if not self._mount_name(name)]:
            raise plait.Invalid(f"{outside[0]} cannot be refreshed, since it is in none of the mounts")
        blocks = Blocks(settings.folder, settings.max_bytes)
        self.content = Content(self.store, blocks, settings.block_bytes, self.stats)
        self._max_age = float("inf") if settings.max_age is None else settings.max_age
        self._mounts: dict[str, Mount] = {}
        self._mounting = threading.Lock()
        # A local path's name depends on links, which change.
        self._place = (
            self._locate if self.store.naming.is_local else lru_cache(REMEMBERED_PLACES)(self._locate)
        )
        self._link = Link(settings, self.stats)
        self._refresher = Refresher(eager, self._load)
        for name in eager:
            self._mount(name)

    # Reading. Paths have no protocol.

    def ask(self, method: str, path: str, *arguments: Any) -> Answer:
        """What the store's `info`, `ls` or `find` gives. The caller must not change it."""
        name, mount = self._place(path)
        question, now, mark = (method, path, arguments), time.monotonic(), None
        if mount and mount.is_trusted():
            if (answer := self.tree.get(name, question)) and now < answer.expires:
                self.stats.hits += 1
                return answer
            mark = self.tree.mark(name)
        self.stats.misses += 1
        self.stats.store_calls += 1
        value, infos = self._fetch(method, path, arguments)
        if any(map(is_linked, infos)):
            mark = None
        is_info = method == "info" and value
        version = self.store.version(path, value, is_followed=mark is not None) if is_info else None
        answer = Answer(value, now + self._max_age, version, 0 if is_info else len(infos))
        if mark:
            self.tree.keep(mark, question, answer)
        return answer

    def cat(self, path: str, start: int | None, end: int | None) -> bytes:
        info, _, version, _ = self.ask("info", path)
        if info is None:
            raise FileNotFoundError(path)
        if version:
            with suppress(FileChanged):
                return self.read(path, info, version, *slice(start, end).indices(info["size"])[:2])
        return self.store.read_plainly(path, start, end)

    def read(
        self, path: str, info: dict[str, Any], version: bytes, start: int, end: int, ahead: int = 0
    ) -> bytes:
        try:
            return self.content.read(path, info, version, start, end, ahead)
        except FileChanged:
            self.forget(path)
            raise

    def forget(self, url: str | None) -> None:
        """In this cache alone."""
        self.tree.change(changed=[self.store.naming.protocol] if url is None else self._names([url]))

    # Writing

    def begin(self, urls: Iterable[str]) -> list[str]:
        """Log an intent, and return its keys once the store may be changed."""
        keys = keys_for(self._names(urls))
        try:
            intents = self._link.intents()
            try:
                intents.open(keys, strong=self.settings.is_strong)
            except BaseException:
                self._link.close_later(keys)
                raise
        except (plait.Unavailable, plait.OutcomeUnknown) as error:
            raise plait.Unavailable(
                f"nothing was written, since other caches could not be told through Plait: {error}",
                getattr(error, "layer", "connection"),
            ) from None
        return keys

    def end(self, keys: list[str], error: BaseException | None = None) -> None:
        """If Plait cannot be told now, the write still stands: while its intent is open, nobody is stale."""
        self.tree.change(changed=map(name_in, keys))
        if error and not self.store.is_over(error):
            url = as_url(name_in(keys[0]))
            logger.warning("a failed write may still land, so %s is uncached until `plait cache settle`", url)
            return
        try:
            self._link.intents().close(keys, strong=self.settings.is_strong)
        except BaseException as failure:
            self._link.close_later(keys)
            if not isinstance(failure, plait.Error):
                raise

    def end_later(self, keys: list[str]) -> None:
        self._link.close_later(keys)

    @contextmanager
    def ending(self, keys: list[str]) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.end(keys, error)
            raise
        self.end(keys)

    def changing(self, urls: list[str]) -> AbstractContextManager[None]:
        return self.ending(self.begin(urls)) if urls else nullcontext()

    def close(self) -> None:
        if not self.is_ended:
            self.is_ended = True
            self._refresher.close()
            self._link.close()
            self.content.close()

    def _names(self, urls: Iterable[str]) -> list[str]:
        return [name for url in urls for name in self.store.naming.changed_by(url)]

    def _locate(self, path: str) -> tuple[str, Mount | None]:
        name = self.store.naming.of(path)
        if name and (mount := self._mount(name)):
            mount.await_first_try()
            return name, mount
        return "", None

    def _mount_name(self, name: str) -> str | None:
        if self._chosen is not None:
            return next((folder for folder in self._chosen if is_within(name, folder)), None)
        return "/".join(name.split("/", 2)[:2]) if "/" in name else None

    def _mount(self, name: str) -> Mount | None:
        if (folder := self._mount_name(name)) is None:
            return None
        with self._mounting:
            if folder not in self._mounts and len(self._mounts) < MAX_MOUNTS:
                self._mounts[folder] = Mount(folder, self._link, self.tree, self._refresher.changed)
            return self._mounts.get(folder)

    def _fetch(self, method: str, path: str, arguments: tuple[Any, ...]) -> tuple[Any, list[dict[str, Any]]]:
        fs = self.store.fs
        try:
            if method == "info":
                return (info := fs.info(path)), [info]
            if method == "ls":
                return (listing := fs.ls(path, detail=True)), listing
            found = fs.find(path, maxdepth=arguments[0], withdirs=arguments[1], detail=True)
            return found, list(found.values())
        except FileNotFoundError:
            return None, []

    def _load(self, name: str) -> None:
        fs = self.store.fs
        path = fs._strip_protocol(as_url(name))
        info = self.ask("info", path).value
        is_folder = info is not None and info["type"] == "directory"
        self.ask("ls", path if is_folder else fs._parent(path))
        files = self.ask("find", path, None, False).value if is_folder else [path]
        self.store.each([partial(self._load_file, file) for file in files or ()])

    def _load_file(self, path: str) -> None:
        info, _, version, _ = self.ask("info", path)
        if version and not self.is_ended and info["size"] <= self.settings.max_bytes:
            with suppress(FileChanged):
                for start in range(0, info["size"], FETCH_BYTES):
                    self.read(path, info, version, start, min(start + FETCH_BYTES, info["size"]))


_caches: dict[str, Cache] = {}
_making = threading.RLock()
_inherited: list[Cache] = []  # never freed, since their connections are the parent's


def shared_cache(protocol: str, options: dict[str, Any], settings: Settings) -> Cache:
    token = tokenize(protocol, sorted(options.items()), settings)
    with _making:
        if token not in _caches or _caches[token].is_ended:
            if not _caches:  # a child of multiprocessing skips atexit
                multiprocessing.util.Finalize(None, _close_all, exitpriority=0)
            _caches[token] = Cache(protocol, options, settings)
        return _caches[token]


@atexit.register
def _close_all() -> None:
    for cache in list(_caches.values()):
        cache.close()


def _leave_to_parent() -> None:
    global _making
    _making = threading.RLock()
    for cache in _caches.values():
        cache.is_ended = True
        _inherited.append(cache)
    _caches.clear()


os.register_at_fork(after_in_child=_leave_to_parent)
