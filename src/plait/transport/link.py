"""One connection to a server."""

import asyncio
from collections.abc import Callable
from typing import Any, cast

from plait.errors import Error
from plait.runtime.seams import Buffer
from plait.wire import native
from plait.wire.address import Address
from plait.wire.frames import FrameSplitter
from plait.wire.messages import Call, Ping

_CORRELATION_MODULUS = 1 << 31


class Link(asyncio.Protocol):
    """Once it is `lost`, no more replies come. It pings a silent server, and drops one that stays silent."""

    def __init__(self, address: Address, patience_seconds: Callable[[], float]) -> None:
        self.address = address
        self._patience_seconds = patience_seconds
        self._loop = asyncio.get_running_loop()
        self._splitter = FrameSplitter()
        self._waiting: dict[int, tuple[Call[Any], Callable[[Any], None]]] = {}
        self._correlation = 0
        self._silent_checks = 0
        self._written_bytes = self._sent_bytes = 0
        self.lost: str | None = None  # the reason
        self.on_lost: dict[Callable[[], object], None] = {}

    def send(self, request: Call[Any], land: Callable[[Any], None]) -> None:
        """`land` is called with the reply, or the error that refuses the request."""
        self._correlation = (self._correlation + 1) % _CORRELATION_MODULUS
        self.tell(native.encode_request(self._correlation, request))
        self._waiting[self._correlation] = (request, land)

    def tell(self, *pieces: Buffer) -> None:
        """Send an encoded request that has no reply."""
        if not self._transport.is_closing():
            self._written_bytes += sum(map(len, pieces))
            self._transport.writelines(pieces)

    def drop(self, reason: str) -> None:
        if self.lost is None:
            self.lost = reason
            self._check.cancel()
            self._transport.abort()
            self._waiting.clear()
            for callback in list(self.on_lost):
                callback()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._check = self._loop.call_later(self._patience_seconds(), self._check_silence)

    def data_received(self, data: bytes) -> None:
        self._silent_checks = 0
        try:
            for frame in self._splitter.feed(data):
                if waiting := self._waiting.pop(native.correlation_of(frame), None):
                    request, land = waiting
                    land(native.decode_reply(request, frame))
        except Error:
            self.drop("it does not speak Plait's protocol")

    def connection_lost(self, error: Exception | None) -> None:
        self.drop("it closed the connection")

    def _check_silence(self) -> None:
        # Checks are counted, not seconds, so that a pause of this process is not blamed on the server.
        self._check = self._loop.call_later(self._patience_seconds(), self._check_silence)
        unsent = self._transport.get_write_buffer_size()
        sent, self._sent_bytes = self._sent_bytes, self._written_bytes - unsent
        uploading = unsent and sent < self._sent_bytes  # over a slow network, that can take a while
        self._silent_checks = self._silent_checks + 1 if (self._waiting or unsent) and not uploading else 0
        if self._silent_checks == 2:
            self.send(Ping(), lambda _: None)
        elif self._silent_checks == 4:
            self.drop("it has stopped answering")
