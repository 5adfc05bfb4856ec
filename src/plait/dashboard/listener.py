"""Accepts connections on a thread of its own, so it answers during recovery and when the server is stuck."""

import asyncio
import socket
import threading
from collections.abc import Awaitable, Callable
from ssl import SSLContext

from plait.dashboard.messages import Handler
from plait.runtime.side_loop import SideLoop
from plait.server.server import cannot_listen
from plait.wire.address import Address

MAX_CONNECTIONS = 64
ACCEPT_RETRY_SECONDS = 0.1

# The tasks that serve connections, those that have waited longest for their client first.
Waiting = dict[asyncio.Task[None], None]


class Listener:
    """With `tls`, which is asked for each connection, it speaks HTTPS. `farewell` runs last."""

    def __init__(
        self,
        address: Address,
        handle: Handler,
        farewell: Callable[[], Awaitable[None]],
        tls: Callable[[], SSLContext] | None = None,
    ) -> None:
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        try:
            self._socket = socket.create_server(address, family=family)
        except OSError as error:
            raise cannot_listen(address, error) from None
        self._socket.setblocking(False)
        self.address = Address(address.host, self._socket.getsockname()[1])
        self.tls = tls
        self._handle = handle
        self._farewell = farewell
        self._open: set[asyncio.Task[None]] = set()
        self._waiting: Waiting = {}
        self._stop = asyncio.Event()
        self._loop = SideLoop()
        self._thread = threading.Thread(target=self._run, name="plait-http", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()

    def _run(self) -> None:
        with self._socket:
            self._loop.run(self._serve())

    async def _serve(self) -> None:
        accepting = asyncio.create_task(self._accept())
        await self._stop.wait()
        tasks = [accepting, *self._open]
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        await self._farewell()

    async def _accept(self) -> None:
        while True:
            try:
                connection, peer = await asyncio.get_running_loop().sock_accept(self._socket)
            except OSError:  # such as too many open files
                await asyncio.sleep(ACCEPT_RETRY_SECONDS)
                continue
            if len(self._open) >= MAX_CONNECTIONS and not await self._make_room():
                connection.close()
                continue
            from plait.dashboard.exchange import converse

            tls = self.tls() if self.tls else None
            task = asyncio.create_task(converse(connection, peer[0], tls, self._handle, self._waiting))
            self._open.add(task)
            task.add_done_callback(self._open.remove)
            await asyncio.sleep(0)  # it takes charge of its socket before anything can cancel it

    async def _make_room(self) -> bool:
        """Idle and slow clients must not keep a probe out."""
        if oldest := next(iter(self._waiting), None):
            oldest.cancel()
            await asyncio.wait([oldest])
        return oldest is not None
