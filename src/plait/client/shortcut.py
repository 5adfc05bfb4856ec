"""A lone blocking append, made on the caller's own thread.

Two hand-overs between threads would cost as much as the server's sync. So when the producer is idle,
the caller borrows it and drives it over a plain socket. At any hitch, the event loop takes over.
"""

import select
import socket

from plait.client.channel import Channel
from plait.client.delivery import Delivery
from plait.client.outbox import Outbox
from plait.errors import Error
from plait.runtime.system import connect_blocking
from plait.wire import native
from plait.wire.frames import FrameSplitter

MAX_SHORTCUT_BYTES = 32 << 10  # so that it fits the socket's buffer
PATIENCE_SECONDS = 1
_RECEIVE_BYTES = 16 << 10


class Shortcut:
    def __init__(self, channel: Channel, outbox: Outbox) -> None:
        self._channel = channel
        self._outbox = outbox
        self._socket: socket.socket | None = None
        self._readable = select.poll()
        self._splitter = FrameSplitter()

    def take(self, delivery: Delivery) -> bool:
        """Whether the delivery is now done or under way. If not, put it in the outbox."""
        outbox = self._outbox
        if delivery.size > MAX_SHORTCUT_BYTES or outbox.closed:
            return False
        try:
            if not outbox.take_baton(delivery):
                return False
            taken = not outbox.inbox and self._is_ready()
            if taken:
                self._drive(delivery)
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
        connection, self._socket = self._socket, None
        if connection:
            connection.close()

    def _is_ready(self) -> bool:
        if self._socket and self._readable.poll(0):  # the server has hung up
            self.close()
        link = self._channel.link
        if link and not self._socket:
            try:
                connection = connect_blocking(*link.address, PATIENCE_SECONDS)
            except OSError:
                return False
            connection.setblocking(True)
            self._readable = select.poll()
            self._readable.register(connection, select.POLLIN)
            self._splitter = FrameSplitter()
            self._socket = connection
        return link is not None

    def _drive(self, delivery: Delivery) -> None:
        assert self._socket
        producer = self._outbox.producer
        producer.submit((delivery,))
        try:
            while not delivery.done() and (flight := producer.next_flight()):
                self._socket.sendall(native.encode_request(0, flight.request))
                flight.land(native.decode_reply(flight.request, self._receive(self._socket)))
        except (OSError, Error):
            self.close()
            producer.disconnected()

    def _receive(self, connection: socket.socket) -> memoryview:
        while self._readable.poll(PATIENCE_SECONDS * 1000) and (data := connection.recv(_RECEIVE_BYTES)):
            if frames := self._splitter.feed(data):
                return frames[0]
        raise ConnectionError
