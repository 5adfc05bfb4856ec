"""The thread that runs the asyncio client for the blocking one. It alone does the closing, whoever asks."""

import asyncio
import atexit
import inspect
import logging
import os
import sys
import threading
from collections.abc import Callable, Coroutine
from contextlib import ExitStack, suppress
from functools import cache
from typing import Any, Generic, TypeVar

from plait.client import inbox, shortcut
from plait.client.aio import AsyncLog
from plait.client.completion import Completion
from plait.client.listening import Listening
from plait.client.shortcut import Shortcut
from plait.runtime.side_loop import SideLoop
from plait.runtime.system import keep_freed_memory
from plait.transport.channel import Closed

logger = logging.getLogger("plait")

T = TypeVar("T")
Work = Callable[[], Coroutine[Any, Any, T]]


class _Call(Completion, Generic[T]):
    """Ctrl-C can leave the lock of a `concurrent.futures.Future` held, and the loop would hang on it."""

    def __init__(self, work: Work[T]) -> None:
        super().__init__()
        self._work = work
        self._task: asyncio.Task[T] | None = None

    def start(self) -> None:
        self._task = asyncio.create_task(self._run())
        self._task.add_done_callback(self._ended)

    def cancel(self) -> None:
        if self._task:
            self._task.cancel()

    def result(self) -> T:
        assert self._task
        return self._task.result()

    async def _run(self) -> T:
        return await self._work()

    def _ended(self, task: asyncio.Task[T]) -> None:
        if not task.cancelled():
            task.exception()  # an interrupted caller never asks
        self.finish()


class Engine:
    """`resources` are closed last, once the client has flushed."""

    def __init__(self, log: AsyncLog, resources: ExitStack) -> None:
        keep_freed_memory()
        self._log = log
        self._resources = resources
        self._loop = SideLoop()
        self._stop = asyncio.Event()
        self._accepting = threading.RLock()  # held to hand work to the loop, and to end that
        self._stopping = False
        self._interrupted = False
        self._failures: list[Exception] = []
        self._started = Completion()
        self._thread = threading.Thread(target=self._main, name="plait-client", daemon=True)
        self._thread.start()
        self._started.block()
        _running[self] = None
        _flush_when_child_ends(os.getpid())

    def run(self, work: Work[T]) -> T:
        """Wait for the work to be done on the loop. Ctrl-C cancels it."""
        self.check_thread()
        if _is_in_a_signal_handler():
            raise RuntimeError("a signal handler has interrupted this client, and can only close it")
        call = _Call(work)
        try:
            if not self._hand_over(call.start):
                raise Closed
            call.block()
        except BaseException:
            self._hand_over(call.cancel)
            raise
        return call.result()

    def check_thread(self) -> None:
        if threading.get_ident() == self.inbox.home.thread:
            raise RuntimeError("a callback cannot make a blocking call: it would wait for its own thread")

    def flush(self) -> None:
        with suppress(Closed):
            self.run(self._log.flush)

    def begin_closing(self) -> None:
        """Safe anywhere, even in the garbage collector."""
        if self in _running:  # or else this is a forked child
            self._hand_over(self._stop.set, last=True)

    def close(self, *, interrupted: bool = False) -> None:
        """Waits for the end, unless this thread is one that the closing needs."""
        self._interrupted |= interrupted
        self.begin_closing()
        if threading.current_thread() is not self._thread and not _is_in_a_signal_handler():
            self._thread.join()
            _running.pop(self, None)
            if self._failures:
                raise self._failures.pop(0)

    def _hand_over(self, callback: Callable[[], object], *, last: bool = False) -> bool:
        with self._accepting:
            if self._stopping:
                return False
            self._loop.call_soon_threadsafe(callback)
            self._stopping = last
        return True

    def _main(self) -> None:
        self._loop.run(self._serve())
        try:
            self._resources.close()
        except Exception as failure:
            self._failures.append(failure)
        if not self._failures:
            _running.pop(self, None)

    async def _serve(self) -> None:
        session = self.session = self._log._live()
        self.inbox = session.outbox.inbox
        self.shortcut = Shortcut(session.servers, session.outbox)
        self.listening = Listening(session.servers)
        self._started.finish()
        await self._stop.wait()
        try:
            await self._log.close(interrupted=self._interrupted)
        except Exception as failure:
            self._failures.append(failure)
        self.shortcut.close()
        self.listening.close()
        if calls := self._loop.other_tasks():
            await asyncio.wait(calls)  # each ends now, and tells its caller what became of it


def _is_in_a_signal_handler() -> bool:
    """Whether a frame below holds the inbox or the producer, which the loop would wait for in vain."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__") not in (inbox.__name__, shortcut.__name__):
        frame = frame.f_back
    return frame is not None


_running: dict[Engine, None] = {}  # and those that ended with a failure that nobody has been told of


def _finish_all(finish: Callable[[Engine], None]) -> None:
    for engine in list(_running):
        try:
            finish(engine)
        except Exception as failure:
            logger.error("a client that was left open failed as its process ended: %s", failure)


@cache
def _flush_when_child_ends(pid: int) -> None:
    """A child of multiprocessing may skip atexit. Its other threads may go on, so nothing is closed."""
    if "multiprocessing" in sys.modules:
        from multiprocessing import parent_process, util

        def arrange(finish_all: Callable[..., None]) -> None:
            util.Finalize(None, finish_all, (Engine.flush,), exitpriority=-1)

        if parent_process():
            arrange(_finish_all)
        else:  # it may be a child that is still importing, and will drop its finalizers as it starts
            util.register_after_fork(_finish_all, arrange)


atexit.register(_finish_all, Engine.close)
os.register_at_fork(after_in_child=_running.clear)
