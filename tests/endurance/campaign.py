"""One run: start every workload, do harm until the time is up, and have each check its history."""

import asyncio
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from itertools import cycle
from pathlib import Path
from random import Random
from time import monotonic

import plait
from plait.log.shards import MAX_SPENT_SHARDS_LISTED
from tests.cluster.nemesis.clients import TOPICS
from tests.cluster.nemesis.cluster import Cluster
from tests.cluster.nemesis.history import History
from tests.cluster.nemesis.stage import Stage, Stalled
from tests.endurance import workloads
from tests.endurance.disks import Disks
from tests.endurance.gauges import Gauges
from tests.endurance.harm import Harm
from tests.endurance.workloads import Workload
from tests.servers import PLAIT
from tests.streams.sites import MACHINES

SERVERS = 4
THREADS = 32  # several workloads keep one for the whole run
PATIENCE_SECONDS = 150
MORTAL_SHARE = 1 / 6  # of the run, after which one server is never killed


async def run(folder: Path, seed: int, seconds: float) -> History:
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(THREADS))
    history = History(topics=tuple(TOPICS))
    with closing(Cluster(folder, SERVERS, None, history, MACHINES)) as cluster:
        disks = Disks(folder, cluster.servers)
        cluster.heal()
        async with plait.aconnect(cluster.addresses, timeout=3, connect_timeout=PATIENCE_SECONDS) as admin:
            stage = Stage(cluster, admin, history, Random(seed), PATIENCE_SECONDS)
            await stage.heal()
            loads, over = workloads.all_on(stage, folder, seed), asyncio.Event()
            async with asyncio.TaskGroup() as tasks:
                begun = [asyncio.Event() for _ in loads]
                for load, event in zip(loads, begun, strict=True):
                    tasks.create_task(_carry(stage, load, event, over))
                await asyncio.gather(*(event.wait() for event in begun))
                with _noting(stage, "the faults"):
                    await _endure(stage, Harm(stage, disks, loads), loads, folder, seconds)
                disks.free()
                cluster.heal()
                over.set()
            disks.keep()
            with _noting(stage, "the deletion"):
                await _delete_everything(stage)
        await _verify(stage, disks)
    disks.unmount()  # or the folder could not be removed
    return history


async def _carry(stage: Stage, load: Workload, begun: asyncio.Event, over: asyncio.Event) -> None:
    with _noting(stage, load.name):
        async with load.working():
            begun.set()
            await over.wait()
        stage.say(f"{load.name}: ended")
    begun.set()


async def _endure(stage: Stage, harm: Harm, loads: Sequence[Workload], folder: Path, seconds: float) -> None:
    with (folder / "gauges.csv").open("w") as output:
        gauges, began, ordeals = Gauges(stage, output), monotonic(), cycle(harm.ordeals)
        sampling = asyncio.create_task(gauges.sample())
        try:
            while (elapsed := monotonic() - began) < seconds:
                if elapsed > seconds * MORTAL_SHARE:
                    harm.spared = stage.cluster.servers[:1]
                await harm.spell()
                if monotonic() - began >= seconds:
                    break
                await harm.undergo(next(ordeals))
                await asyncio.gather(*(_require_progress(stage, load) for load in loads))
                stage.say(
                    f"so far {len(stage.history.failures)} failures and {len(stage.history.stalls)} stalls"
                )
        finally:
            if not sampling.cancel():
                sampling.result()
            stage.say(f"{harm.counts.total()} faults in {monotonic() - began:.0f} s: {dict(harm.counts)}")
            stage.history.failures += gauges.violations()


async def _require_progress(stage: Stage, load: Workload) -> None:
    with _noting(stage, load.name):
        await load.require_progress()


async def _delete_everything(stage: Stage) -> None:
    """Finalized shards must go with their records, but for the latest and those of the machines' logs."""
    admin, status = stage.admin, await stage.heal()

    async def finalized() -> int:
        return sum(shard.state == "finalized" for shard in await admin.shards())

    async def deleted() -> bool:
        for hold in status.holds:
            with suppress(plait.NotFound):
                await admin.hold(hold.topic, hold.name, None)
        for topic in await admin.topics():
            await admin.delete_topic(topic.name)
        return True

    before = await stage.until("the shards", finalized)
    await stage.until("the topics to be deleted", deleted)
    await stage.until("a new shard", admin.add_shard)  # which is when old ones are forgotten
    after = await stage.until("the shards", finalized)
    stage.say(f"with every topic deleted, {after} of {before} finalized shards are left")
    if after > MAX_SPENT_SHARDS_LISTED + before // 2:
        stage.history.failures.append("finalized shards outlive their records")


async def _verify(stage: Stage, disks: Disks) -> None:
    """No damage may be left on any disk."""
    await asyncio.gather(*(server.stop() for server in stage.cluster.servers))
    for server in stage.cluster.servers:
        check = await asyncio.create_subprocess_exec(*PLAIT, "verify", disks.data(server))
        if await check.wait():
            stage.history.failures.append(f"{server.host}'s directory is not sound")


@contextmanager
def _noting(stage: Stage, name: str) -> Iterator[None]:
    """One part's failure must not cost the others their checks."""
    try:
        yield
    except Stalled as stall:
        stage.say(f"{name}: {stall}")
        stage.history.stalls.append(f"{name}: {stall}")
    except Exception as error:
        traceback.print_exc()
        stage.history.failures.append(f"{name}: {error!r}")
