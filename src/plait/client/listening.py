"""A blocking subscriber's wait for its next records, made on its own thread while they keep coming."""

from contextlib import suppress

from plait.client.line import PATIENCE_SECONDS, Line, open_line
from plait.client.servers import Servers
from plait.errors import Error
from plait.wire import messages as m

MAX_LINES = 4  # of one client; further subscribers wait on the loop


class Listening:
    def __init__(self, servers: Servers) -> None:
        self._servers = servers
        self._free: list[Line | None] = [None] * MAX_LINES  # a thread takes one out for each wait

    def page(self, request: m.Read, seconds: float) -> m.Page | None:
        """None at any hitch. The loop then asks again, and deals with the cause."""
        if not (link := self._servers.any.link):
            return None
        try:
            line = self._free.pop()
        except IndexError:
            return None
        reply, patience = None, min(seconds, PATIENCE_SECONDS)
        try:
            if line and not line.is_good_for(link):
                line.close()
                line = None
            if line := line or open_line(self._servers, link, patience):
                with suppress(OSError, Error):
                    reply = line.exchange(request, patience)
        finally:
            if line and reply is None:
                line.close()
                line = None
            self._free.append(line)
            if self._servers.any.closed:
                self.close()
        return reply if isinstance(reply, m.Page) else None

    def close(self) -> None:
        """Once the servers' channels are closed. A line that is in use is closed as it comes back."""
        with suppress(IndexError):
            while True:
                if line := self._free.pop():
                    line.close()
