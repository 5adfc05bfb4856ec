"""One run: start a cluster and its clients, do harm, heal, require progress, and read everything back."""

import asyncio
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from random import Random
from time import monotonic

import plait
from tests.cluster.nemesis import clients, diagnoses, faults, kafka_clients, scripts
from tests.cluster.nemesis.cluster import Cluster
from tests.cluster.nemesis.history import History
from tests.cluster.nemesis.pipeline import PARTITIONS, Pipeline
from tests.cluster.nemesis.stage import Stage, Stalled

SCRIPTS = {
    script.__name__: script
    for script in (
        *(scripts.lose_a_primary, scripts.depose_the_sequencer, diagnoses.brief_pauses),
        *(diagnoses.replicas_apart, diagnoses.sequencer_out_of_reach, diagnoses.etcd_without_quorum),
    )
}
# Each writer's timeout in seconds, and its records in flight. Impatient ones meet refusals and doubt.
WRITERS = {"single": (0.5, 1), "hasty": (0.5, 100), "brisk": (2, 100), "patient": (30, 300)}
START_SECONDS = 60


@dataclass(frozen=True)
class Plan:
    seed: int
    seconds: float
    scripts: Sequence[str]
    servers: int
    bug: str | None
    patience: float  # in seconds, for anything that must happen
    pipeline: bool


async def run(plan: Plan, folder: Path) -> History:
    history = History()
    with closing(Cluster(folder, plan.servers, plan.bug, history)) as cluster:
        cluster.heal()
        async with plait.aconnect(cluster.addresses, timeout=3, connect_timeout=START_SECONDS) as admin:
            stage = Stage(cluster, admin, history, Random(plan.seed), START_SECONDS)
            await stage.heal()
            for topic, partitions in (PARTITIONS if plan.pipeline else clients.TOPICS).items():
                await stage.until("a topic", partial(admin.create_topic, topic, partitions))
            if plan.pipeline:
                await Pipeline(stage, folder).run(plan.seconds, plan.patience)
            else:
                await _observe(stage, plan)
    return history


async def _observe(stage: Stage, plan: Plan) -> None:
    history, addresses = stage.history, stage.cluster.addresses
    reached: dict[str, int] = {}

    async def caught_up() -> bool:
        assert set(reached.values()) == {len(history.final_reads[0].records)}, reached
        return True

    async with asyncio.TaskGroup() as tasks:
        readers = [clients.probe(history, at, Random(f"{plan.seed} {at}")) for at in addresses]
        readers += [
            clients.subscribe(history, f"the subscriber from {at}", at, reached) for at in addresses[:2]
        ]
        reading = list(map(tasks.create_task, readers))
        await _write_through_harm(stage, plan)
        await asyncio.gather(*(_read_everything(stage, address) for address in addresses))
        if not history.stalls:
            await asyncio.to_thread(kafka_clients.fetch_all, history, addresses, stage.patience)
            try:
                await stage.until("the subscribers to reach the end", caught_up)
            except Stalled as stall:
                history.stalls.append(str(stall))
        for task in reading:
            task.cancel()


async def _write_through_harm(stage: Stage, plan: Plan) -> None:
    history, addresses, stop = stage.history, stage.cluster.addresses, asyncio.Event()
    async with asyncio.TaskGroup() as tasks:
        writers = []
        for n, (name, habits) in enumerate(WRITERS.items()):
            first, random = [addresses[n % len(addresses)]], Random(f"{plan.seed} {name}")
            writers.append(tasks.create_task(clients.write(history, name, first, random, stop, *habits)))
        produce = partial(kafka_clients.produce, history, addresses, Random(plan.seed), stop.is_set)
        tasks.create_task(asyncio.to_thread(produce, plan.patience))
        try:
            await _require_progress(stage)
            stage.patience = plan.patience
            for script in plan.scripts:
                stage.say(script)
                await SCRIPTS[script](stage)
            await faults.torment(stage, plan.seconds, faults.FAULTS, stage.sequencer)
            await stage.heal()
            await _require_progress(stage)
        except Stalled as stall:
            history.stalls.append(str(stall))
            stage.cluster.heal()
            for writer in writers:
                writer.cancel()
        finally:
            stop.set()


async def _require_progress(stage: Stage) -> None:
    """Every writer, and every partition, must have a new append acknowledged."""
    appends = stage.history.appends
    first, began = len(appends), monotonic()
    partitions = {(topic, n) for topic, count in clients.TOPICS.items() for n in range(count)}

    async def all_at_work() -> bool:
        done = [append for append in appends[first:] if append.place]
        idle = {*WRITERS, kafka_clients.WRITER} - {append.writer for append in done}
        silent = partitions - {(append.topic, append.place[0]) for append in done}
        assert not (idle or silent), f"none for {idle | silent}"
        return True

    await stage.until("new acknowledgements", all_at_work)
    stage.say(f"every writer and partition made progress within {monotonic() - began:.1f} s")


async def _read_everything(stage: Stage, address: str) -> None:
    log = clients.Through(address, stage.patience)
    read = await clients.read(stage.history, log, f"the final read through {address}", 0)
    await log.close()
    if read.finished:
        stage.history.final_reads.append(read)
    else:
        stage.history.reads.append(read)
        stage.history.stalls.append(f"{read.reader} did not finish")
