"""Threads for blocking jobs. A `ThreadPoolExecutor` would refuse work once the main thread had ended."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from plait.runtime.seams import T


class Workers:
    """They start with the first job, all at once, since no thread can be started while Python exits."""

    def __init__(self, count: int, name: str) -> None:
        self._jobs: SimpleQueue[tuple[Callable[[], Any], asyncio.Future[Any]] | None] = SimpleQueue()
        self._threads = [threading.Thread(target=self._work, name=name, daemon=True) for _ in range(count)]
        self._started = False

    def run(self, job: Callable[[], T]) -> asyncio.Future[T]:
        if not self._started:
            self._started = True
            for thread in self._threads:
                thread.start()
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._jobs.put((job, future))
        return future

    def close(self) -> None:
        """Waits for the jobs that have been given."""
        if self._started:
            self._jobs.put(None)
            for thread in self._threads:
                thread.join()

    def _work(self) -> None:
        while item := self._jobs.get():
            _do(*item)
            del item  # it may hold megabytes
        self._jobs.put(None)


def _do(job: Callable[[], Any], future: asyncio.Future[Any]) -> None:
    try:
        settle, outcome = future.set_result, job()
    except BaseException as error:
        settle, outcome = future.set_exception, error
    with suppress(RuntimeError):  # the loop has closed
        future.get_loop().call_soon_threadsafe(lambda: future.cancelled() or settle(outcome))
