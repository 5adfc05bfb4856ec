"""The thread that runs the asyncio client for the blocking one."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

import uvloop

from plait.client.aio import AsyncLog
from plait.client.completion import Completion
from plait.client.session import Session
from plait.client.shortcut import Shortcut
from plait.runtime.system import keep_freed_memory
from plait.transport.channel import Closed

T = TypeVar("T")
Work = Callable[[], Coroutine[Any, Any, T]]


class _Call(Completion, Generic[T]):
    """Ctrl-C can leave the lock of a `concurrent.futures.Future` held, and then the loop would hang on it."""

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
        if self._task.cancelled():
            raise Closed
        return self._task.result()

    async def _run(self) -> T:
        return await self._work()

    def _ended(self, task: asyncio.Task[T]) -> None:
        if not task.cancelled():
            task.exception()  # an interrupted caller never asks
        self.finish()


class Engine:
    def __init__(self, log: AsyncLog) -> None:
        keep_freed_memory()
        self._log = log
        self._loop = uvloop.new_event_loop()
        self._stop = asyncio.Event()
        self._accepting = threading.Lock()  # held to hand work to the loop, and to end that
        self._stopped = False
        self._thread = threading.Thread(target=self._main, name="plait-client", daemon=True)
        self._thread.start()
        session = self.run(self._open_session)
        self._outbox = session.outbox
        self.inbox = session.outbox.inbox
        self.shortcut = Shortcut(session.servers, session.outbox)

    def run(self, work: Work[T]) -> T:
        """Wait for the work to be done on the loop. Ctrl-C cancels it."""
        if threading.current_thread() is self._thread:
            raise RuntimeError("a callback cannot make a blocking call: it would wait for its own thread")
        call = _Call(work)
        try:
            if not self._hand_over(call.start):
                raise Closed
            call.block()
        except BaseException:
            self._hand_over(call.cancel)
            raise
        return call.result()

    def close(self, *, interrupted: bool = False) -> None:
        if self._stopped:
            return
        if threading.current_thread() is self._thread:  # from a callback, or the garbage collector
            threading.Thread(target=self.close, name="plait-close").start()
            return
        try:
            self.run(lambda: self._log.close(interrupted=interrupted))
        finally:
            self._hand_over(self._stop.set, last=True)
            self._thread.join()
            if self._outbox.take_baton(self):  # or else another thread is using the socket
                self.shortcut.close()

    def _hand_over(self, callback: Callable[[], object], *, last: bool = False) -> bool:
        with self._accepting:
            if self._stopped:
                return False
            self._loop.call_soon_threadsafe(callback)
            self._stopped = last
        return True

    async def _open_session(self) -> Session:
        return self._log._live()

    def _main(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._stop.wait())
