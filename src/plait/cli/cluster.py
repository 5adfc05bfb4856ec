"""`plait cluster`: etcd and three servers on this machine, kept running until Ctrl-C."""

import signal
import socket
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Annotated, NoReturn

from cyclopts import Parameter

import plait
from plait.cli.failures import Misuse
from plait.cli.local_server import LocalServer
from plait.cli.options import check_range
from plait.cli.output import print_table, say
from plait.runtime.local_etcd import LocalEtcd
from plait.runtime.paths import expanded

ZONES = ("a", "b", "c")  # a server in each
PORT_STEP = 2  # the port after a server's is for its HTTP
START_SECONDS = 60.0
RESTART_AFTER_SECONDS = 5.0  # long enough to look at `plait status`
POLL_SECONDS = 0.05
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def cluster(*, data: Annotated[str | None, Parameter(metavar="DIR")] = None, port: int = 9092) -> None:
    """Run etcd and three servers on this machine until Ctrl-C, to try a cluster out.

    Args:
        data: Keep the data here, for the next run too. By default it is temporary.
        port: The first server's port; the others are 2 and 4 above it. 0 picks free ones.
    """
    check_range("--port", port, 0, 65535 - PORT_STEP * (len(ZONES) - 1))
    if data == "":
        raise Misuse("--data: the directory's name is empty")
    for number in _STOP_SIGNALS:
        signal.signal(number, _interrupt)
    with suppress(KeyboardInterrupt), ExitStack() as resources:
        place = data or resources.enter_context(tempfile.TemporaryDirectory(prefix="plait-cluster-"))
        folder = expanded(place).absolute()
        etcd = resources.enter_context(LocalEtcd(folder / "etcd"))
        ports = {zone: port and port + PORT_STEP * n for n, zone in enumerate(ZONES)}
        servers = [
            LocalServer(folder / zone, own, ["--etcd", etcd.urls[0], "--zone", zone, "--http", _http(own)])
            for zone, own in ports.items()
        ]
        resources.callback(_stop, servers)
        by_id = _start(servers)
        print_table(
            ("server", "address", "pid", "output"),
            [
                *((id, server.address, server.pid, server.output) for id, server in by_id.items()),
                ("etcd", etcd.urls[0], etcd.pid(0), folder / "etcd"),
            ],
        )
        print(flush=True)
        say(
            f"The cluster is writable, and its dashboard is at {servers[-1].dashboard()}\n"
            "In another terminal, try:\n"
            f"  export PLAIT_SERVER={','.join(server.address for server in by_id.values())}\n"
            "  echo hello | plait append greetings\n"
            f"  kill -9 {next(iter(by_id.values())).pid}; plait status; plait read greetings\n"
            f"A server that is killed starts again after {RESTART_AFTER_SECONDS:.0f} s."
            f" Ctrl-C stops everything{'' if data else ', and removes the data'}."
        )
        _keep_running(by_id)
    say("stopped")


def _http(port: int) -> str:
    """The port after a server's own, if that is free; or else any."""
    with suppress(OSError, OverflowError):
        if port:
            socket.create_server(("127.0.0.1", port + 1)).close()
            return f"127.0.0.1:{port + 1}"
    return "127.0.0.1:0"


def _start(servers: Sequence[LocalServer]) -> dict[int, LocalServer]:
    """Returns them by their ids in the cluster, once it takes appends."""
    deadline = time.monotonic() + START_SECONDS
    started: list[LocalServer] = []

    def wait(condition: Callable[[], bool]) -> None:
        while not condition():
            for server in started:
                if server.exit_status() is not None:
                    raise plait.Unavailable(f"a server did not start: {server.last_words()}")
            if time.monotonic() > deadline:
                raise plait.Unavailable(f"the cluster did not form in time: {started[-1].last_words()}")
            time.sleep(POLL_SECONDS)

    def formed() -> bool:
        status = log.status()
        joined = {s.address for s in status.servers if s.state != "down"}
        return status.writable and joined >= by_address.keys()

    for server in servers:  # one by one, so that their ids follow their ports
        server.start()
        started.append(server)
        wait(partial(_has_joined, server))
    by_address = {server.address: server for server in servers}
    with plait.connect(list(by_address)) as log:
        wait(formed)
        return {s.id: by_address[s.address] for s in log.status().servers if s.address in by_address}


def _has_joined(server: LocalServer) -> bool:
    return server.is_listening() and "joined the cluster" in server.said()


def _keep_running(servers: dict[int, LocalServer]) -> NoReturn:
    watched = dict(servers)
    restart_at: dict[int, float] = {}
    returning: set[int] = set()
    while True:
        time.sleep(POLL_SECONDS)
        for id, server in list(watched.items()):
            if id in restart_at:
                if time.monotonic() >= restart_at[id]:
                    del restart_at[id]
                    returning.add(id)
                    server.start()
            elif (status := server.exit_status()) is None:
                if id in returning and _has_joined(server):
                    returning.remove(id)
                    say(f"server {id} is back at {server.address}, with pid {server.pid}")
            elif status > 0:
                del watched[id]
                say(f"server {id} failed, and stays down: {server.last_words()}")
            elif "removed from the cluster" in server.said():
                del watched[id]
                say(f"server {id} was removed, and has stopped")
            else:
                restart_at[id] = time.monotonic() + RESTART_AFTER_SECONDS
                how = "was killed" if status else "has stopped"
                say(f"server {id} {how}; it starts again in {RESTART_AFTER_SECONDS:.0f} s")


def _interrupt(*_: object) -> None:
    for number in _STOP_SIGNALS:  # a second one would cut the cleaning up short
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def _stop(servers: Sequence[LocalServer]) -> None:
    for server in servers:
        server.ask_to_stop()
    for server in servers:
        server.wait_or_kill()
