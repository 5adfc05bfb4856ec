"""A lone blocking append, made on the caller's own thread.

Two hand-overs between threads would cost as much as the server's sync. So when the producer is idle,
the caller borrows it and drives it over a plain socket. At any hitch, the event loop takes over.
"""

from plait.client.delivery import Delivery
from plait.client.line import Line, open_line
from plait.client.outbox import Outbox
from plait.client.servers import Servers
from plait.client.slices import Slice
from plait.errors import Error

MAX_SHORTCUT_BYTES = 32 << 10  # so that it fits the socket's buffer
MAX_FLIGHTS = 2  # a lookup and an append


class Shortcut:
    def __init__(self, servers: Servers, outbox: Outbox) -> None:
        self._servers = servers
        self._channels = servers.channels
        self._outbox = outbox
        self._lines: dict[str, Line] = {}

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
                reply = self._lines[flight.server].exchange(flight.request)
            except (OSError, Error):
                self._hang_up(flight.server)
                producer.disconnected(flight.server)
                return
            flight.land(reply)

    def _linked(self, server: str) -> bool:
        link = channel.link if (channel := self._channels.get(server)) else None
        if line := self._lines.get(server):
            if line.is_good_for(link):
                return True
            self._hang_up(server)
        elif link and (line := open_line(self._servers, link)):
            self._lines[server] = line
        return server in self._lines

    def _hang_up(self, server: str) -> None:
        self._lines.pop(server).close()
