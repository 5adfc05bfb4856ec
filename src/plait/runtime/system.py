"""The real network, clock and randomness."""

import asyncio
import time
from collections.abc import Callable
from random import SystemRandom

from plait.runtime.seams import Listener

LISTEN_BACKLOG = 1024


class SystemRuntime:
    random = SystemRandom()  # keeps no state, so a forked child cannot repeat its parent's ids

    def now_ms(self) -> int:
        return time.time_ns() // 1_000_000

    async def listen(self, host: str, port: int, accept: Callable[[], asyncio.Protocol]) -> Listener:
        loop = asyncio.get_running_loop()
        return _Listener(await loop.create_server(accept, host, port, backlog=LISTEN_BACKLOG))

    async def connect(self, host: str, port: int, protocol: asyncio.Protocol) -> None:
        await asyncio.get_running_loop().create_connection(lambda: protocol, host, port)


class _Listener:
    def __init__(self, server: asyncio.Server) -> None:
        self.port: int = server.sockets[0].getsockname()[1]
        self._server = server

    def close(self) -> None:
        self._server.close()
