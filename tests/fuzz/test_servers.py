"""Spoilt requests reach a running server. None may meet a bug, or harm what it has stored."""

import socket
from contextlib import suppress

import pytest
from msgspec import msgpack

import plait
from plait.available import messages as a
from plait.client.machines import encoded
from plait.wire import groups as g
from plait.wire import messages as m
from plait.wire import native
from plait.wire import objects as o
from plait.wire.address import Address
from plait.wire.frames import LENGTH
from plait.wire.kafka.apis import SERVED, Api
from tests.clients.raw import RawClient
from tests.clients.samples import sample_request, set_scene
from tests.dashboard.web import WITH_HTTP, http_of
from tests.fuzz.mutations import damaged, garbled, garbled_bytes, rounds, twisted
from tests.security import test_every_request as tables
from tests.servers import Server

PATIENCE_SECONDS = 0.05  # some requests ask to wait, and are then given up


@pytest.fixture
def target(tmp_path):
    """Afterwards it is restarted, so that it replays whatever it took."""
    with Server(tmp_path, *WITH_HTTP) as server:
        with plait.connect(server.address) as log:
            log.append("t", "x")
            log.map("kept").put("k", 1)
            log.append("kept", "x")
        yield server
        assert "Traceback" not in server.output()
        server.kill()
        server.start()
        with plait.connect(server.address) as log:
            assert [record.value for record in log.read("kept")] == [b"x"]
            assert log.map("kept").get("k") == 1
            assert log.append("after", "x") and log.available.counter("after").add(1) == 1
            log.groups()
        assert "Traceback" not in server.output()


def answer_to(address, data):
    with socket.create_connection(Address.parse(address), 30) as connection:
        connection.sendall(data)
        connection.settimeout(PATIENCE_SECONDS)
        with suppress(TimeoutError, ConnectionError):
            return connection.recv(1 << 16)
    return b""


def framed(body):
    return LENGTH.pack(len(body)) + body


def test_kafkas_calls(target, rng):
    answered = 0
    with plait.connect(target.address) as log, RawClient(target.address) as raw:
        for api, versions in SERVED.items():
            scene = set_scene(raw, log, Api(api).name, f"of-{api}")
            for _ in range(rounds(25)):
                request = sample_request(Api(api).name, rng.choice(versions), scene)
                request.with_header(correlation_id=1, client_id="")
                frame = damaged(request.encode(header=True), rng, keep=10)
                answered += bool(answer_to(target.address, framed(frame)))
    assert answered > rounds(25) * len(SERVED) / 20


def test_plaits_own_calls(target, rng):
    def frame_of(request, spoil=bytes):
        frame = native.encode_request(1, request)
        return framed(frame[4:14] + spoil(bytes(frame[14:])))

    with plait.connect(target.address) as log:
        log_id = native.decode_reply(m.Ping(), memoryview(answer_to(target.address, frame_of(m.Ping())))[4:])
        world = (log.describe_topic("t"), 0, m.TransactionId(77, 0, 1), log_id.log_id)
    requests = [*tables.forbidden_requests(world), *tables.filtered_requests(world)]
    requests += [a.Apply([operation]) for operation in tables.AVAILABLE]
    frames = [frame_of(request, lambda body: twisted(body, rng)) for request in requests * rounds(10)]
    leased = [
        o.Submit([o.OpenLease(1, 60_000, "x")], 1),
        o.Renew(1),
        o.Submit([o.Release(tables.TICKET, "done")], 1),
    ]
    for name, calls in ((g.COORDINATOR, tables.GROUP_CALLS), (tables.SPACE, tables.OBJECT_CALLS + leased)):
        for call in calls * rounds(10):
            body = msgpack.decode(twisted(encoded(call), rng))
            once = m.Once(rng.getrandbits(62), 1, 1, 0)
            frames.append(frame_of(m.CallMachine(name, encoded(body), once)))
    rng.shuffle(frames)
    failed = [reply[8] for frame in frames if (reply := answer_to(target.address, frame))]
    assert 0.1 < sum(failed) / len(frames) < 0.9


def test_http(target, rng):
    paths = [
        "/api/records?topic=t&contains=x&start=0&end=9&forwards=true",
        "/api/topics",
        "/main.js",
        "/readyz",
    ]
    statuses = set()
    for _ in range(rounds(400)):
        parts = [rng.choice(paths), "Host: 127.0.0.1:9\r\nSec-Fetch-Site: none\r\nContent-Length: 0"]
        at = rng.randrange(2)
        parts[at] = garbled(parts[at], rng)
        request = "GET {} HTTP/1.1\r\n{}\r\n\r\n".format(*parts)
        data = garbled_bytes(request, rng) if rng.random() < 0.2 else request.encode(errors="surrogateescape")
        statuses.add(answer_to(http_of(target), data)[9:12])
    assert {b"200", b"400", b"404", b"421"} <= statuses and b"500" not in statuses
