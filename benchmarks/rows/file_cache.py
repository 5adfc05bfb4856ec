"""The file cache, warm and cold, beside s3fs and fsspec's `filecache`; and its tree's memory."""

import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from pathlib import Path
from time import perf_counter, process_time
from typing import Any

import fsspec

from benchmarks.clients.base import percentile_ms
from benchmarks.errors import BenchmarkError
from benchmarks.plan import Plan
from benchmarks.results import Outcome, Result, Sample, Target, Verdict
from benchmarks.rows.judging import ratio
from benchmarks.server_process import prepared
from benchmarks.servers import Plait
from tests.cache.stores import OFFLINE, Moto

PLAIT, FRESH, STALE = "Plait, strong", "s3fs, fresh", "filecache, stale"
FILES = 100
SMALL_BYTES, LARGE_BYTES = 10_000, 32 << 20
MAX_CLIENT_MB = 150

Step = Callable[[], bool]  # one call, and whether its result was right


@dataclass
class Stage:
    stack: ExitStack
    folder: Path
    options: dict[str, str]
    server: str

    def side(self, name: str) -> Any:
        """With an empty cache."""
        if name == FRESH:
            return fsspec.filesystem("s3", use_listings_cache=False, **self.options)
        store, folder = (
            {"target_protocol": "s3", "target_options": self.options},
            tempfile.mkdtemp(dir=self.folder),
        )
        if name == STALE:
            return fsspec.filesystem(
                "filecache", **store, cache_storage=folder, check_files=False, expiry_time=0
            )
        fs = fsspec.filesystem("plait", **store, server=self.server, cache_dir=folder)
        self.stack.callback(fs.close)
        return fs

    def files(self, folder: str, number: int, size: int) -> dict[str, bytes]:
        files = {f"bench/{folder}/{n}": random.randbytes(size) for n in range(number)}
        self.side(FRESH).pipe(files)
        return files


def warm(plan: Plan) -> Iterator[Outcome]:
    with _stage(plan) as stage:
        files = stage.files("warm", FILES // 10 if plan.quick else FILES, SMALL_BYTES)
        sides = {name: stage.side(name) for name in (PLAIT, FRESH, STALE)}
        calls: dict[str, Callable[[Any, str], bool]] = {
            "ls": lambda fs, _: len(fs.ls("bench/warm", detail=True)) == len(files),  # first, for filecache
            "info": lambda fs, path: fs.info(path)["size"] == SMALL_BYTES,
            "cat": lambda fs, path: fs.cat(path) == files[path],
        }
        for case, call in calls.items():
            steps = {name: [partial(call, fs, path) for path in files] for name, fs in sides.items()}
            for name in (PLAIT, STALE):
                _time(iter(steps[name]))
            rounds = [
                {name: _time(cycle(steps[name]), plan.run_seconds / 2) for name in sides}
                for _ in range(plan.runs)
            ]
            ours, fresh, stale = results = _results(case, rounds)
            peers = ((fresh, Target(must=20, aim=100)), (stale, Target(must=1, aim=2)))
            yield Outcome(results, [ratio("calls/s", "records_per_second", ours, *peer) for peer in peers])


def cold(plan: Plan) -> Iterator[Outcome]:
    scale = 8 if plan.quick else 1
    with _stage(plan) as stage:
        small = stage.files("small", FILES // scale, SMALL_BYTES)
        large = stage.files("large", 2, LARGE_BYTES // scale)
        cases = {
            "cat, 10 KB": (small, _cat),
            f"cat, {LARGE_BYTES // scale >> 20} MiB": (large, _cat),
            f"open and read by 64 KiB, {LARGE_BYTES // scale >> 20} MiB": (large, _stream),
        }

        def run(name: str, files: dict[str, bytes], read: Callable[[Any, str, bytes], bool]) -> Sample:
            fs = stage.side(name)
            fs.exists("bench/absent")  # connects
            return _time(partial(read, fs, *file) for file in files.items())

        for case, work in cases.items():
            rounds = [{name: run(name, *work) for name in (PLAIT, FRESH)} for _ in range(plan.runs)]
            ours, fresh = results = _results(case, rounds)
            yield Outcome(
                results, [ratio("files/s", "records_per_second", fresh, ours, Target(1.2, at_most=True))]
            )


def many_files(plan: Plan) -> Iterator[Outcome]:
    results = []
    with prepared(Plait(), plan.scratch) as server:
        server.start()
        for files in (2000, 20_000) if plan.quick else (100_000, 1_000_000):
            command = [sys.executable, "-m", "benchmarks.many_files", server.address, str(files)]
            done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
            if done.returncode:
                raise BenchmarkError(done.stderr)
            rate, peak_mb = map(float, done.stdout.split())
            sample = Sample(records_per_second=rate, client_mb=peak_mb)
            results.append(Result(f"{files:,} files", "Plait, emulated store", "", [sample]))
    few, many = results
    slowdown = few.figure("records_per_second") / many.figure("records_per_second")
    yield Outcome(
        results,
        [
            Verdict(
                many.case, "peak memory", many.figure("client_mb"), Target(MAX_CLIENT_MB, None, True, " MB")
            ),
            Verdict(many.case, f"cost of a file, against {few.case}", slowdown, Target(1.5, at_most=True)),
        ],
    )


@contextmanager
def _stage(plan: Plan) -> Iterator[Stage]:
    os.environ.update(OFFLINE)
    with ExitStack() as stack:
        server = stack.enter_context(prepared(Plait(), plan.scratch))
        server.start()
        stage = Stage(stack, server.folder, stack.enter_context(Moto(server.folder)).options, server.address)
        stage.side(FRESH).mkdir("bench")
        yield stage


def _cat(fs: Any, path: str, data: bytes) -> bool:
    return bool(fs.cat(path) == data)


def _stream(fs: Any, path: str, data: bytes) -> bool:
    with fs.open(path) as file:
        return all(file.read(1 << 16) == data[at : at + (1 << 16)] for at in range(0, len(data), 1 << 16))


def _time(steps: Iterator[Step], seconds: float = float("inf")) -> Sample:
    latencies, cpu, began = [], process_time(), perf_counter()
    for step in steps:
        before = perf_counter()
        if not step():
            raise BenchmarkError("a read gave the wrong result")
        latencies.append(perf_counter() - before)
        if before > began + seconds:
            break
    latencies.sort()
    return Sample(
        records_per_second=len(latencies) / sum(latencies),
        p50_ms=percentile_ms(latencies, 50),
        p99_ms=percentile_ms(latencies, 99),
        client_cpu=(process_time() - cpu) / len(latencies) * 1e6,
    )


def _results(case: str, rounds: list[dict[str, Sample]]) -> list[Result]:
    return [Result(case, name, "", [samples[name] for samples in rounds]) for name in rounds[0]]
