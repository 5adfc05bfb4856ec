"""The log's own workload: writers and readers, Plait's and Kafka's, and the final reads."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from random import Random
from time import monotonic

from tests.cluster.nemesis import clients, kafka_clients
from tests.cluster.nemesis.stage import Stage, Stalled

# Each writer's timeout in seconds, and its records in flight. Impatient ones meet refusals and doubt.
WRITERS = {"single": (0.5, 1), "hasty": (0.5, 100), "brisk": (2, 100), "patient": (30, 300)}


@asynccontextmanager
async def working(stage: Stage, seed: int, patience: float, pace: float = 1) -> AsyncIterator[None]:
    """`pace` scales the rate of calls. A stall, in the body too, goes into the history."""
    history, addresses = stage.history, stage.cluster.addresses
    reached: dict[str, int] = {}

    async def caught_up() -> bool:
        assert set(reached.values()) == {history.final_reads[0].records[-1].position + 1}, reached
        return True

    for topic, partitions in clients.TOPICS.items():
        await stage.until("a topic", partial(stage.admin.create_topic, topic, partitions))
    async with asyncio.TaskGroup() as tasks:
        readers = [clients.probe(history, at, Random(f"{seed} {at}"), pace) for at in addresses]
        readers += [
            clients.subscribe(history, f"the subscriber from {at}", at, reached) for at in addresses[:2]
        ]
        reading = list(map(tasks.create_task, readers))
        async with _writing(stage, seed, patience, pace):
            yield
        await asyncio.gather(*(_read_everything(stage, address) for address in addresses))
        if not history.stalls:
            await asyncio.to_thread(kafka_clients.fetch_all, history, addresses, stage.patience)
            try:
                await stage.until("the subscribers to reach the end", caught_up)
            except Stalled as stall:
                history.stalls.append(str(stall))
        for task in reading:
            task.cancel()


@asynccontextmanager
async def _writing(stage: Stage, seed: int, patience: float, pace: float) -> AsyncIterator[None]:
    history, addresses, stop = stage.history, stage.cluster.addresses, asyncio.Event()
    async with asyncio.TaskGroup() as tasks:
        writers = []
        for n, (name, habits) in enumerate(WRITERS.items()):
            first, random = [addresses[n % len(addresses)]], Random(f"{seed} {name}")
            writers.append(
                tasks.create_task(clients.write(history, name, first, random, stop, *habits, pace))
            )
        produce = partial(kafka_clients.produce, history, addresses, Random(seed), stop.is_set)
        tasks.create_task(asyncio.to_thread(produce, patience, pace))
        try:
            await require_progress(stage)
            yield
            await require_progress(stage)
        except Stalled as stall:
            history.stalls.append(str(stall))
            stage.cluster.heal()
            for writer in writers:
                writer.cancel()
        finally:
            stop.set()


async def require_progress(stage: Stage) -> None:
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
