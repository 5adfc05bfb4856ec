"""A client that misbehaves gets an error, and harms neither the others nor the server's memory."""

import os
import random
import socket
import struct
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

import plait
from plait.wire import messages, native
from plait.wire.address import Address
from plait.wire.topics import Retention
from tests.batches import altered, batch
from tests.servers import wait_until

needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="reads memory use from /proc")


def dial(server):
    return socket.create_connection(Address.parse(server.address), timeout=30)


def ask(connection, request):
    connection.sendall(native.encode_request(1, request))
    return answer(connection, request)


def answer(connection, request):
    with connection.makefile("rb") as stream:
        [size] = struct.unpack(">I", stream.read(4))
        return native.decode_reply(request, memoryview(stream.read(size)))


def peak_megabytes(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) / 1024


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"GET / HTTP/1.1\r\n\r\n", "TLS or HTTP"),
        (b"\xff\xff\xff\xff", "the limit is"),
        (b"\0\0\0\2hi", "too short"),
    ],
)
def test_a_bad_frame_closes_only_its_connection(server, log, data, cause):
    with dial(server) as connection:
        connection.sendall(data)
        with suppress(ConnectionResetError):
            assert connection.recv(1) == b""
    wait_until(lambda: cause in server.output())
    assert log.append("t", b"x") == 0


def test_a_bad_batch_fails_alone(server, log):
    log.create_topic("t")
    good = batch(b"a", b"b")
    batches = [good[:-1] + b"?", altered(good, count=3, last_offset_delta=2), good, b""]
    request = messages.Append([messages.OutgoingBatch("t", 0, memoryview(data)) for data in batches])
    with dial(server) as connection:
        results = ask(connection, request).results
    assert [getattr(result, "kind", None) for result in results] == ["Corrupt", "Invalid", None, "Invalid"]
    assert [record.value for record in log.read()] == [b"a", b"b"]


def test_a_retry_is_answered_with_its_first_position_even_after_a_crash(server, log):
    def append(sequence):
        data = memoryview(batch(b"x", b"y", producer=7, sequence=sequence))
        with dial(server) as connection:
            return ask(connection, messages.Append([messages.OutgoingBatch("t", 0, data, since=0)])).results[
                0
            ]

    log.create_topic("t")
    first = [append(sequence) for sequence in range(0, 12, 2)]
    server.kill()
    server.start()
    assert [append(sequence) for sequence in range(2, 12, 2)] == first[1:]
    assert [append(sequence).kind for sequence in (0, 14)] == ["OutOfSequence"] * 2
    assert log.tail() == 12


def test_a_late_copy_of_a_request_does_not_bring_a_deleted_topic_back(server, log):
    create = messages.CreateTopic("t", 7, 1, Retention())
    with dial(server) as connection:
        assert ask(connection, create) == ask(connection, create)
        log.delete_topic("t")
        assert isinstance(ask(connection, create), plait.NotFound)
    assert log.topics() == []


def test_mangled_requests_are_all_answered_and_harm_no_record(server, log):
    log.append_many("kept", [b"a", b"b"])
    log.create_topic("t")
    with dial(server) as connection:
        cursor = ask(connection, messages.Seek([], None, None, False, False))
        requests = [
            messages.Append([messages.OutgoingBatch("t", 0, memoryview(batch(b"x")), 0, None)]),
            messages.Read(["kept"], cursor, 0),
            messages.Seek(["kept"], 1, 1 << 40, False, True),
            messages.RecordAt(1),
            messages.ConfigureTopic("t", {"ms": 1 << 40, "bytes": 1 << 40}),
            messages.Trim("t", 1),
            messages.FinalizeShard(2),
        ]
        chance = random.Random(1)
        for _ in range(3000):
            frame = native.encode_request(1, chance.choice(requests))
            for _ in range(chance.randint(1, 3)):
                frame[chance.randrange(14, len(frame))] = chance.choice(
                    [0, 0x7F, 0xC0, 0xCF, 0xFF, chance.randrange(256)]
                )
            connection.sendall(frame)
            [size] = struct.unpack(">I", connection.recv(4, socket.MSG_WAITALL))
            while size:
                size -= len(connection.recv(size))
    assert [record.value for record in log.read("kept")] == [b"a", b"b"]


@needs_proc
def test_clients_that_stop_reading_cannot_grow_the_server(server, log):
    values = [os.urandom(10_000) for _ in range(500)]
    log.append_many("t", values)
    with ExitStack() as connections:
        for _ in range(150):
            connection = connections.enter_context(dial(server))
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            cursor = ask(connection, messages.Seek([], None, None, False, False))
            connection.sendall(native.encode_request(1, messages.Read([], cursor, 0)) * 100)
        log.append("other", b"x")
        assert [record.value for record in log.read("t")] == values
        assert peak_megabytes(server) < 250


@needs_proc
def test_calls_that_wait_cannot_grow_the_server(server, log):
    log.create_topic("t")
    with ExitStack() as connections:
        for _ in range(30):
            connection = connections.enter_context(dial(server))
            cursor = ask(connection, messages.Seek([], None, None, True, False))
            connection.sendall(native.encode_request(1, messages.Read([], cursor, 60_000)) * 2000)
        assert "calls open" in str(answer(connection, messages.Ping()))
        assert log.tail() == 0
        assert peak_megabytes(server) < 200


@needs_proc
def test_clients_that_never_finish_a_frame_cannot_grow_the_server(server, log):
    with ExitStack() as connections:
        for _ in range(60):
            connection = connections.enter_context(dial(server))
            connection.settimeout(0.05)
            with suppress(OSError):
                connection.sendall(struct.pack(">I", 8 << 20) + bytes(7 << 20))
        assert log.append("t", b"x") == 0
        assert peak_megabytes(server) < 200


def test_listening_beyond_loopback_is_refused(tmp_path):
    with pytest.raises(plait.Denied, match="--insecure"):
        plait.open(tmp_path, listen="0.0.0.0:0")
