"""/healthz and /readyz, for supervisors and load balancers."""

import asyncio
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any

from plait.log.log import Log
from plait.server.local import check_exposure
from plait.server.server import cannot_listen
from plait.wire.address import Address

LOOP_PATIENCE_SECONDS = 2.0
CLIENT_PATIENCE_SECONDS = 5.0
STOP_POLL_SECONDS = 0.1


class HealthServer(ThreadingTCPServer):
    """It has threads of its own, so it answers during recovery and when the server's loop is stuck."""

    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, address: Address, insecure: bool) -> None:
        check_exposure(address, insecure)
        self.address_family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        try:
            super().__init__(address, _Handler)
        except OSError as error:
            raise cannot_listen(address, error) from None
        self.address = Address(address.host, self.server_address[1])
        self.obstacle: Callable[[], str | None] = lambda: "the server is starting"
        threading.Thread(target=self.serve_forever, args=(STOP_POLL_SECONDS,), daemon=True).start()

    def watch(self, log: Log) -> None:
        """Call it on the server's loop, which alone may touch the log."""
        loop = asyncio.get_running_loop()

        async def ask() -> str | None:
            problem = log.obstacle()
            return problem.message if problem else None

        def obstacle() -> str | None:
            try:
                return asyncio.run_coroutine_threadsafe(ask(), loop).result(LOOP_PATIENCE_SECONDS)
            except (TimeoutError, RuntimeError):  # the loop is stuck, or closed
                return "the server does not answer"

        self.obstacle = obstacle

    def close(self) -> None:
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: HealthServer
    timeout = CLIENT_PATIENCE_SECONDS

    def handle(self) -> None:
        with suppress(ConnectionError):  # probes hang up early
            super().handle()

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if path not in ("/healthz", "/readyz"):
            self._reply(HTTPStatus.NOT_FOUND, "try /healthz or /readyz")
        elif path == "/readyz" and (obstacle := self.server.obstacle()):
            self._reply(HTTPStatus.SERVICE_UNAVAILABLE, obstacle)
        else:
            self._reply(HTTPStatus.OK, "ok")

    do_HEAD = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        """A line for each probe would drown the server's log."""

    def _reply(self, status: HTTPStatus, text: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "text/plain; charset=utf-8")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(f"{text}\n".encode())
