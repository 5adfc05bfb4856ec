"""Something that will finish, and that a thread or a task can wait for."""

import asyncio
import logging
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Self

logger = logging.getLogger("plait")
_first_callback = threading.Lock()


class Completion:
    """Far lighter than a `concurrent.futures.Future`, which would cost more than the rest of a `send`."""

    __slots__ = ("_callbacks", "_done")

    def __init__(self) -> None:
        self._done = False
        self._callbacks: list[Callable[[Any], object]] | None = None

    def done(self) -> bool:
        return self._done

    def add_done_callback(self, callback: Callable[[Self], object]) -> None:
        """Call `callback(self)` once it is done, on the client's own thread; so it must not block."""
        with _first_callback:
            if self._callbacks is None:
                self._callbacks = []
        self._callbacks.append(callback)
        if self._done:
            self._run_callbacks()

    def finish(self) -> None:
        self._done = True
        if self._callbacks:
            self._run_callbacks()

    def block(self, timeout: float | None = None) -> None:
        if self._done:
            return
        finished = threading.Lock()
        finished.acquire()
        self.add_done_callback(lambda _: finished.release())
        if not finished.acquire(timeout=-1 if timeout is None else max(timeout, 0)):
            raise TimeoutError(f"not acknowledged within {timeout} s; it may still be")

    async def wait(self) -> None:
        if not self._done:
            finished: asyncio.Future[None] = asyncio.get_running_loop().create_future()
            self.add_done_callback(partial(_resolve, finished, threading.get_ident()))
            await finished

    def _run_callbacks(self) -> None:
        # Two threads may get here at once; each callback goes to the one that pops it.
        while self._callbacks:
            with suppress(IndexError):
                callback = self._callbacks.pop(0)
                try:
                    callback(self)
                except Exception:
                    logger.exception("a callback failed")


def _resolve(future: asyncio.Future[None], thread: int, _: object) -> None:
    if threading.get_ident() != thread:  # a task awaits a blocking client's send
        future.get_loop().call_soon_threadsafe(_resolve, future, thread, None)
    elif not future.done():
        future.set_result(None)


def _new_lock_in_child() -> None:
    global _first_callback
    _first_callback = threading.Lock()


os.register_at_fork(after_in_child=_new_lock_in_child)
