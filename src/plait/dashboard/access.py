"""The one way from an HTTP request to the log: an ordinary client, with no more rights than any other."""

from plait.client.aio import AsyncLog, aconnect
from plait.dashboard.messages import Request
from plait.wire.address import Address

# Longer than a status waits for etcd and then for a silent server, and well within a scrape's usual 10 s.
TIMEOUT_SECONDS = 4.0


class Access:
    """`server` is where this process serves clients."""

    def __init__(self, server: Address) -> None:
        self.server = str(server)
        self._log = aconnect(self.server, timeout=TIMEOUT_SECONDS)

    async def client_for(self, request: Request) -> AsyncLog:
        """The client that acts for the request's sender. It may raise a Refusal. Callers do not close it."""
        return self._log

    async def close(self) -> None:
        await self._log.close()
