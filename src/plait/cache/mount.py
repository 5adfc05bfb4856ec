"""A folder whose changes a cache follows, on a thread of its own."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import plait
from plait.cache.intents import Intents, name_in, prefixes_for
from plait.cache.link import Link
from plait.cache.names import as_url
from plait.cache.tree import Tree

CONNECT_SECONDS = 2.0  # the first read waits for this
RETRY_SECONDS = 0.25
# A strong mount learns from its lease that Plait's data was replaced. An eventual one must look.
IDENTITY_SECONDS = 10.0

logger = logging.getLogger("plait.cache")


class Mount:
    def __init__(self, name: str, link: Link, tree: Tree, on_change: Callable[[str], None]) -> None:
        self.name = name
        self._link = link
        self._tree = tree
        self._on_change = on_change
        self._prefixes = prefixes_for(name)
        self._identity: str | None = None
        self._position = 0  # the tree reflects every change below it
        self._open: set[str] = set()  # keys
        self._held: plait.Held[Any] | None = None  # set only once it has caught up under this hold
        self._is_eventual = False  # and has begun to follow
        self._tried = threading.Event()
        self._warned = False
        threading.Thread(target=self._run, name="plait-cache-mount", daemon=True).start()

    def is_trusted(self) -> bool:
        """Whether the tree may answer now. Ask before reading it."""
        held = self._held
        return held.valid if held else self._is_eventual

    def await_first_try(self) -> None:
        self._tried.wait(CONNECT_SECONDS + 1)
        self._tried.set()

    def _run(self) -> None:
        link = self._link
        while not link.closed.is_set():
            try:
                intents = link.intents(CONNECT_SECONDS)
                with intents.map.follower() if link.settings.is_strong else nullcontext() as held:
                    self._follow(intents, held)
            except plait.Error as error:
                if not (self._warned or link.closed.is_set()):
                    self._warned = True
                    logger.warning("the cache of %s has lost touch with Plait: %s", as_url(self.name), error)
                self._tried.set()
                link.closed.wait(RETRY_SECONDS)

    def _follow(self, intents: Intents, held: plait.Held[Any] | None) -> None:
        if self._check_identity(intents):
            self._link.stats.resumes += 1
        checked, caught_up = time.monotonic(), False
        while not (held and held.lost.is_set()):
            try:
                # This also tells writers that the changes before the position have been applied.
                page = intents.map.changes(
                    self._position, prefixes=self._prefixes, follower=held, wait=caught_up
                )
            except (plait.Trimmed, plait.Invalid):  # its position is gone, or was never given
                self._resync(intents)
                continue
            self._apply(page.changes)
            self._position = page.next
            if not (caught_up or page.more):
                caught_up, self._warned = True, False
                self._held, self._is_eventual = held, held is None
                self._tried.set()
            if held is None and time.monotonic() > checked + IDENTITY_SECONDS:
                self._check_identity(intents)
                checked = time.monotonic()

    def _check_identity(self, intents: Intents) -> bool:
        """Returns whether its position still stands."""
        if (identity := intents.identity()) == self._identity:
            return True
        self._resync(intents)
        self._identity = identity
        return False

    def _resync(self, intents: Intents) -> None:
        position, prefixes = intents.map.position(), tuple(self._prefixes)
        now_open = {key for key, _ in intents.all() if key.startswith(prefixes)}
        self._tree.change(opened=map(name_in, now_open), closed=map(name_in, self._open), changed=[self.name])
        self._position, self._open = position, now_open
        self._link.stats.resyncs += self._identity is not None
        self._on_change(self.name)

    def _apply(self, changes: list[plait.Change]) -> None:
        for change in changes:
            key, name = change.key, name_in(change.key)
            if change.deleted:
                self._tree.change(closed=[name] if key in self._open else [], changed=[name])
                self._open.discard(key)
                self._on_change(name)
            elif key not in self._open:
                self._tree.change(opened=[name])
                self._open.add(key)
        self._link.stats.changes_heard += len(changes)
