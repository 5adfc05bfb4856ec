"""The HTTP port: its probes, its limits, and whom it answers."""

import asyncio
import socket
import sys
import time
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection
from types import SimpleNamespace

import pytest

import plait
from plait.cli import serve
from plait.cli.config import Config
from plait.cli.failures import Misuse
from plait.dashboard import exchange, listener, service
from plait.dashboard.messages import Response
from plait.dashboard.service import HttpService
from plait.server.settings import Settings
from plait.wire.address import Address
from plait.wire.messages import Problem
from tests.dashboard.web import get
from tests.servers import Server, wait_until

ANY_PORT = Address("127.0.0.1", 0)


@pytest.fixture
def http():
    with closing(HttpService(ANY_PORT, Settings(), ["Plait.example"])) as running:
        yield running


def send(address, data):
    """All that comes back before the server hangs up."""
    with socket.create_connection(address, 30) as connection:
        connection.sendall(data)
        received = b""
        with suppress(ConnectionError):
            while more := connection.recv(65536):
                received += more
        return received


def test_probes_answer_while_the_server_recovers_is_obstructed_or_is_stuck(http, monkeypatch):
    address = http.listener.address
    monkeypatch.setattr(service, "LOOP_PATIENCE_SECONDS", 0.3)
    assert get(address, "/healthz")[:2] == (200, "ok\n")
    assert get(address, "/readyz")[:2] == get(address, "/metrics")[:2] == (503, "the server is starting\n")

    async def run():
        http.watch(ANY_PORT, SimpleNamespace(obstacle=lambda: Problem("replicas", "the disk is full")))
        assert get(address, "/readyz")[:2] == (503, "the server does not answer\n")  # this blocks its loop
        assert get(address, "/healthz").status == 200
        monkeypatch.setattr(service, "LOOP_PATIENCE_SECONDS", 30)
        assert (await asyncio.to_thread(get, address, "/readyz"))[:2] == (503, "the disk is full\n")

    asyncio.run(run())
    assert get(address, "/readyz")[:2] == (503, "the server has stopped\n")


def test_only_known_hosts_get_more_than_the_probes(http):
    async def watch():
        http.watch(ANY_PORT, None)

    asyncio.run(watch())
    address = http.listener.address
    for host in ("localhost:1", "127.0.0.1", "[::1]:9", "plait.EXAMPLE.:80"):
        assert get(address, "/none", Host=host).status == 404
    for host in ("other.example", "127.0.0.1.other.example", "localhost.example:80", "[", ""):
        for path in ("/", "/metrics", "/api/records"):
            answer = get(address, path, Host=host)
            assert answer.status == 421 and "--http-names" in answer.text
        assert get(address, "/healthz", Host=host).status == 200


@pytest.mark.parametrize(
    ("request_", "status"),
    [
        (b"POST /healthz HTTP/1.1\r\nHost: x\r\n\r\n", 405),
        (b"GET /healthz HTTP/1.1\r\nHost: x\r\nContent-Length: 999999999\r\n\r\n", 413),
        (b"GET /" + b"x" * (exchange.MAX_REQUEST_BYTES - 4), 431),
        (b"GET /healthz HTTP/1.1\r\nHost: x\r\nHost: y\r\n\r\n", 400),
        (b"\x16\x03\x01\x02\x00", 400),
        (b"GET /healthz HTTP/1.0\r\n\r\n", 200),
    ],
    ids=lambda value: str(value)[:20],
)
def test_unusual_requests_get_an_answer_and_the_door(http, request_, status):
    assert send(http.listener.address, request_).startswith(b"HTTP/1.1 %d " % status)


def test_a_connection_serves_many_requests(http):
    with closing(HTTPConnection(str(http.listener.address))) as connection:
        for method, body in [("HEAD", b""), ("GET", b"ok\n")] * 2:
            connection.request(method, "/healthz?x=1")
            response = connection.getresponse()
            assert (response.read(), response.will_close) == (body, False)
            assert "default-src 'none'" in response.headers["Content-Security-Policy"]


def test_idle_connections_make_way_for_a_probe(http):
    address = http.listener.address
    with ExitStack() as stack:
        idle = [
            stack.enter_context(socket.create_connection(address, 5))
            for _ in range(listener.MAX_CONNECTIONS + 5)
        ]
        assert get(address, "/healthz").status == 200
        assert [connection.recv(1) for connection in idle[:6]] == [b""] * 6


def test_slow_clients_are_dropped(monkeypatch):
    async def large(_):
        return Response(bytes(size), "text/plain")

    size = 32 << 20
    monkeypatch.setattr(exchange, "CLIENT_PATIENCE_SECONDS", 0.2)
    with closing(listener.Listener(ANY_PORT, large, lambda: asyncio.sleep(0))) as web:
        assert send(web.address, b"GET / HT") == b""
        with socket.create_connection(web.address, 30) as connection:
            connection.sendall(b"GET / HTTP/1.1\r\nHost: x\r\n\r\n")
            received = len(connection.recv(1))
            time.sleep(1)
            with suppress(ConnectionError):
                while more := connection.recv(1 << 20):
                    received += len(more)
        assert 0 < received < size


def test_only_a_port_that_was_asked_for_must_be_free(http, monkeypatch):
    def opened(**settings):
        config = Config(**settings)
        return serve._open_http(config, config.settings())

    busy = str(http.listener.address)
    monkeypatch.setattr("plait.cli.config.DEFAULT_HTTP", busy)
    assert opened() is None
    with pytest.raises(plait.Unavailable, match="another program"):
        opened(http=busy)
    with pytest.raises(Misuse, match="not a host name"):
        opened(http_names="a.example,b.example:80")
    monkeypatch.setattr(serve, "HttpService", lambda *_: pytest.fail("it tried to listen"))
    assert opened(listen=busy) is None  # the clients' port comes first
    with pytest.raises(plait.Denied, match="--insecure"):
        opened(http="0.0.0.0:0")


def test_a_server_starts_without_loading_the_site(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "plait"]
    with Server(tmp_path, "--http", "127.0.0.1:0", command=command) as server:
        wait_until(lambda: "plait.dashboard.service" in server.output())
        assert not any(name in server.output() for name in ("h11", "prometheus", "dashboard.site"))
