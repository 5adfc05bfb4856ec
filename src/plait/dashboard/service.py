"""The HTTP side of one server. It answers the probes itself, and passes the rest to the site."""

import asyncio
from collections.abc import Collection
from http import HTTPStatus
from typing import TYPE_CHECKING

from plait.dashboard.listener import Listener
from plait.dashboard.messages import Request, Response, text
from plait.log.log import Log
from plait.server.settings import Settings
from plait.wire.address import Address

if TYPE_CHECKING:
    from plait.dashboard.site import Site

LOOP_PATIENCE_SECONDS = 2.0
_STARTING = text("the server is starting", HTTPStatus.SERVICE_UNAVAILABLE)
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class HttpService:
    """`names` are those by which browsers may reach it, beside IP addresses and localhost."""

    def __init__(self, address: Address, settings: Settings, names: Collection[str] = ()) -> None:
        self._settings, tls = settings, settings.tls
        self._names = {address.host, *names}
        self._watched: tuple[Address, Log, asyncio.AbstractEventLoop] | None = None
        self._site: Site | None = None
        self.listener = Listener(
            address, self._handle, self._close_site, (lambda: tls().browsers) if tls else None
        )

    @property
    def url(self) -> str:
        return f"{'https' if self.listener.tls else 'http'}://{self.listener.address}"

    def watch(self, address: Address, log: Log) -> None:
        """Call it on the server's loop, once that listens on `address`."""
        own = address._replace(host=_LOOPBACK.get(address.host, address.host))
        self._watched = own, log, asyncio.get_running_loop()

    def close(self) -> None:
        self.listener.close()

    async def _handle(self, request: Request) -> Response:
        if request.path == "/healthz":
            return text("ok")
        if not self._watched:
            return _STARTING
        address, log, loop = self._watched
        if request.path == "/readyz":
            obstacle = await _obstacle(log, loop)
            return text(obstacle, HTTPStatus.SERVICE_UNAVAILABLE) if obstacle else text("ok")
        if not self._site:
            from plait.dashboard.access import Access
            from plait.dashboard.site import Site

            self._site = Site(Access(address, self._settings, log, loop), self._names)
        return await self._site.handle(request)

    async def _close_site(self) -> None:
        if self._site:
            await self._site.close()


async def _obstacle(log: Log, loop: asyncio.AbstractEventLoop) -> str | None:
    """Only the server's own loop may touch the log."""

    async def ask() -> str | None:
        problem = log.obstacle()
        return problem.message if problem else None

    if not loop.is_running():
        return "the server has stopped"
    try:
        async with asyncio.timeout(LOOP_PATIENCE_SECONDS):
            return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(ask(), loop))
    except (TimeoutError, RuntimeError):  # the loop is stuck, or has just closed
        return "the server does not answer"
