"""Which path gives what, and to whom."""

from collections.abc import Collection
from contextlib import suppress
from http import HTTPStatus
from ipaddress import ip_address
from urllib.parse import urlsplit

from plait.dashboard import metrics
from plait.dashboard.access import Access
from plait.dashboard.messages import Refusal, Request, Response
from plait.errors import Denied, Error, Invalid, NotFound

_STATUSES = {Denied: HTTPStatus.FORBIDDEN, NotFound: HTTPStatus.NOT_FOUND, Invalid: HTTPStatus.BAD_REQUEST}


class Site:
    def __init__(self, access: Access, names: Collection[str]) -> None:
        self._access = access
        self._names = {"localhost", *(name.lower().rstrip(".") for name in names)}

    async def handle(self, request: Request) -> Response:
        self._check_host(request.headers.get("host", ""))
        try:
            log = await self._access.client_for(request)
            if request.path == "/metrics":
                return await metrics.scrape(log, self._access.server)
        except Error as error:
            statuses = (status for kind, status in _STATUSES.items() if isinstance(error, kind))
            raise Refusal(next(statuses, HTTPStatus.SERVICE_UNAVAILABLE), str(error)) from None
        raise Refusal(HTTPStatus.NOT_FOUND, "try /, /metrics, /healthz or /readyz")

    async def close(self) -> None:
        await self._access.close()

    def _check_host(self, header: str) -> None:
        """Another site's page can point its own name at this address, and a browser then lets it read."""
        with suppress(ValueError):
            host = (urlsplit(f"//{header}").hostname or "").rstrip(".")
            if host in self._names or ip_address(host):
                return
        raise Refusal(
            HTTPStatus.MISDIRECTED_REQUEST,
            f"this server is not known as {header!r:.300}; use its IP address, or --http-names",
        )
