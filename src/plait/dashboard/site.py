"""Which path gives what, and to whom."""

import asyncio
from collections.abc import Collection
from contextlib import suppress
from functools import cache
from http import HTTPStatus
from importlib.resources import files
from ipaddress import ip_address
from urllib.parse import urlsplit

import msgspec

from plait.client.aio import AsyncLog
from plait.dashboard import metrics, records
from plait.dashboard.access import Access
from plait.dashboard.messages import Refusal, Request, Response
from plait.dashboard.reports import REPORTS
from plait.errors import Denied, Error, Invalid, NotFound

MAX_BROWSERS = 2  # reads of records at a time, since each holds pages in memory

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_STATUSES = {Denied: HTTPStatus.FORBIDDEN, NotFound: HTTPStatus.NOT_FOUND, Invalid: HTTPStatus.BAD_REQUEST}


class Site:
    def __init__(self, access: Access, names: Collection[str]) -> None:
        self._access = access
        self._browsing = asyncio.Semaphore(MAX_BROWSERS)
        self._names = {"localhost", *(name.lower().rstrip(".") for name in names)}

    async def handle(self, request: Request) -> Response:
        self._check_host(request.headers.get("host", ""))
        try:
            return await self._answer(request, await self._access.client_for(request))
        except Error as error:
            statuses = (status for kind, status in _STATUSES.items() if isinstance(error, kind))
            raise Refusal(next(statuses, HTTPStatus.SERVICE_UNAVAILABLE), str(error)) from None

    async def close(self) -> None:
        await self._access.close()

    async def _answer(self, request: Request, log: AsyncLog) -> Response:
        match request.path.split("/"):
            case ["", "metrics"]:
                return await metrics.scrape(log, self._access.server)
            case ["", "api", _] if request.headers.get("sec-fetch-site", "none") not in (
                "none",
                "same-origin",
            ):
                raise Refusal(HTTPStatus.FORBIDDEN, "only the dashboard's own page may ask this")
            case ["", "api", "records"]:
                async with self._browsing:
                    return _json(await records.browse(log, _query(request)))
            case ["", "api", name] if name in REPORTS:
                return _json(await REPORTS[name](log))
            case ["", name] if file := _files().get(name or "index.html"):
                return file
        raise Refusal(HTTPStatus.NOT_FOUND, "try /, /metrics, /healthz or /readyz")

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


def _query(request: Request) -> records.Query:
    try:
        return msgspec.convert(request.query, records.Query, strict=False)
    except msgspec.ValidationError as error:
        raise Invalid(f"the query is not understood: {error}") from None


def _json(report: object) -> Response:
    return Response(msgspec.json.encode(report), "application/json")


@cache
def _files() -> dict[str, Response]:
    return {
        file.name: Response(file.read_bytes(), f"{kind}; charset=utf-8")
        for file in (files("plait.dashboard") / "static").iterdir()
        if (kind := _TYPES.get(file.name.rpartition(".")[2]))
    }
