"""Runs a server on this machine's disk and network: in the foreground, or in a thread."""

import asyncio
import ipaddress
import resource
import signal
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import uvloop

from plait.errors import Denied, Unavailable
from plait.runtime.disk import LocalDisk
from plait.runtime.side_loop import SideLoop
from plait.runtime.system import SystemRuntime, is_socket_path, keep_freed_memory, ration_full_collections
from plait.server.server import Ready, cannot_listen, serve
from plait.server.settings import Settings
from plait.wire.address import Address


def run_server(data: Path, settings: Settings, ready: Ready) -> None:
    """Serve until SIGINT or SIGTERM."""

    def stop_on_signals(stop: asyncio.Event) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)

    ration_full_collections()
    uvloop.run(_run(data, settings, ready, stop_on_signals))


class ServerThread:
    """A server inside this process. It is listening on `address` when the constructor returns."""

    def __init__(self, data: Path, settings: Settings) -> None:
        self._started: Future[Address] = Future()
        self._failure: Exception | None = None
        self._stop: Callable[[], object] = lambda: None
        self._thread = threading.Thread(
            target=self._main, args=(data, settings), name="plait-server", daemon=True
        )
        self._thread.start()
        self.address = self._started.result()

    def close(self) -> None:
        """Stop, and raise the failure that stopped the server earlier, if one did."""
        if self._thread.is_alive():  # it is not in a forked child
            with suppress(RuntimeError):  # its loop has just closed
                self._stop()
            self._thread.join()
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    def _main(self, data: Path, settings: Settings) -> None:
        def expose(stop: asyncio.Event) -> None:
            loop = asyncio.get_running_loop()
            self._stop = lambda: loop.call_soon_threadsafe(stop.set)

        try:
            SideLoop().run(_run(data, settings, lambda address, _: self._started.set_result(address), expose))
        except Exception as failure:
            if self._started.done():
                self._failure = failure
            else:
                self._started.set_exception(failure)


def check_exposure(address: Address, allowed: bool) -> None:
    if allowed or is_socket_path(address.host):
        return
    try:
        found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise cannot_listen(address, OSError(f"the host is not known ({error})")) from None
    if not all(ipaddress.ip_address(entry[4][0]).is_loopback for entry in found):
        raise Denied(
            f"refusing to listen on {address} without TLS and login: anyone who reaches it could read and"
            " delete everything; run `plait init`, use a loopback address, or pass --insecure"
        )


async def _run(
    data: Path, settings: Settings, ready: Ready, on_start: Callable[[asyncio.Event], None]
) -> None:
    check_exposure(settings.listen, settings.may_be_exposed)
    keep_freed_memory()
    open_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if open_files != resource.RLIM_INFINITY:
        settings = replace(settings, connections=min(settings.connections, open_files * 3 // 4))
    try:
        disk = LocalDisk(data)
    except OSError as error:
        raise Unavailable(f"cannot use {data} as a data directory: {error.strerror}", "replicas") from None
    with closing(disk):
        on_start(stop := asyncio.Event())
        await serve(settings, _runtime(settings), disk, ready, stop)


def _runtime(settings: Settings) -> SystemRuntime:
    if (tls := settings.tls) is None:
        return SystemRuntime()
    return SystemRuntime(lambda: tls().dialing, lambda: tls().accepting)
