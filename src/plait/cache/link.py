"""A cache's connection to Plait, and the chores that nobody waits for."""

import logging
import threading
from contextlib import suppress
from math import inf
from queue import Empty, SimpleQueue

import plait
from plait.cache.intents import Intents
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
        self._lock = threading.Lock()
        self._log: plait.Log | None = None
        self._unclosed: SimpleQueue[list[str] | None] = SimpleQueue()  # None ends the chores
        self._chores = threading.Thread(target=self._do_chores, name="plait-cache-chores", daemon=True)
        self._chores.start()

    def intents(self, connect_seconds: float = inf) -> Intents:
        """Raises Unavailable if Plait has not been reached yet, and cannot be within the timeout."""
        return Intents(self._log or self._connect(connect_seconds), self.settings.namespace)

    def close_later(self, keys: list[str]) -> None:
        """Safe anywhere, even in the garbage collector."""
        self._unclosed.put(keys)

    def close(self) -> None:
        """The lease goes at once, so that no writer waits for this cache."""
        with self._lock:
            self.closed.set()
        self._unclosed.put(None)
        self._chores.join(FAREWELL_SECONDS)
        if self._log:
            with suppress(plait.Error):
                self._log.close()

    def _connect(self, seconds: float) -> plait.Log:
        settings = self.settings
        log = plait.connect(
            settings.server,
            timeout=settings.timeout,
            connect_timeout=min(seconds, settings.timeout),
            lease=settings.lease,
        )
        with self._lock:
            if self._log is None and not self.closed.is_set():
                self._log = log
                return log
        log.close()
        return self._log or log

    def _do_chores(self) -> None:
        published, going = Stats(), True
        keys: list[str] = []
        while going:
            with suppress(Empty):
                more = self._unclosed.get(timeout=CHORES_SECONDS)
                keys += more or []
                going = more is not None
            if self._log is None or not self._unclosed.empty():
                continue
            try:
                if keys:
                    self.intents().close(keys, strong=self.settings.is_strong)
                    keys = []
                publish(self._log, self.settings.namespace, self.stats, published)
            except plait.Error as error:
                logger.debug("a cache's chores must wait: %s", error)
