"""Clients and a server as real processes, when one of them dies, stops or runs out of disk."""

import asyncio
import multiprocessing
import os
import resource
import signal
import socket
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import plait
from plait.client.inbox import MAX_BUFFERED_BYTES
from tests.process.kill_campaign import campaign
from tests.servers import PLAIT, Server, require_program, wait_until


def python(script, *arguments, **options):
    command = [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options)


def test_kill_9_under_load_loses_doubles_and_reorders_nothing(tmp_path):
    assert campaign(tmp_path, rounds=12) > 0


def test_an_unreachable_server_is_named():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(plait.Unavailable, match=rf"{address} \(connection refused\)") as raised:
            plait.connect(address, connect_timeout=0.3)
    assert raised.value.layer == "connection"


def test_what_was_never_sent_is_unavailable_and_what_was_is_unknown(server):
    with plait.connect(server.address, timeout=1) as log:
        log.append("t", b"first")
        server.process.send_signal(signal.SIGSTOP)
        with pytest.raises(plait.OutcomeUnknown):
            log.append("t", b"unknown")
        with pytest.raises(plait.Unavailable, match="stopped answering"):
            log.append("t", b"never")
        server.process.send_signal(signal.SIGCONT)
        log.append("t", b"last")
        values = [record.value for record in log.read("t")]
    assert sorted(values) in ([b"first", b"last"], [b"first", b"last", b"unknown"])


def test_send_waits_once_its_buffer_is_full(server, log):
    def pour():
        for _ in range(400):
            sent.append(log.send("t", bytes(100_000)))

    sent = []
    log.append("t", b"x")
    server.process.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        pouring = pool.submit(pour)
        wait_until(lambda: len(sent) * 100_000 > MAX_BUFFERED_BYTES * 0.9)
        time.sleep(0.2)
        held = len(sent) * 100_000
        server.process.send_signal(signal.SIGCONT)
        pouring.result()
    assert held <= MAX_BUFFERED_BYTES
    assert [delivery.result() for delivery in sent] == list(range(1, 401))


def test_a_subscriber_notices_that_the_log_was_replaced(server, log, tmp_path):
    log.append("t", b"old")
    subscription = log.subscribe("t")
    next(subscription)
    server.kill()
    server.data.rename(tmp_path / "elsewhere")
    server.start()
    with pytest.raises(plait.Corrupt, match="replaced"):
        next(subscription)


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_a_full_disk_refuses_appends_serves_reads_and_recovers(server, log):
    unlimited = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (3 << 20, unlimited[1]))
    stored = []
    with pytest.raises(plait.Unavailable, match="disk is full") as raised:
        for number in range(100):
            log.append("t", value := bytes([number]) * 100_000)
            stored.append(value)
    assert raised.value.layer == "replicas"
    assert [record.value for record in log.read("t")] == stored != []
    assert not log.status().writable
    log.trim("t", before=1)  # a change is still logged

    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, unlimited)
    wait_until(lambda: log.status().writable)
    assert log.append("t", bytes(100_000)).offset == len(stored)
    server.kill()
    server.start()
    assert [record.value for record in log.read("t")] == [*stored[1:], bytes(100_000)]


def test_a_failed_sync_stops_the_server_and_is_never_acknowledged(tmp_path):
    failing = [require_program("strace"), "-f", "-o", os.devnull, "-e", "inject=fdatasync:error=EIO:when=20+"]
    with Server(tmp_path, command=[*failing, *PLAIT]) as server:
        acknowledged = []
        with plait.connect(server.address, timeout=2) as log, pytest.raises(plait.OutcomeUnknown):
            for number in range(1000):
                acknowledged.append(log.append("t", b"%d" % number))
        assert server.process.wait(30) == 1
        assert "Input/output error" in server.output()
        assert "Traceback" not in server.output()
    with Server(tmp_path) as server, plait.connect(server.address) as log:
        assert [record.position for record in log.read()][: len(acknowledged)] == acknowledged


def test_ctrl_c_at_any_moment_leaves_the_client_working(server, log):
    interrupted = python(
        """
        import faulthandler, plait, random, signal, sys

        faulthandler.dump_traceback_later(30, exit=True)

        def interrupt(*_):
            raise KeyboardInterrupt

        signal.signal(signal.SIGALRM, interrupt)
        dropped = []  # Python drops an interrupt that lands in a finalizer
        sys.unraisablehook = lambda event: dropped.append(event.exc_type)
        random.seed(1)
        with plait.connect(sys.argv[1]) as log:
            calls = [
                lambda: log.append("t", random.randbytes(9)),
                lambda: log.send("t", random.randbytes(9)),
                lambda: log.append_many("t", [random.randbytes(9) for _ in range(9)]),
                log.flush,
                log.tail,
                lambda: next(log.read("t")),
            ]
            log.append("t", "first")
            for round in range(600):
                try:
                    signal.setitimer(signal.ITIMER_REAL, random.uniform(0.00001, 0.002))
                    while not dropped:
                        calls[round % len(calls)]()
                    assert dropped.pop() is KeyboardInterrupt
                except KeyboardInterrupt:
                    pass
                print(log.append("t", f"after {round}"))
        """,
        server.address,
    )
    positions = list(map(int, interrupted.communicate(timeout=100)[0].split()))
    values = {record.position: record.value for record in log.read("t")}
    assert [values[position] for position in positions] == [b"after %d" % round for round in range(600)]
    assert len(set(values.values())) == len(values)


