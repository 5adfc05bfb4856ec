"""A lone blocking append, made on the caller's own thread.

Two hand-overs between threads would cost as much as the server's sync. So when the producer is idle,
the caller borrows it and drives it over a plain socket. At any hitch, the event loop takes over.
"""

import select
import ssl
from contextlib import suppress
from typing import Any

from plait.client.delivery import Delivery
from plait.client.outbox import Outbox
from plait.client.servers import Servers
from plait.client.slices import Slice
from plait.errors import Error
from plait.runtime.system import SystemRuntime
from plait.transport.link import Link
from plait.wire import native
from plait.wire.address import Address
from plait.wire.frames import FrameSplitter
from plait.wire.messages import Request

MAX_SHORTCUT_BYTES = 32 << 10  # so that it fits the socket's buffer
MAX_FLIGHTS = 2  # a lookup and an append
PATIENCE_SECONDS = 1
_RECEIVE_BYTES = 16 << 10


class _Line:
    """A plain socket to one server."""

    def __init__(self, servers: Servers, address: Address) -> None:
        runtime = servers.runtime
        assert isinstance(runtime, SystemRuntime)
        self.socket = runtime.connect_blocking(*address, PATIENCE_SECONDS)
        if not isinstance(self.socket, ssl.SSLSocket):  # that may be readable before a whole record has come
            self.socket.setblocking(True)
        self.readable = select.poll()
        self.readable.register(self.socket, select.POLLIN)
        self._splitter = FrameSplitter()
        steps, reply = servers.credentials.steps(address, runtime), None
        try:
            while True:
                reply = self.exchange(steps.send(reply))
        except StopIteration:
            pass
        except BaseException:
            self.socket.close()
            raise

    def exchange(self, request: Request[Any]) -> object:
        self.socket.sendall(native.encode_request(0, request))
        while self.readable.poll(PATIENCE_SECONDS * 1000) and (data := self.socket.recv(_RECEIVE_BYTES)):
            if frames := self._splitter.feed(data):
                return native.decode_reply(request, frames[0])
        raise ConnectionError


class Shortcut:
    def __init__(self, servers: Servers, outbox: Outbox) -> None:
        self._servers = servers
        self._channels = servers.channels
        self._outbox = outbox
        self._lines: dict[str, tuple[Link, _Line]] = {}  # each is trusted as long as the loop's own link

    def take(self, piece: Slice, delivery: Delivery) -> bool:
        """Whether the record is now done or under way. If not, put it in the inbox."""
        outbox = self._outbox
        if piece.size > MAX_SHORTCUT_BYTES or outbox.inbox.closed:
            return False
        try:
            if not outbox.take_baton(delivery):
                return False
            taken = not outbox.inbox.slices
            if taken:
                self._drive(piece, delivery)
            outbox.pass_baton()
        except BaseException:
            if outbox.holds_baton(delivery):  # Ctrl-C; the producer held this record alone, so start afresh
                self.close()
                outbox.producer = outbox.new_producer()
                outbox.pass_baton()
            outbox.wake()
            raise
        return taken

    def close(self) -> None:
        for server in list(self._lines):
            self._hang_up(server)

    def _drive(self, piece: Slice, delivery: Delivery) -> None:
        producer = self._outbox.producer
        producer.submit((piece,))
        for _ in range(MAX_FLIGHTS):
            if delivery.done() or not (flight := producer.next_flight(self._linked)):
                return
            try:
                reply = self._lines[flight.server][1].exchange(flight.request)
            except (OSError, Error):
                self._hang_up(flight.server)
                producer.disconnected(flight.server)
                return
            flight.land(reply)

    def _linked(self, server: str) -> bool:
        link = channel.link if (channel := self._channels.get(server)) else None
        if known := self._lines.get(server):
            if known[0] is link and not known[1].readable.poll(0):
                return True
            self._hang_up(server)  # the server has
        elif link:
            with suppress(OSError, Error):
                self._lines[server] = (link, _Line(self._servers, link.address))
        return server in self._lines

    def _hang_up(self, server: str) -> None:
        self._lines.pop(server)[1].socket.close()
