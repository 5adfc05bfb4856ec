"""Wakes the readers that wait for new records, and only those."""

import asyncio
from collections.abc import Collection, Iterable

EVERYTHING = None
LAYOUT = -1  # woken only with all the others, by a change of configuration
DECISIONS = -2  # a transaction has ended
# A partition's key, a topic's name, or one of those.
Subject = int | str | None


class Watchers:
    def __init__(self) -> None:
        self._waiting: dict[Subject, dict[asyncio.Future[None], None]] = {}  # dicts keep the order of arrival

    @property
    def has_readers(self) -> bool:
        return len(self._waiting) > (LAYOUT in self._waiting)

    async def wait(self, subjects: Collection[Subject], seconds: float) -> None:
        """Return when one of the subjects is woken, or the time is up."""
        loop = asyncio.get_running_loop()
        woken: asyncio.Future[None] = loop.create_future()
        timer = loop.call_later(seconds, _resolve, woken)
        for subject in subjects:
            self._waiting.setdefault(subject, {})[woken] = None
        try:
            await woken
        finally:
            timer.cancel()
            for subject in subjects:
                if waiting := self._waiting.get(subject):
                    waiting.pop(woken, None)
                    if not waiting:
                        del self._waiting[subject]

    def wake(self, subjects: Iterable[Subject]) -> None:
        for subject in subjects:
            for woken in self._waiting.pop(subject, ()):
                _resolve(woken)

    def wake_all(self) -> None:
        self.wake(list(self._waiting))


def _resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)
