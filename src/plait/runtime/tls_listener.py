"""Takes new connections through their handshake, for a server that has a certificate.

One that does not begin with TLS is passed on as it is, so that its client can be told.
"""

import asyncio
import logging
import ssl
from collections.abc import Callable
from typing import cast

from plait.runtime.seams import reason_of
from plait.runtime.tls_stream import TlsStream

HANDSHAKE_SECONDS = 10.0
MAX_HANDSHAKES = 500  # past this, the oldest gives way
TLS_FIRST_BYTE = b"\x16"

logger = logging.getLogger("plait.strangers")


class Handshakes:
    def __init__(self, accept: Callable[[], asyncio.Protocol], context: Callable[[], ssl.SSLContext]) -> None:
        self.accept = accept
        self.context = context
        self.open: dict[_Newcomer, None] = {}  # the oldest first

    def begin(self) -> asyncio.Protocol:
        return _Newcomer(self)

    def close(self) -> None:
        for newcomer in list(self.open):
            newcomer.dismiss()


class _Newcomer(asyncio.Protocol):
    def __init__(self, shared: Handshakes) -> None:
        self._shared = shared

    def dismiss(self) -> None:
        self._leave()
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._host = (transport.get_extra_info("peername") or ["a client"])[0]
        self._deadline = asyncio.get_running_loop().call_later(HANDSHAKE_SECONDS, self.dismiss)
        if len(self._shared.open) >= MAX_HANDSHAKES:
            next(iter(self._shared.open)).dismiss()
        self._shared.open[self] = None

    def data_received(self, data: bytes) -> None:
        protocol: asyncio.Protocol
        if data.startswith(TLS_FIRST_BYTE):
            protocol = stream = TlsStream(self._shared.context(), self._accept)
            stream.handshake.add_done_callback(self._shaken)
        else:
            protocol = self._accept()
        self._transport.set_protocol(protocol)
        protocol.connection_made(self._transport)
        protocol.data_received(data)

    def connection_lost(self, error: Exception | None) -> None:
        self._leave()

    def _accept(self) -> asyncio.Protocol:
        self._leave()
        return self._shared.accept()

    def _shaken(self, handshake: asyncio.Future[OSError | None]) -> None:
        if failure := handshake.result():
            reason = reason_of(failure) if self in self._shared.open else "it took too long"
            logger.warning("no TLS handshake with %s: %s", self._host, reason)
            self._leave()

    def _leave(self) -> None:
        self._deadline.cancel()
        self._shared.open.pop(self, None)
