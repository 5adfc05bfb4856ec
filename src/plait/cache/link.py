"""A cache's connection to Plait, and the chores that nobody waits for."""

import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from math import inf
from queue import Empty, SimpleQueue

import plait
from plait.cache.intents import Intents, name_in
from plait.cache.names import as_url
from plait.cache.settings import Settings
from plait.cache.stats import Stats, publish

CHORES_SECONDS = 2.0
FAREWELL_SECONDS = 3.0

logger = logging.getLogger("plait.cache")


class Link:
    def __init__(self, settings: Settings, stats: Stats) -> None:
        self.settings = settings
        self.stats = stats
        self.closed = threading.Event()
        self.writing: set[str] = set()  # the keys of writes in progress, for which the chores outlast `close`
        self._lock = threading.Lock()
        self._is_hung_up = False
        self._said_farewell = threading.Event()
        self._log: plait.Log | None = None
        self._unclosed: SimpleQueue[list[str] | None] = SimpleQueue()  # None is put by `close`
        threading.Thread(target=self._do_chores, name="plait-cache-chores", daemon=True).start()

    def intents(self, connect_seconds: float = inf) -> Intents:
        """Raises Unavailable if Plait has not been reached yet, and cannot be within the timeout."""
        return Intents(self._log or self._connect(connect_seconds), self.settings.namespace)

    @contextmanager
    def reaching(self) -> Iterator[Intents]:
        """For a write, which another thread's `close` must not cut short: then it connects anew."""
        if not (self._is_hung_up or (self.closed.is_set() and self._log is None)):
            yield self.intents()
        elif sys.is_finalizing():  # no thread would run
            raise plait.Unavailable("this process is exiting")
        else:
            with self._dial() as log:
                yield Intents(log, self.settings.namespace)

    def close_later(self, keys: list[str]) -> None:
        """Safe anywhere, even in the garbage collector."""
        self._unclosed.put(keys)
        self.writing.difference_update(keys)

    def close(self) -> None:
        """The lease goes at once, so that no writer waits for this cache."""
        with self._lock:
            self.closed.set()
        self._unclosed.put(None)
        self._said_farewell.wait(FAREWELL_SECONDS)
        self._is_hung_up = True
        if self._log:
            with suppress(plait.Error):
                self._log.close()

    def _dial(self, seconds: float = inf) -> plait.Log:
        settings = self.settings
        return plait.connect(
            settings.server,
            timeout=settings.timeout,
            connect_timeout=min(seconds, settings.timeout),
            lease=settings.lease,
        )

    def _connect(self, seconds: float) -> plait.Log:
        log = self._dial(seconds)
        with self._lock:
            if self._log is None and not self.closed.is_set():
                self._log = log
                return log
        log.close()
        return self._log or log

    def _do_chores(self) -> None:
        published, going = Stats(), True
        keys: list[str] = []
        while going or self.writing or not self._unclosed.empty():
            with suppress(Empty):
                more = self._unclosed.get(timeout=CHORES_SECONDS)
                keys += more or []
                going = going and more is not None
            if not self._unclosed.empty():
                continue
            try:
                if keys:
                    with self.reaching() as intents:
                        intents.close(keys, strong=self.settings.is_strong)
                    keys = []
                if self._log and not self._is_hung_up:
                    publish(self._log, self.settings.namespace, self.stats, published)
            except plait.Error as error:
                logger.debug("a cache's chores must wait: %s", error)
            if not going:
                if keys:
                    warn_of_open_intent("Plait could not be told that a write is over", keys)
                    keys = []
                self._said_farewell.set()


def warn_of_open_intent(cause: str, keys: list[str]) -> None:
    logger.warning("%s, so %s may be uncached until `plait cache settle`", cause, as_url(name_in(keys[0])))
