"""HTTP/1.1 on one connection, with the limits on what a client may send and how slowly."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from http import HTTPStatus
from ssl import SSLContext
from urllib.parse import parse_qsl

import h11

from plait.dashboard.messages import Handler, Refusal, Request, Response, text
from plait.runtime.tls_listener import TLS_FIRST_BYTE

MAX_REQUEST_BYTES = 16 << 10
CLIENT_PATIENCE_SECONDS = 10.0  # for a handshake, for a whole request, and for taking a whole response

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self';"
    " base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_ALWAYS = (
    ("Content-Security-Policy", _POLICY),
    ("X-Content-Type-Options", "nosniff"),
    ("Cross-Origin-Resource-Policy", "same-origin"),
    ("Referrer-Policy", "no-referrer"),
    ("Cache-Control", "no-store"),
)
_CLOSE = ("Connection", "close")

logger = logging.getLogger("plait")


async def converse(
    accepted: socket.socket,
    peer_host: str,
    tls: SSLContext | None,
    handle: Handler,
    waiting: dict[asyncio.Task[None], None],
) -> None:
    """Answer requests until the client leaves or is too slow. The task is in `waiting` on its turn."""
    task = asyncio.current_task()
    assert task

    @asynccontextmanager
    async def clients_turn() -> AsyncIterator[None]:
        waiting[task] = None
        try:
            async with asyncio.timeout(CLIENT_PATIENCE_SECONDS):
                yield
        finally:
            del waiting[task]

    loop, reader = asyncio.get_running_loop(), asyncio.StreamReader(MAX_REQUEST_BYTES)
    protocol = asyncio.StreamReaderProtocol(reader)
    with suppress(OSError):  # which a timeout and a failure of TLS are too
        async with clients_turn():
            if tls and await _peek(accepted) != TLS_FIRST_BYTE:
                tls, handle = None, _ask_for_https
            # From here on the loop owns the socket, and closes it.
            transport, _ = await loop.connect_accepted_socket(lambda: protocol, accepted, ssl=tls)
        try:
            writer = asyncio.StreamWriter(transport, protocol, reader, loop)
            await _answer_all(reader, writer, peer_host, handle, clients_turn)
            writer.close()
            async with clients_turn():
                await writer.wait_closed()
        finally:
            transport.abort()


async def _peek(accepted: socket.socket) -> bytes:
    """The client's first byte, which stays unread. If none comes, the socket is closed."""
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(accepted.fileno(), readable.set)
    try:
        try:
            await readable.wait()
        finally:
            loop.remove_reader(accepted.fileno())
        return accepted.recv(1, socket.MSG_PEEK)
    except BaseException:
        accepted.close()
        raise


async def _ask_for_https(_: Request) -> Response:
    raise Refusal(HTTPStatus.BAD_REQUEST, "this port takes only TLS; use https:// in its address", _CLOSE)


async def _answer_all(
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
    peer_host: str,
    handle: Handler,
    clients_turn: Callable[[], AbstractAsyncContextManager[None]],
) -> None:
    http = h11.Connection(h11.SERVER, MAX_REQUEST_BYTES)
    while True:
        head = None
        try:
            async with clients_turn():
                head = await _receive(http, reader)
            if head is None:
                return
            response = await _respond(handle, _parse(http, head, peer_host))
        except h11.RemoteProtocolError as error:
            status = HTTPStatus(error.error_status_hint)
            response = text(status.phrase.lower(), status)._replace(headers=(_CLOSE,))
        except Refusal as refusal:
            response = refusal.response
        writer.write(_encode(http, response, with_body=not head or head.method != b"HEAD"))
        async with clients_turn():
            await writer.drain()
        if http.our_state is not h11.DONE or http.their_state is not h11.DONE:
            return
        http.start_next_cycle()


async def _receive(http: h11.Connection, reader: asyncio.StreamReader) -> h11.Request | None:
    room = MAX_REQUEST_BYTES + 1 - len(http.trailing_data[0])
    while (event := http.next_event()) is h11.NEED_DATA:
        data = await reader.read(room)
        room -= len(data)
        http.receive_data(data)
    return event if isinstance(event, h11.Request) else None


def _parse(http: h11.Connection, head: h11.Request, peer_host: str) -> Request:
    if head.method not in (b"GET", b"HEAD"):
        raise Refusal(HTTPStatus.METHOD_NOT_ALLOWED, "this port is read-only", ("Allow", "GET, HEAD"), _CLOSE)
    if not isinstance(http.next_event(), h11.EndOfMessage):
        raise Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, "a request may have no body", _CLOSE)
    path, _, query = head.target.decode().partition("?")
    headers = {name.decode(): value.decode("latin-1") for name, value in head.headers}
    return Request(path, dict(parse_qsl(query)), headers, peer_host)


async def _respond(handle: Handler, request: Request) -> Response:
    try:
        return await handle(request)
    except Refusal:
        raise
    except Exception:
        logger.exception("an HTTP request for %r met a bug in Plait", request.path)
        return text("a bug in Plait; see the server's log", HTTPStatus.INTERNAL_SERVER_ERROR)


def _encode(http: h11.Connection, response: Response, *, with_body: bool) -> bytes:
    body, status = response.body, response.status
    headers = [("Content-Type", response.content_type), ("Content-Length", str(len(body)))]
    head = h11.Response(
        status_code=status, reason=status.phrase, headers=[*headers, *_ALWAYS, *response.headers]
    )
    events = (head, h11.Data(body if with_body else b""), h11.EndOfMessage())
    return b"".join(http.send(event) or b"" for event in events)
