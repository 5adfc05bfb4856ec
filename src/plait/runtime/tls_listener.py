"""Accepts connections for a server that has a certificate.

asyncio's own server keeps one context for life, counts no handshakes, and hides why they fail. This one
also passes on a connection that does not begin with TLS, so that its client can be told.
"""

import asyncio
import logging
import socket
import ssl
from collections.abc import Callable

from plait.runtime.seams import reason_of

HANDSHAKE_SECONDS = 10.0
MAX_HANDSHAKES = 500  # past this, the oldest gives way
ACCEPT_PAUSE_SECONDS = 0.1
_TLS_FIRST_BYTE = b"\x16"

logger = logging.getLogger("plait.strangers")


class TlsListener:
    def __init__(
        self,
        sockets: list[socket.socket],
        accept: Callable[[], asyncio.Protocol],
        context: Callable[[], ssl.SSLContext],
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._sockets = sockets
        self._accept = accept
        self._context = context
        self._handshakes: dict[asyncio.Task[None], socket.socket] = {}
        self.port: int = sockets[0].getsockname()[1]
        for listening in sockets:
            listening.setblocking(False)
            self._watch(listening)

    def close(self) -> None:
        for listening in self._sockets:
            self._loop.remove_reader(listening)
            listening.close()
        for task in self._handshakes:
            task.cancel()

    def _watch(self, listening: socket.socket) -> None:
        if listening.fileno() >= 0:
            self._loop.add_reader(listening, self._take, listening)

    def _take(self, listening: socket.socket) -> None:
        try:
            accepted, peer = listening.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:  # out of descriptors, most likely
            logger.warning("cannot accept a connection: %s", reason_of(error))
            self._loop.remove_reader(listening)
            self._loop.call_later(ACCEPT_PAUSE_SECONDS, self._watch, listening)
            return
        if len(self._handshakes) >= MAX_HANDSHAKES:
            next(iter(self._handshakes)).cancel()
        task = self._loop.create_task(self._shake_hands(accepted, peer[0]))
        self._handshakes[task] = accepted
        task.add_done_callback(self._ended)

    async def _shake_hands(self, accepted: socket.socket, host: str) -> None:
        try:
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                accepted.setblocking(False)
                accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                if first := await self._peek(accepted):
                    context = self._context() if first == _TLS_FIRST_BYTE else None
                    await self._loop.connect_accepted_socket(self._accept, accepted, ssl=context)
                    del self._handshakes[asyncio.current_task()]  # type: ignore[arg-type]
        except OSError as error:
            logger.warning("no TLS handshake with %s: %s", host, reason_of(error))

    async def _peek(self, accepted: socket.socket) -> bytes:
        readable = asyncio.Event()
        self._loop.add_reader(accepted, readable.set)
        try:
            await readable.wait()
        finally:
            self._loop.remove_reader(accepted)
        return accepted.recv(1, socket.MSG_PEEK)

    def _ended(self, task: asyncio.Task[None]) -> None:
        if failed := self._handshakes.pop(task, None):
            failed.close()
