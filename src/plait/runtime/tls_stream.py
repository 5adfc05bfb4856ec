"""TLS over a plain transport, which keeps the only buffer of what is unsent.

The event loops' own TLS will not do. It leaves that buffer out of `get_write_buffer_size` and of
`pause_writing`, and each connection keeps the memory of its largest message for life.
"""

import asyncio
import ssl
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, cast

from plait.runtime.seams import Buffer

RECORD_BYTES = 16 << 10  # the most that TLS puts in one
SLICE_BYTES = 64 << 10  # OpenSSL's buffers never shrink, so they get this much at a time


class TlsStream(asyncio.Protocol, asyncio.Transport):
    """The protocol of a plain transport, and after the handshake the transport of what `accept` gives.

    With a `host` it is the client's side. `handshake` gets the reason if that fails, or else None.
    """

    def __init__(
        self, context: ssl.SSLContext, accept: Callable[[], asyncio.Protocol], host: str | None = None
    ) -> None:
        super().__init__()
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, host is None, host)
        self._accept = accept
        self._protocol = asyncio.Protocol()
        self.handshake: asyncio.Future[OSError | None] = asyncio.get_running_loop().create_future()

    # From the plain transport

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._plain = cast(asyncio.Transport, transport)
        self._shake_hands()

    def data_received(self, data: bytes) -> None:
        records: list[bytes] = []
        going = True
        for piece in _slices(data):
            self._incoming.write(piece)
            if not self.handshake.done():
                self._shake_hands()
            if self.is_closing():
                return
            if not (going := self._decrypt(records)):
                break
        if records:
            self._protocol.data_received(b"".join(records))
        if not going:
            self.close()

    def pause_writing(self) -> None:
        self._protocol.pause_writing()

    def resume_writing(self) -> None:
        self._protocol.resume_writing()

    def connection_lost(self, error: Exception | None) -> None:
        if not self.handshake.done():
            self.handshake.set_result(ConnectionResetError("it hung up"))
        protocol, self._protocol = self._protocol, asyncio.Protocol()
        protocol.connection_lost(error)

    # From the protocol

    def write(self, data: Buffer) -> None:
        sealed = []
        try:
            for piece in _slices(data):
                self._tls.write(piece)
                sealed.append(self._outgoing.read())
        except ssl.SSLError:
            self.abort()
        else:
            self._plain.writelines(sealed)

    def writelines(self, pieces: Iterable[Buffer]) -> None:
        self.write(b"".join(pieces))

    def close(self) -> None:
        if not self.is_closing():
            with suppress(ssl.SSLError):  # it says farewell, and does not wait for the answer
                self._tls.unwrap()
            self._plain.write(self._outgoing.read())
            self._plain.close()

    def abort(self) -> None:
        self._plain.abort()

    def is_closing(self) -> bool:
        return self._plain.is_closing()

    def pause_reading(self) -> None:
        self._plain.pause_reading()

    def resume_reading(self) -> None:
        self._plain.resume_reading()

    def get_write_buffer_size(self) -> int:
        return self._plain.get_write_buffer_size()

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        if name == "peercert":
            return self._tls.getpeercert()
        return self._tls if name == "ssl_object" else self._plain.get_extra_info(name, default)

    # Inside

    def _shake_hands(self) -> None:
        try:
            self._tls.do_handshake()
        except ssl.SSLWantReadError:
            self._plain.write(self._outgoing.read())
        except ssl.SSLError as error:
            self.handshake.set_result(error)
            self.close()
        else:
            self._plain.write(self._outgoing.read())
            self.handshake.set_result(None)
            self._protocol = self._accept()
            self._protocol.connection_made(self)

    def _decrypt(self, records: list[bytes]) -> bool:
        """Returns False once the other side has said farewell, or has sent what is not TLS."""
        try:
            while self._incoming.pending and self.handshake.done():
                if not (record := self._tls.read(RECORD_BYTES)):
                    return False
                records.append(record)
        except ssl.SSLError as error:
            return isinstance(error, ssl.SSLWantReadError)
        return True


def _slices(data: Buffer) -> Iterator[memoryview]:
    view = memoryview(data)
    return (view[at : at + SLICE_BYTES] for at in range(0, len(view), SLICE_BYTES))
