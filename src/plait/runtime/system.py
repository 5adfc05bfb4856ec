"""The real network, clock and randomness."""

import asyncio
import gc
import socket
import ssl
import sys
import time
from collections.abc import Callable
from random import SystemRandom
from typing import Any

from plait.runtime.seams import HungUpOnTls, Listener
from plait.runtime.tls_listener import Handshakes
from plait.runtime.tls_stream import TlsStream

LISTEN_BACKLOG = 1024
IDLE_SECONDS, PROBE_SECONDS, PROBES = 30, 10, 6
REUSED_BUFFER_BYTES = 16 << 20
FULL_COLLECTION_SHARE = 0.01  # of the time
_OLDEST_GENERATION = 2
_NEVER = 1 << 30

# Asked for each connection, so that a new certificate needs no restart.
Contexts = Callable[[], ssl.SSLContext]


def is_socket_path(host: str) -> bool:
    """A server inside a process listens on a private Unix socket, whose path stands for the host."""
    return host.startswith("/")


def keep_freed_memory() -> None:
    """glibc gives large buffers back to the kernel, and each reuse then faults on every page.

    Once a block of this size has been freed, it keeps smaller ones for reuse. The block is never touched.
    """
    bytes(REUSED_BUFFER_BYTES)


def ration_full_collections() -> None:
    """For a process of our own. A full garbage collection stops it for as long as its heap is large.

    Wide requests would set one off several times a second, though they leave no garbage.
    """
    young, middle, full = gc.get_threshold()
    began = due = 0.0

    def watch(phase: str, info: dict[str, int]) -> None:
        nonlocal began, due
        if info["generation"] != _OLDEST_GENERATION:
            if time.monotonic() >= due:
                gc.set_threshold(young, middle, full)
        elif phase == "start":
            began = time.thread_time()  # or a pause of the process would put the next off a hundredfold
        else:
            due = time.monotonic() + (time.thread_time() - began) / FULL_COLLECTION_SHARE
            gc.set_threshold(young, middle, _NEVER)

    gc.freeze()  # what is imported stays for good
    gc.callbacks.append(watch)


class SystemRuntime:
    """With contexts, the connections that it makes or accepts use TLS."""

    random = SystemRandom()  # keeps no state, so a forked child cannot repeat its parent's ids

    def __init__(self, dialing: Contexts | None = None, accepting: Contexts | None = None) -> None:
        self._dialing = dialing
        self._accepting = accepting

    def now_ms(self) -> int:
        return time.time_ns() // 1_000_000

    async def listen(self, host: str, port: int, accept: Callable[[], asyncio.Protocol]) -> Listener:
        loop = asyncio.get_running_loop()
        if is_socket_path(host):
            return _Listener(await loop.create_unix_server(accept, host), 0)
        handshakes = Handshakes(accept, self._accepting) if self._accepting else None
        begin = handshakes.begin if handshakes else accept
        server = await loop.create_server(begin, host, port, backlog=LISTEN_BACKLOG)
        for listening in server.sockets:
            _probe_when_idle(listening)
        return _Listener(server, server.sockets[0].getsockname()[1], handshakes)

    async def connect(self, host: str, port: int, protocol: asyncio.Protocol) -> None:
        loop = asyncio.get_running_loop()
        if is_socket_path(host):
            await loop.create_unix_connection(lambda: protocol, host)
        elif self._dialing is None:
            await loop.create_connection(lambda: protocol, host, port)
        else:
            stream = TlsStream(self._dialing(), lambda: protocol, host)
            await loop.create_connection(lambda: stream, host, port)
            try:
                failure = await asyncio.shield(stream.handshake)
            except asyncio.CancelledError:
                stream.abort()
                raise
            if isinstance(failure, ConnectionResetError):
                raise HungUpOnTls
            if failure:
                raise failure

    def connect_blocking(self, host: str, port: int, timeout: float) -> socket.socket:
        if is_socket_path(host):
            connection = socket.socket(socket.AF_UNIX)
            connection.settimeout(timeout)
            connection.connect(host)
            return connection
        connection = socket.create_connection((host, port), timeout)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return self._dialing().wrap_socket(connection, server_hostname=host) if self._dialing else connection


def _probe_when_idle(listening: Any) -> None:
    """A peer whose machine has died, or that left during a partition, never closes its connection."""
    if sys.platform == "darwin":
        idle = socket.TCP_KEEPALIVE
    else:
        idle = socket.TCP_KEEPIDLE
    listening.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    listening.setsockopt(socket.IPPROTO_TCP, idle, IDLE_SECONDS)
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, PROBE_SECONDS)
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, PROBES)


class _Listener:
    def __init__(self, server: asyncio.Server, port: int, handshakes: Handshakes | None = None) -> None:
        self._handshakes = handshakes
        self.port = port
        self._server = server

    def close(self) -> None:
        self._server.close()
        if self._handshakes:
            self._handshakes.close()
