"""An HTTP request and its response, as the pages see them."""

from collections.abc import Awaitable, Callable, Mapping
from http import HTTPStatus
from typing import NamedTuple


class Request(NamedTuple):
    """A GET or a HEAD. The names of its headers are in lower case."""

    path: str
    query: Mapping[str, str]
    headers: Mapping[str, str]
    peer_host: str


class Response(NamedTuple):
    body: bytes
    content_type: str
    status: HTTPStatus = HTTPStatus.OK
    headers: tuple[tuple[str, str], ...] = ()


class Refusal(Exception):
    """Ends a request with this status, and a line that says why."""

    def __init__(self, status: HTTPStatus, reason: str, *headers: tuple[str, str]) -> None:
        super().__init__(reason)
        self.response = text(reason, status)._replace(headers=headers)


Handler = Callable[[Request], Awaitable[Response]]


def text(line: str, status: HTTPStatus = HTTPStatus.OK) -> Response:
    return Response(f"{line}\n".encode(errors="replace"), "text/plain; charset=utf-8", status)
