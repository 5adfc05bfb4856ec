"""`plait server`."""

import time
from collections.abc import Callable, Iterable

from cyclopts import App

import plait
from plait.cli.options import Flag, Json, Server, check_range, connect
from plait.cli.output import print_json, print_table, say
from plait.cli.progress import Progress
from plait.cli.units import counted, show_size

POLL_SECONDS = 0.25
EXPLAIN_AFTER_SECONDS = 10.0  # without progress

app = App(name="server")


@app.command(name="list", sort_key=0)
def list_servers(*, server: Server = None, json: Json = False) -> None:
    """List the servers, as the one that answers sees them."""
    with connect(server) as log:
        servers = log.status().servers
    if json:
        print_json(servers)
    else:
        print_servers(servers)


@app.command(sort_key=1)
def drain(id: int, /, *, no_wait: Flag = False, server: Server = None, json: Json = False) -> None:
    """Stop writing to a server, and copy its shards elsewhere, so that it can be removed.

    Args:
        no_wait: Return at once. The servers go on with it, as they do after Ctrl-C.
    """
    check_range("the server's id", id)
    with connect(server) as log:
        _check_enough_are_up(log.status(), id)
        log.drain_server(id)
        found = _find(log.status(), id) if no_wait else _wait_until_drained(log, id)
    if json:
        print_json(found)
    elif found.state == "drained":
        say(f"server {id} is drained; `plait server remove {id}` takes it out for good")
    else:
        say(f"server {id} is draining; `plait server list` shows when it is drained")


@app.command(sort_key=2)
def undrain(id: int, /, *, server: Server = None, json: Json = False) -> None:
    """Let a draining or drained server take writes again."""
    check_range("the server's id", id)
    with connect(server) as log:
        log.undrain_server(id)
        if json:
            print_json(_find(log.status(), id))
        else:
            say(f"server {id} may take writes again")


@app.command(sort_key=3)
def remove(id: int, /, *, server: Server = None, json: Json = False) -> None:
    """Take a drained or dead server out for good. It is refused if records would be lost."""
    check_range("the server's id", id)
    with connect(server) as log:
        log.remove_server(id)
    if json:
        print_json({"id": id, "state": "removed"})
    else:
        say(f"removed server {id}; if it is running, it stops by itself")


def print_servers(servers: Iterable[plait.ServerInfo]) -> None:
    print_table(
        ("id", "address", "state", "zone", "shards", "lag", "clock skew", "used", "free"),
        (
            (
                s.id,
                s.address,
                f"draining, {s.shards_to_copy} to copy" if s.state == "draining" else s.state,
                s.zone or "-",
                s.open_shards,
                _if_known(s.lag_cuts, lambda cuts: counted(cuts, "cut")),
                "?" if s.clock_skew_ms is None else f"{round(s.clock_skew_ms):+} ms",
                _if_known(s.stored_bytes, show_size),
                _if_known(s.free_bytes, show_size),
            )
            for s in servers
        ),
    )


def _if_known(value: int | None, show: Callable[[int], str]) -> str:
    return "?" if value is None else show(value)


def _find(status: plait.Status, id: int) -> plait.ServerInfo:
    for server in status.servers:
        if server.id == id:
            return server
    raise plait.Conflict(f"server {id} has been removed meanwhile")


def _check_enough_are_up(status: plait.Status, id: int) -> None:
    """The cluster itself counts the servers that are down too, since they may be back at any moment."""
    up = [server.id for server in status.servers if server.state == "up"]
    down = [server.id for server in status.servers if server.state == "down"]
    if id in up and down and len(up) == status.replicas:
        raise plait.Conflict(
            f"server {down[0]} is down, so appends would stop without server {id}; start it, or add another"
        )


def _wait_until_drained(log: plait.Log, id: int) -> plait.ServerInfo:
    most, left, changed_at = 0, 0, time.monotonic()
    told: set[str] = set()
    with Progress() as progress:
        while (found := _find(status := log.status(), id)).state != "drained":
            # During an outage the answer may come from a server that has not heard of the drain.
            if found.state != "draining" and status.writable:
                raise plait.Conflict(f"server {id} has been undrained meanwhile")
            if found.shards_to_copy != left:
                left, changed_at = found.shards_to_copy, time.monotonic()
                most = max(most, left)
                say(f"draining server {id}: {counted(left, 'shard')} to copy")
            elif time.monotonic() - changed_at >= EXPLAIN_AFTER_SECONDS:
                for problem in status.problems:
                    if problem.message not in told:
                        told.add(problem.message)
                        say(f"still waiting; meanwhile, {problem.message}")
            progress.show("copying shards", most - left, most)
            time.sleep(POLL_SECONDS)
    return found
