"""The thread that runs the asyncio client for the blocking one."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import CancelledError
from typing import Any, TypeVar

import uvloop

from plait.client.aio import AsyncLog
from plait.client.channel import Closed
from plait.client.session import Session
from plait.client.shortcut import Shortcut

T = TypeVar("T")


class Engine:
    def __init__(self, log: AsyncLog) -> None:
        self._log = log
        self._loop = uvloop.new_event_loop()
        self._stop = asyncio.Event()
        self._accepting = threading.Lock()  # held to hand work to the loop, and to end that
        self._stopped = False
        self._thread = threading.Thread(target=self._main, name="plait-client", daemon=True)
        self._thread.start()
        session = self.run(self._open_session())
        self.outbox = session.outbox
        self.shortcut = Shortcut(session.channel, session.outbox)

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Wait for the work to be done on the loop. Ctrl-C cancels it."""
        if threading.current_thread() is self._thread:
            work.close()
            raise RuntimeError("a callback cannot make a blocking call: it would wait for its own thread")
        with self._accepting:
            if self._stopped:
                work.close()
                raise Closed
            future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        except CancelledError:
            raise Closed from None
        except BaseException:
            future.cancel()
            raise

    def close(self, *, interrupted: bool = False) -> None:
        if self._stopped:
            return
        if threading.current_thread() is self._thread:  # from a callback, or the garbage collector
            threading.Thread(target=self.close, name="plait-close").start()
            return
        try:
            self.run(self._log.close(interrupted=interrupted))
        finally:
            with self._accepting:
                if not self._stopped:
                    self._stopped = True
                    self._loop.call_soon_threadsafe(self._stop.set)
            self._thread.join()
            if self.outbox.take_baton(self):  # or else another thread is using the socket
                self.shortcut.close()

    async def _open_session(self) -> Session:
        return self._log._live()

    def _main(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._stop.wait())
