"""One process's cache of one store. Filesystems with the same options share it, whatever their threads."""

import atexit
import multiprocessing.util
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import lru_cache, partial
from typing import Any

from fsspec.utils import tokenize

import plait
from plait.cache.blocks import Blocks
from plait.cache.content import FETCH_BYTES, Content
from plait.cache.intents import keys_for, name_in
from plait.cache.link import Link, warn_of_open_intent
from plait.cache.mount import Mount
from plait.cache.names import LOCAL, as_url, is_within, outermost
from plait.cache.refresh import Refresher
from plait.cache.settings import Settings
from plait.cache.stats import Stats
from plait.cache.store import FileChanged, Store, is_linked
from plait.cache.tree import Answer, Tree

MAX_MOUNTS = 64
REMEMBERED_PLACES = REMEMBERED_VERSIONS = 10_000
KEPT_CACHES, IDLE_SECONDS = 8, 600.0  # a process with more caches closes those that are this long unused
EXIT_SECONDS = 300.0  # within which a process that has begun to exit has flushed its open files


class Cache:
    def __init__(self, protocol: str, options: dict[str, Any], settings: Settings) -> None:
        self.settings = settings
        self.stats = Stats()
        self.is_ended = False
        self.used = time.monotonic()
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
        self._opened: set[bytes | None] = set()  # versions
        # A local path's name depends on links, which change.
        self._place = (
            self._locate if self.store.naming.is_local else lru_cache(REMEMBERED_PLACES)(self._locate)
        )
        self._link = Link(settings, self.stats)
        self._refresher = Refresher(eager, self._load)
        for name in eager:
            self._mount(name)

    # Reading. Paths have no protocol.

    def ask(self, method: str, path: str, *arguments: Any, afresh: bool = False) -> Answer:
        """What the store's `info`, `ls` or `find` gives. The caller must not change it."""
        name, mount = self._place(path)
        question, now, mark = (method, path, arguments), time.monotonic(), None
        self.used = now
        if mount and mount.is_trusted():
            if (answer := self.tree.get(name, question)) and now < answer.expires and not afresh:
                self.stats.hits += 1
                return answer
            mark = self.tree.mark(name)
        self.stats.misses += 1
        self.stats.store_calls += 1
        value, infos = self._fetch(method, path, arguments)
        if any(map(is_linked, infos)) or (mark and self._leads_elsewhere(path, name, value)):
            mark = None
        is_info = method == "info" and value
        version = self.store.version(path, value, is_followed=mark is not None) if is_info else None
        answer = Answer(value, now + self._max_age, version, 0 if is_info else len(infos))
        if mark:
            self.tree.keep(mark, question, answer)
        return answer

    def ask_to_open(self, path: str) -> Answer:
        """If its content must be fetched anyway, so is its `info`, in case of an outside write."""
        hits, answer = self.stats.hits, self.ask("info", path)
        if answer.version and answer.version not in self._opened:
            size = answer.value["size"]
            if size and self.stats.hits != hits and not self.content.has_an_end(answer.version, size):
                answer = self.ask("info", path, afresh=True)
            if len(self._opened) >= REMEMBERED_VERSIONS:
                self._opened.clear()
            self._opened.add(answer.version)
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

    def begin(self, urls: list[str]) -> list[str]:
        """Log an intent, and return its keys once the store may be changed."""
        keys, self.used = keys_for(self._names(urls)), time.monotonic()
        try:
            with self._link.reaching() as intents:
                self._link.writing.update(keys)
                try:
                    intents.open(keys, strong=self.settings.is_strong)
                    if any(map(self.store.has_other_links, urls)):  # which may have been cached while single
                        self.tree.change(changed=[LOCAL])
                        intents.invalidate([LOCAL], strong=self.settings.is_strong)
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
        if self._stays_open(keys, error):
            return
        try:
            with self._link.reaching() as intents:
                intents.close(keys, strong=self.settings.is_strong)
            self._link.writing.difference_update(keys)
        except BaseException as failure:
            self._link.close_later(keys)
            if not isinstance(failure, plait.Error):
                raise

    def end_later(self, keys: list[str], error: BaseException | None = None) -> None:
        if not self._stays_open(keys, error):
            self._link.close_later(keys)

    def announce(self, names: list[str]) -> None:
        """A change that no intent covered. Closing keys that were never opened invalidates them."""
        if names:
            self.end(keys_for(names))

    def announce_download(self, names: list[str]) -> None:
        """To the caches of the local disk. It is part of a read, so it does not wait for an absent Plait."""
        if self.settings.is_strong and any(mount.is_trusted() for mount in list(self._mounts.values())):
            self.announce(names)
        elif names:
            self.end_later(keys_for(names))

    def expire(self, keys: list[str]) -> None:
        """Have an intent close by itself, once this process has exited."""
        try:
            with self._link.reaching() as intents:
                intents.open(keys, strong=False, ttl=EXIT_SECONDS)
        except (plait.Error, RuntimeError):  # some Pythons start no thread at exit
            warn_of_open_intent("a file is still open at exit", keys)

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
            self.forget(None)

    def is_idle(self) -> bool:
        return (
            not (self.settings.refresh or self._link.writing) and time.monotonic() > self.used + IDLE_SECONDS
        )

    def _stays_open(self, keys: list[str], error: BaseException | None) -> bool:
        if error is None or self.store.is_over(error):
            return False
        warn_of_open_intent("a failed write may still land", keys)
        self._link.writing.difference_update(keys)
        return True

    def _leads_elsewhere(self, path: str, name: str, value: Any) -> bool:
        """Whether a local answer is not about `name`: a link was swapped, or goes by a missing folder."""
        naming = self.store.naming
        return naming.is_local and (
            naming.of(path) != name or (value is None and os.path.lexists(os.path.realpath(path)))
        )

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
            found = self.store.listing.find(path, *arguments)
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
open_files: dict[tuple[str, ...], Cache] = {}  # by the keys of their intents


def shared_cache(protocol: str, options: dict[str, Any], settings: Settings) -> Cache:
    token = tokenize(protocol, sorted(options.items()), settings)
    spare: list[Cache] = []
    with _making:
        if token not in _caches or _caches[token].is_ended:
            made = Cache(protocol, options, settings)
            is_crowded = len(_caches) >= KEPT_CACHES
            over = [key for key, old in _caches.items() if old.is_ended or (is_crowded and old.is_idle())]
            spare = [_caches.pop(key) for key in over]
            _caches[token] = made
        cache = _caches[token]
    for old in spare:
        old.close()
    return cache


def _close_all() -> None:
    # Closing the files now would lose what their wrappers still buffer.
    for keys, owner in open_files.copy().items():
        owner.expire(list(keys))
    open_files.clear()
    for cache in list(_caches.values()):
        cache.close()


def _at_exit_of_child(close: Callable[[], None]) -> None:
    """A child of multiprocessing skips atexit, and may drop its finalizers as it starts."""
    multiprocessing.util.Finalize(None, close, exitpriority=0)


def _leave_to_parent() -> None:
    global _making
    _making = threading.RLock()
    for cache in _caches.values():
        cache.is_ended = True
        _inherited.append(cache)
    _caches.clear()
    open_files.clear()


# Exit handlers run last to first. The first `finalize` adds weakref's, which closes clients.
weakref.finalize(_close_all, lambda: None)
atexit.register(_close_all)
os.register_at_fork(after_in_child=_leave_to_parent)
_at_exit_of_child(_close_all)
multiprocessing.util.register_after_fork(_close_all, _at_exit_of_child)