def test_records_sent_before_exit_are_flushed(server, log):
    script = "import plait, sys; log = plait.connect(sys.argv[1]); [log.send('t', 'x') for _ in range(5000)]"
    with python(script, server.address) as process:
        assert process.wait(60) == 0
    assert log.tail() == 5000


def test_records_that_a_child_of_multiprocessing_has_sent_are_flushed(log):
    child = multiprocessing.get_context("fork").Process(
        target=lambda: [log.send("t", "x") for _ in range(5000)]
    )
    child.start()
    child.join(60)
    assert (child.exitcode, log.tail()) == (0, 5000)


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_so_are_those_sent_by_a_client_that_the_child_made_as_it_imported(server, log, tmp_path, method):
    script = """
        import multiprocessing, plait, sys
        log = plait.connect(sys.argv[1])

        def send():
            [log.send("t", "x") for _ in range(5000)]

        if __name__ == "__main__":
            multiprocessing.get_context(sys.argv[2]).Process(target=send).start()
    """
    (tmp_path / "main.py").write_text(textwrap.dedent(script))
    subprocess.run([sys.executable, tmp_path / "main.py", server.address, method], check=True, timeout=60)
    assert log.tail() == 5000


def test_a_server_in_the_process_outlives_the_main_thread(tmp_path):
    script = """
        import plait, sys, threading

        def work():
            threading.main_thread().join()
            log.append("t", bytes(200_000))
            for _ in range(20_000):
                log.send("t", bytes(100))

        log = plait.open(sys.argv[1])
        threading.Thread(target=work).start()
        """
    with python(script, tmp_path) as process:
        assert process.wait(60) == 0
    with plait.open(tmp_path) as log:
        assert log.tail() == 20_001


def test_a_signal_handler_can_close_the_client(server, log):
    script = """
        import plait, signal, sys

        for _ in range(30):
            log = plait.connect(sys.argv[1])
            signal.signal(signal.SIGALRM, lambda *_: log.close())
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            try:
                while True:
                    print(log.append("t", "x"))
            except (plait.Invalid, plait.Unavailable):
                pass
        """
    with python(script, server.address) as process:
        assert len(process.communicate(timeout=60)[0].split()) == log.tail()


def test_a_process_without_a_free_descriptor_loses_nothing(tmp_path):
    script = """
        import contextlib, os, resource, sys, time
        from pathlib import Path
        from tests.embedded import open_log

        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        with open_log(Path(sys.argv[1]), segment_batches=3, sort_after_seconds=0) as log:
            log.append("t", "x")
            with contextlib.suppress(OSError):
                while True:
                    os.open(os.devnull, os.O_RDONLY)
            for _ in range(30):
                log.append("t", "x")
                log.append("gone", "x")
            log.delete_topic("gone")
            time.sleep(0.3)
            print(len(list(log.read())), log.status().problems)
        """
    with python(script, tmp_path) as process:
        assert process.communicate(timeout=60)[0] == "31 []\n"


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("embedded", [False, True])
def test_forked_children_use_their_parents_client(server, tmp_path, embedded):
    def child(name):
        assert next(subscription).value == b"parent"
        for _ in range(50):
            log.append("t", name)
        log.close()

    with plait.open(tmp_path / "own") if embedded else plait.connect(server.address) as log:
        log.append("t", "parent")
        subscription = log.subscribe("t")
        for _ in range(200):
            log.send("t", "sent")
        children = [multiprocessing.get_context("fork").Process(target=child, args=(name,)) for name in "abc"]
        for process in children:
            process.start()
        for process in children:
            process.join(30)
            assert process.exitcode == 0
        log.append("t", "parent")
        values = [record.value for record in log.read("t")]
    assert {value: values.count(value) for value in values} == {
        b"parent": 2,
        b"sent": 200,
        b"a": 50,
        b"b": 50,
        b"c": 50,
    }


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_uses_its_parents_asyncio_client(server):
    async def main():
        async with plait.aconnect(server.address) as log:
            await log.append("t", "parent")
            child = multiprocessing.get_context("fork").Process(
                target=lambda: asyncio.run(log.append("t", "child"))
            )
            child.start()
            await asyncio.to_thread(child.join, 30)
            await log.append("t", "parent")
            return [record.value async for record in log.read("t")]

    assert asyncio.run(main()) == [b"parent", b"child", b"parent"]
