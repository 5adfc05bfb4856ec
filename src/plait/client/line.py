"""A plain socket to one server, for a caller that would rather wait itself than go through the event loop."""

import select
import ssl
import time
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from plait.client.servers import Servers
from plait.errors import Error
from plait.runtime.system import SystemRuntime
from plait.transport.link import Link
from plait.wire import native
from plait.wire.frames import FrameSplitter
from plait.wire.messages import Ping, Request

PATIENCE_SECONDS = 1.0
_RECEIVE_BYTES = 16 << 10
_RETRY_SECONDS = 10.0

_failed_at: WeakKeyDictionary[Link, float] = WeakKeyDictionary()


class Line:
    """It goes where one of the loop's links does, and is trusted as long as that."""

    def __init__(self, servers: Servers, link: Link, patience: float) -> None:
        runtime = servers.runtime
        assert isinstance(runtime, SystemRuntime)
        self._link = link
        self._socket = runtime.connect_blocking(*link.address, patience)
        if not isinstance(self._socket, ssl.SSLSocket):  # that may be readable before a whole record has come
            self._socket.setblocking(True)
        self._readable = select.poll()
        self._readable.register(self._socket, select.POLLIN)
        self._splitter = FrameSplitter()
        steps, reply = servers.credentials.steps(link.address, runtime), None
        try:
            with suppress(StopIteration):
                while True:
                    reply = self.exchange(steps.send(reply), patience)
            self.exchange(Ping(), patience)  # a server without room hangs up
        except BaseException:
            self.close()
            raise

    def is_good_for(self, link: Link | None) -> bool:
        """If there is anything to read, the server has hung up."""
        return link is self._link and not self._readable.poll(0)

    def exchange(self, request: Request[Any], patience: float = PATIENCE_SECONDS) -> object:
        """If it raises, the line must be closed."""
        self._socket.sendall(native.encode_request(0, request))
        while self._readable.poll(patience * 1000) and (data := self._socket.recv(_RECEIVE_BYTES)):
            if frames := self._splitter.feed(data):
                return native.decode_reply(request, frames[0])
        raise ConnectionError

    def close(self) -> None:
        self._socket.close()


def open_line(servers: Servers, link: Link, patience: float = PATIENCE_SECONDS) -> Line | None:
    """None if the server will not have one. It is then left alone for a while."""
    if link in _failed_at and time.monotonic() < _failed_at[link] + _RETRY_SECONDS:
        return None
    try:
        return Line(servers, link, patience)
    except (OSError, Error):
        _failed_at[link] = time.monotonic()
        return None
