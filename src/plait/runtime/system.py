"""The real network, clock and randomness."""

import asyncio
import socket
import time
from collections.abc import Callable
from random import SystemRandom

from plait.runtime.seams import Listener

LISTEN_BACKLOG = 1024
REUSED_BUFFER_BYTES = 16 << 20


def is_socket_path(host: str) -> bool:
    """A server inside a process listens on a private Unix socket, whose path stands for the host."""
    return host.startswith("/")


def keep_freed_memory() -> None:
    """glibc gives large buffers back to the kernel, and each reuse then faults on every page.

    Once a block of this size has been freed, it keeps smaller ones for reuse. The block is never touched.
    """
    bytes(REUSED_BUFFER_BYTES)


class SystemRuntime:
    random = SystemRandom()  # keeps no state, so a forked child cannot repeat its parent's ids

    def now_ms(self) -> int:
        return time.time_ns() // 1_000_000

    async def listen(self, host: str, port: int, accept: Callable[[], asyncio.Protocol]) -> Listener:
        loop = asyncio.get_running_loop()
        if is_socket_path(host):
            return _Listener(await loop.create_unix_server(accept, host), 0)
        server = await loop.create_server(accept, host, port, backlog=LISTEN_BACKLOG)
        return _Listener(server, server.sockets[0].getsockname()[1])

    async def connect(self, host: str, port: int, protocol: asyncio.Protocol) -> None:
        loop = asyncio.get_running_loop()
        if is_socket_path(host):
            await loop.create_unix_connection(lambda: protocol, host)
        else:
            await loop.create_connection(lambda: protocol, host, port)


def connect_blocking(host: str, port: int, timeout: float) -> socket.socket:
    if not is_socket_path(host):
        connection = socket.create_connection((host, port), timeout)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connection
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(timeout)
    connection.connect(host)
    return connection


class _Listener:
    def __init__(self, server: asyncio.Server, port: int) -> None:
        self.port = port
        self._server = server

    def close(self) -> None:
        self._server.close()
