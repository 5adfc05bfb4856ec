"""What watching a server costs its writers."""

import statistics
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from http.client import HTTPConnection

import plait
from benchmarks.client_process import ClientProcess
from benchmarks.clients import PLAIT
from benchmarks.errors import BenchmarkError
from benchmarks.load import Load
from benchmarks.plan import Plan
from benchmarks.results import Outcome, Target, Verdict
from benchmarks.rig import Rig
from benchmarks.servers import HOST, Plait, free_port
from benchmarks.trials import new_topic

# Each path, and the seconds between its requests, as in the page's main.js.
ALWAYS = {"/metrics": 1, "/api/status": 1}
LISTS = {f"/api/{name}": 3 for name in ("topics", "groups", "objects", "jobs")}
VIEWS = {
    "overview": ALWAYS | LISTS | {"/api/shards": 1},
    "records": ALWAYS | {"/api/records?contains=nothing-has-this&start=1": 1},
}
WRITERS = {
    "in bulk": ("write_bulk", Load(records=3_000_000, records_per_call=100_000)),
    "record by record": ("write_pipelined", Load(records=1_000_000)),
}
THINGS = 20  # groups, and objects
PAIRS = 42
WINDOW_SECONDS = 0.2


def cost(plan: Plan) -> Iterator[Outcome]:
    server, target = Plait(http=f"{HOST}:{free_port()}"), Target(must=5, at_most=True, unit="%")
    with Rig(plan) as rig, plait.connect(rig.server(server).address) as log:
        _furnish(log)
        for case, (workload, load) in WRITERS.items():
            for view, paths in VIEWS.items():
                with _writing(rig.client(server, PLAIT, workload), workload, load):
                    losses = _losses(log, server.http, paths, PAIRS // (3 if plan.quick else 1))
                error = statistics.stdev(losses) / len(losses) ** 0.5
                measure = f"throughput lost to the {view} page (standard error {error:.1f})"
                yield Outcome([], [Verdict(case, measure, statistics.mean(losses), target)])


def _furnish(log: plait.Log) -> None:
    log.create_topic("read", 8)
    log.append("read", b"a record")
    for n in range(THINGS):
        log.queue(f"queue-{n}").put(n)
        log.reset_group(f"group-{n}", "read", to="earliest")


@contextmanager
def _writing(client: ClientProcess, workload: str, load: Load) -> Iterator[None]:
    load, stop = replace(load, topic=new_topic()), threading.Event()

    def write() -> None:
        while not stop.is_set():
            client.call(workload, load)

    client.call("create", load)
    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(write)
        try:
            yield
        finally:
            stop.set()
        writer.result()
    client.call("delete", load)


def _losses(log: plait.Log, address: str, paths: dict[str, int], pairs: int) -> list[float]:
    """For each second's worth of requests, the percentage of a second's records that it cost."""

    def window(asked: list[str]) -> tuple[int, float]:
        first, began = log.tail(), time.perf_counter()
        for path in asked:
            _get(connection, path)
        time.sleep(max(began + WINDOW_SECONDS - time.perf_counter(), 0))
        return log.tail() - first, time.perf_counter() - began

    with closing(HTTPConnection(address)) as connection:
        window(list(paths))  # the first request loads the site
        time.sleep(1)
        turns = [
            (window([]), window([path for path, every in paths.items() if second % every == 0]))
            for second in range(pairs)
        ]
    rate = statistics.mean(records / seconds for (records, seconds), _ in turns)
    return [
        100 * (before / before_seconds * seconds - records) / rate
        for (before, before_seconds), (records, seconds) in turns
    ]


def _get(connection: HTTPConnection, path: str) -> None:
    connection.request("GET", path)
    response = connection.getresponse()
    body = response.read()
    if response.status != 200:
        raise BenchmarkError(f"{path} gave {response.status}: {body.decode()}")
