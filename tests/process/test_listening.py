"""While records keep coming, a blocking subscriber waits on a socket of its own."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import plait
from plait.client import reading
from plait.client.line import Line
from plait.wire.messages import Read
from tests.servers import Server


@pytest.fixture
def heard(monkeypatch):
    """The reads that have gone over such a socket. No pause of this machine counts as a silence."""
    reads, exchange = [], Line.exchange

    def noted(line, request, *patience):
        reads.extend([request] * isinstance(request, Read))
        return exchange(line, request, *patience)

    monkeypatch.setattr(Line, "exchange", noted)
    monkeypatch.setattr(reading, "LIVELY_MS", 400)
    return reads


def lively(log, heard):
    reader, before = log.subscribe("t", start=log.tail()), len(heard)
    while len(heard) == before or not reader._lively:
        position = log.append("t", b"x")
        assert next(reader).position == position
    return reader


def test_it_misses_nothing_across_a_silence_and_a_restart(server, log, heard):
    reader = lively(log, heard)
    assert reader.poll(1) is None
    assert [log.append("t", b"a"), log.append("t", b"b")] == [next(reader).position, next(reader).position]
    reader = lively(log, heard)
    server.kill()
    server.start()
    assert log.append("t", b"c") == next(reader).position


def test_a_trim_ahead_of_it_is_an_error(log, heard):
    reader = lively(log, heard)
    log.trim("t", before=log.append("t", b"gone") + 1)
    with pytest.raises(plait.Trimmed):
        next(reader)


def test_a_server_that_hangs_cannot_hold_a_poll(server, log, heard):
    reader = lively(log, heard)
    server.process.send_signal(signal.SIGSTOP)
    try:
        assert reader.poll(0.9) is None
    finally:
        server.process.send_signal(signal.SIGCONT)
    assert log.append("t", b"later") == next(reader).position


@pytest.mark.parametrize("closed", ["reader", "client"])
def test_closing_ends_its_wait_and_leaves_no_socket(server, heard, closed):
    with plait.connect(server.address) as log, ThreadPoolExecutor(1) as pool:
        reader = lively(log, heard)
        before = len(heard)
        waiting = pool.submit(list, reader)
        while len(heard) == before:
            time.sleep(0.01)
        (reader if closed == "reader" else log).close()
        assert waiting.result(30) == []
    port = int(server.address.rpartition(":")[2])
    assert not [c for c in psutil.Process().net_connections() if c.raddr and c.raddr.port == port]


def test_a_server_without_room_is_not_asked_again_and_again(tmp_path, heard):
    with Server(tmp_path, "--max-connections", "1") as server, plait.connect(server.address) as log:
        reader = log.subscribe("t")
        for _ in range(20):
            assert log.append("t", b"x") == next(reader).position
        assert server.output().count("there are already 1 connections") in range(1, 4)
