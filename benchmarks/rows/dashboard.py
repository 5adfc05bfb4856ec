"""One server's throughput while it is watched, against the same server's while it is not."""

import json
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from http.client import HTTPConnection
from itertools import count

import plait
from benchmarks.clients import PLAIT
from benchmarks.errors import BenchmarkError
from benchmarks.load import Load
from benchmarks.plan import Plan
from benchmarks.results import Outcome, Target, Verdict
from benchmarks.rig import Rig
from benchmarks.rows.judging import ratio
from benchmarks.servers import HOST, Plait, free_port
from benchmarks.trials import Side, compare
from benchmarks.usage import Usage

# Each path, and the seconds between its requests, as in the page's main.js.
ALWAYS = {"/metrics": 1, "/api/status": 1}
LISTS = {f"/api/{name}": 3 for name in ("topics", "groups", "objects", "jobs")}
VIEWS = {
    "overview": ALWAYS | LISTS | {"/api/shards": 1},
    "records": ALWAYS | {"/api/records?contains=nothing-has-this": 1},
}
WRITERS = {
    "in bulk": ("write_bulk", Load(records_per_call=100_000)),
    "record by record": ("write_pipelined", Load()),
}
RUN_STRETCH = 3  # so that a run spans the slowest of the page's rhythms
THINGS = 20  # groups, and objects


def cost(plan: Plan) -> Iterator[Outcome]:
    server = Plait(http=f"{HOST}:{free_port()}")
    plan = replace(plan, stretch=plan.stretch * RUN_STRETCH)
    with Rig(plan) as rig:
        running = rig.server(server)
        _furnish(running.address)
        watchers = {view: partial(_watching, server.http, paths) for view, paths in VIEWS.items()}
        for path in VIEWS["overview"]:  # the first request loads the site
            with closing(HTTPConnection(server.http)) as connection:
                _get(connection, path)
        with watchers["overview"]():
            share = _percent_of_a_core(running.usage, 2 * plan.run_seconds)
        target = Target(must=5, at_most=True, unit="%")
        yield Outcome([], [Verdict("idle", "CPU of a watched server, of one core", share, target)])
        for case, (workload, load) in WRITERS.items():
            alone = Side("Plait", server, PLAIT, workload, load)
            watched = [
                replace(alone, name=f"Plait, {view}", beside=watch) for view, watch in watchers.items()
            ]
            results = compare(rig, case, [alone, *watched])
            verdicts = [
                ratio("records/s", "records_per_second", result, results[0], Target(must=0.95))
                for result in results[1:]
            ]
            yield Outcome(results, verdicts)


def _furnish(address: str) -> None:
    with plait.connect(address) as log:
        log.create_topic("read", 8)
        log.append("read", b"a record")
        for n in range(THINGS):
            log.queue(f"queue-{n}").put(n)
            log.reset_group(f"group-{n}", "read", to="earliest")


def _percent_of_a_core(usage: Usage, seconds: float) -> float:
    before = usage.cpu_seconds()
    time.sleep(seconds)
    return 100 * (usage.cpu_seconds() - before) / seconds


@contextmanager
def _watching(address: str, paths: dict[str, int]) -> Iterator[None]:
    stop = threading.Event()

    def watch() -> None:
        began, seen = time.monotonic(), 0
        with closing(HTTPConnection(address)) as connection:
            for second in count():
                for path in (path for path, every in paths.items() if second % every == 0):
                    if path.startswith("/api/records"):
                        seen = json.loads(_get(connection, f"{path}&start={seen}"))["end"]
                    else:
                        _get(connection, path)
                if stop.wait(began + second + 1 - time.monotonic()):
                    return

    with ThreadPoolExecutor(1) as pool:
        watcher = pool.submit(watch)
        try:
            yield
        finally:
            stop.set()
        watcher.result()


def _get(connection: HTTPConnection, path: str) -> bytes:
    connection.request("GET", path)
    response = connection.getresponse()
    body = response.read()
    if response.status != 200:
        raise BenchmarkError(f"{path} gave {response.status}: {body.decode()}")
    return body
