"""Fetches what has changed under chosen folders before anyone asks."""

import logging
import threading
from collections.abc import Callable

from plait.cache.names import as_url, is_within

MAX_PENDING = 10_000  # past that, the rest is fetched at its next access

logger = logging.getLogger("plait.cache")


class Refresher:
    def __init__(self, folders: list[str], load: Callable[[str], None]) -> None:
        self._folders = folders
        self._load = load
        self._pending: dict[str, None] = {}
        self._news = threading.Condition()
        self._closed = False
        if folders:
            threading.Thread(target=self._run, name="plait-cache-refresh", daemon=True).start()

    def changed(self, name: str) -> None:
        for folder in self._folders:
            inner, outer = (name, folder) if len(name) > len(folder) else (folder, name)
            if is_within(inner, outer) and len(self._pending) < MAX_PENDING:
                with self._news:
                    self._pending[inner] = None
                    self._news.notify()

    def close(self) -> None:
        with self._news:
            self._closed = True
            self._news.notify()

    def _run(self) -> None:
        while True:
            with self._news:
                self._news.wait_for(lambda: self._pending or self._closed)
                if self._closed:
                    return
                del self._pending[name := next(iter(self._pending))]
            try:
                self._load(name)
            except Exception as error:  # the next access will meet it too, if it lasts
                logger.warning("%s could not be refreshed: %s", as_url(name), error)
