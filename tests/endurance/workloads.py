"""The other campaigns' workloads, slowed down and given one shape.

`working` begins once the workload makes progress, and checks its history as it ends.
"""

import asyncio
import signal
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tests.cache import race
from tests.cache.stores import Moto
from tests.cluster.nemesis import appends
from tests.cluster.nemesis.cluster import Node, hosts
from tests.cluster.nemesis.faults import Fault
from tests.cluster.nemesis.pipeline import Pipeline
from tests.cluster.nemesis.stage import Stage
from tests.linearizability import real
from tests.streams import campaign as jobs
from tests.streams.sites import MACHINES

PACE = 0.08  # of each campaign's own rate
JOB_PACE = 0.03
CACHE_PACE = 0.02
CACHE_LEASE_SECONDS = 4
RACERS = 2
JOB_PATIENCE_SECONDS = 600  # a fault of its workers may have to wait out the cluster's
JOB_REST_SECONDS = 20  # between two faults of its workers


@dataclass
class Workload:
    name: str
    working: Callable[[], AbstractAsyncContextManager[None]]
    require_progress: Callable[[], Awaitable[None]]
    faults: Sequence[Fault] = ()  # of its own clients
    revive: Callable[[], None] = lambda: None


def all_on(stage: Stage, folder: Path, seed: int) -> list[Workload]:
    pipeline, objects = Pipeline(stage, folder, PACE), real.Run(stage, folder, PACE)
    job, cache = Job(stage, folder / "job", seed), Cache(stage, folder / "cache", seed)
    return [
        Workload(
            "the log",
            partial(appends.working, stage, seed, stage.patience, PACE),
            partial(appends.require_progress, stage),
        ),
        Workload(
            "the pipeline",
            pipeline.working,
            pipeline.heal,
            [pipeline.kill_a_worker, pipeline.pause_a_worker],
            pipeline.revive,
        ),
        Workload(
            "the objects",
            objects.working,
            objects.require_progress,
            [objects.kill_a_client, objects.pause_a_client],
            objects.revive,
        ),
        Workload("the job", job.working, job.require_progress, [job.cut_off_a_machine]),
        Workload(
            "the cache",
            cache.working,
            cache.require_progress,
            [cache.kill_a_racer, cache.pause_a_racer],
            cache.revive,
        ),
    ]


class Job:
    """Its campaign runs in a thread, harms its own workers, and has this as its site."""

    def __init__(self, stage: Stage, folder: Path, seed: int) -> None:
        folder.mkdir()
        self.address = ",".join(stage.cluster.addresses)
        self._stage = stage
        self._seed = seed
        self._campaign = jobs.Campaign(folder, self, seed, JOB_PACE, JOB_PATIENCE_SECONDS)
        self._begun, self._over = threading.Event(), threading.Event()

    @asynccontextmanager
    async def working(self) -> AsyncIterator[None]:
        async with asyncio.TaskGroup() as tasks:
            running = tasks.create_task(asyncio.to_thread(self._campaign.run, self._script()))
            try:
                while not self._begun.is_set():
                    await asyncio.sleep(0.5)
                yield
            finally:
                self._over.set()
        job = running.result()
        self._stage.say(f"job: {job.read} records in, {job.written} out, {dict(self._campaign.faults)}")

    async def require_progress(self) -> None:
        await asyncio.to_thread(self._campaign.await_output, self._stage.patience)

    async def cut_off_a_machine(self, stage: Stage, victim: Node) -> None:
        stage.cluster.network.split([stage.random.choice(MACHINES)], hosts(*stage.cluster.servers))

    def way_from(self, machine: str) -> tuple[str, list[str]]:
        return self.address, self._stage.cluster.network.on(machine)

    def heal(self) -> None:
        """The cluster's faults are not the job's to end."""

    def _script(self) -> Iterator[str]:
        self._begun.set()
        for step in jobs.at_random(self._seed, float("inf"), ["kill_worker", "pause_worker", "add_launcher"]):
            if self._over.wait(JOB_REST_SECONDS):
                return
            yield step


class Cache:
    def __init__(self, stage: Stage, folder: Path, seed: int) -> None:
        folder.mkdir()
        self._stage = stage
        self._folder = folder
        self._seed = seed

    @asynccontextmanager
    async def working(self) -> AsyncIterator[None]:
        stage, folder = self._stage, self._folder
        addresses = [",".join(stage.cluster.addresses)] * RACERS
        with ExitStack() as stack:
            moto = await asyncio.to_thread(stack.enter_context, Moto(folder))
            start = partial(race.Racers, stack, folder, moto, addresses, self._seed)
            self._racers = await asyncio.to_thread(start, pace=CACHE_PACE, lease=CACHE_LEASE_SECONDS)
            await self.require_progress()
            yield
        report = await asyncio.to_thread(race.check, folder)
        stage.say(f"cache: {report.writes} writes, {report.reads} reads, {report.cached} from a cache")
        stage.history.failures += [f"a cache's read was stale: {read}" for read in report.stale]
        stage.history.failures += [f"a cache's read was mixed: {read}" for read in report.mixed]

    async def require_progress(self) -> None:
        await asyncio.to_thread(self._racers.move_on)
        await asyncio.to_thread(self._racers.await_writes, 1)
        for place in range(RACERS):
            await asyncio.to_thread(self._racers.await_cached_read, place)

    async def kill_a_racer(self, stage: Stage, victim: Node) -> None:
        await asyncio.to_thread(self._racers.replace, stage.random.randrange(RACERS))

    async def pause_a_racer(self, stage: Stage, victim: Node) -> None:
        self._racers.send_signal(stage.random.randrange(RACERS), signal.SIGSTOP)

    def revive(self) -> None:
        for place in range(RACERS):
            self._racers.send_signal(place, signal.SIGCONT)
