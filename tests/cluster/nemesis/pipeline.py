"""A run of groups and transactions: each input must give one output, while servers and workers die."""

import asyncio
import sys
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager, closing, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path
from threading import Event

from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition

import plait
from plait.wire.groups import COORDINATOR
from tests.cluster.nemesis import faults, worker
from tests.cluster.nemesis.cluster import Node
from tests.cluster.nemesis.stage import Stage, Stalled
from tests.cluster.nemesis.worker import DOOMED, INPUT, OUTPUT

PARTITIONS = {INPUT: 4, OUTPUT: 3}
WORKERS = 2
NATIVE_GROUP = "natives"
FEED_SECONDS = 0.1
VIEW = f"{OUTPUT}.ordered"


@dataclass
class Tally:
    """The values that were seen, each list in the order of its reader."""

    acknowledged: list[bytes] = field(default_factory=list)
    handled: list[bytes] = field(default_factory=list)  # by a group of Plait's own
    watched: dict[str, list[bytes]] = field(default_factory=lambda: {OUTPUT: [], VIEW: [], "subscribe": []})
    errors: list[str] = field(default_factory=list)  # that faults may cause, and planned moves may not
    inputs: list[bytes] = field(default_factory=list)  # these two are read at the end
    outputs: list[bytes] = field(default_factory=list)

    def violations(self) -> Iterator[str]:
        made = Counter(map(source_of, self.outputs))
        yield from (f"{value} has {made[value]} outputs" for value in self.inputs if made[value] != 1)
        yield from (f"{value} was lost" for value in set(self.acknowledged) - set(self.inputs))
        yield from (f"Plait's group skipped {value}" for value in set(self.inputs) - set(self.handled))
        for reader, values in {"read": self.outputs, **self.watched}.items():
            yield from (f"{reader} showed the aborted {value}" for value in values if value.endswith(DOOMED))
            arranged = sorted if reader == OUTPUT else list  # only partitions have no order between them
            if arranged(values) != arranged(self.outputs):
                yield f"{reader} showed {len(values)} outputs, not the {len(self.outputs)} that count"


def source_of(output: bytes) -> bytes:
    return output.partition(b"/")[0]


class Pipeline:
    def __init__(self, stage: Stage, folder: Path, pace: float = 1) -> None:
        self._stage = stage
        self._pace = pace
        self._tally = Tally()
        self._servers = ",".join(stage.cluster.addresses)
        self._workers = [
            Node(
                name, "", [sys.executable, "-m", worker.__name__, name, self._servers], folder, stage.history
            )
            for name in map("worker{}".format, range(WORKERS))
        ]
        self._feeding = True

    async def run(self, seconds: float, patience: float) -> None:
        stage = self._stage
        kinds = [
            *(self.kill_a_worker, self.pause_a_worker, faults.kill, faults.pause, faults.kill_every_server),
            *(faults.kill_and_restart, faults.isolate, faults.cut_from_clients),
        ]
        async with self.working():
            stage.patience = patience
            await self._move_as_planned()
            await self._strike()
            await faults.torment(stage, seconds, kinds, self._home, self.revive)

    @asynccontextmanager
    async def working(self) -> AsyncIterator[None]:
        """Its violations go into the history, and so does a stall, in the body too."""
        stage, tally, ended = self._stage, self._tally, Event()
        for topic, partitions in PARTITIONS.items():
            await stage.until("a topic", partial(stage.admin.create_topic, topic, partitions))
        async with plait.aconnect(self._servers) as log, asyncio.TaskGroup() as tasks:
            feeder = tasks.create_task(self._feed(log))
            readers = [
                tasks.create_task(_collect(log.subscribe(OUTPUT), tally.watched["subscribe"])),
                tasks.create_task(_collect(log.subscribe(INPUT, group=NATIVE_GROUP), tally.handled)),
            ]
            tasks.create_task(asyncio.to_thread(self._watch, ended))
            try:
                await self.heal()
                yield
                await self.heal()
                self._feeding = False
                await feeder
                await self._drain(log)
            except Stalled as stall:
                stage.history.stalls.append(str(stall))
            finally:
                ended.set()
                for task in (feeder, *readers):
                    task.cancel()
                for node in self._workers:
                    node.kill()
        stage.say(
            f"{len(tally.inputs)} inputs, {len(tally.outputs)} outputs, {len(self._errors())} errors met"
        )
        stage.say(f"{len(self._printed(worker.HUNG))} producers hung, and were replaced")
        if tally.inputs:  # or else it stalled before the end
            stage.history.failures += tally.violations()

    async def _feed(self, log) -> None:
        for number in count():
            if not self._feeding:
                return
            values = [b"%d.%d" % (number, partition) for partition in range(PARTITIONS[INPUT])]
            try:
                async with log.transaction() as transaction:
                    for partition, value in enumerate(values):
                        transaction.append(INPUT, value, partition=partition)
                self._tally.acknowledged += values
            except (plait.Unavailable, plait.OutcomeUnknown) as error:
                self._tally.errors.append(repr(error))
            await asyncio.sleep(FEED_SECONDS / self._pace)

    def _watch(self, ended: Event) -> None:
        options = {"group.id": "unused", "enable.auto.commit": False, "isolation.level": "read_committed"}
        places = [(VIEW, 0), *((OUTPUT, partition) for partition in range(PARTITIONS[OUTPUT]))]
        with closing(Consumer(worker.settings(self._servers) | options)) as consumer:
            consumer.assign([TopicPartition(*place, OFFSET_BEGINNING) for place in places])
            while not ended.is_set():
                for message in consumer.consume(1000, 0.2):
                    if message.error():
                        self._tally.errors.append(f"{message.topic()}: {message.error()}")
                    else:
                        self._tally.watched[message.topic()].append(message.value())

    async def _move_as_planned(self) -> None:
        """No client may see an error, and no group may rebalance."""
        stage, admin = self._stage, self._stage.admin

        async def drain(home: Node) -> None:
            number = await stage.id_of(home)
            await admin.drain_server(number)
            await self._until_moved(home)
            await admin.undrain_server(number)

        async def stop(home: Node) -> None:
            await home.stop()
            await self._until_moved(home)

        async def add_shard(home: Node) -> None:
            await admin.add_shard()
            for shard in await admin.shards():  # one of these has the coordinator
                if (shard.state, shard.primary) == ("open", home.address):
                    await admin.finalize_shard(shard.id)

        for move in (drain, stop, add_shard):
            before = await self._generations(), self._errors()
            stage.say(f"{move.__name__}, aimed at the coordinator")
            await move(await stage.until("a coordinator", self._home))
            await self.heal()
            if (after := (await self._generations(), self._errors())) != before:
                stage.history.failures.append(f"clients noticed {move.__name__}: {before} became {after}")

    async def _strike(self) -> None:
        """Whatever the seed: the coordinator dies with one worker, and another sleeps past its session."""
        stage = self._stage
        stage.say("kill, aimed at the coordinator and a worker")
        (await stage.until("a coordinator", self._home)).kill()
        self._workers[0].kill()
        await self.heal()
        stage.say("pause, aimed at the coordinator and a worker")
        (home := await stage.until("a coordinator", self._home)).pause()
        self._workers[1].pause()

        async def expelled() -> bool:
            return len((await stage.admin.describe_group(worker.GROUP)).members) < WORKERS

        await self._until_moved(home)
        home.revive()
        await stage.until("the sleeper's session to end", expelled)
        self.revive()

    async def kill_a_worker(self, stage: Stage, victim: Node) -> None:
        stage.random.choice(self._workers).kill()

    async def pause_a_worker(self, stage: Stage, victim: Node) -> None:
        """At times until it has lost its partitions, so that it wakes as a zombie."""
        stage.random.choice(self._workers).pause()
        await asyncio.sleep(stage.random.choice([0, worker.SESSION_MS / 1000 + 1]))

    def revive(self) -> None:
        for node in self._workers:
            node.revive()

    async def heal(self) -> None:
        """Until every worker is in the group, and records that are fed from now on come through."""
        stage, tally = self._stage, self._tally
        self.revive()
        await stage.heal()
        fed = len(tally.acknowledged)

        async def flowing() -> bool:
            with suppress(plait.NotFound):
                group = await stage.admin.describe_group(worker.GROUP)
                assert (group.state, len(group.members)) == ("Stable", WORKERS), group
                new = set(tally.acknowledged[fed : fed + PARTITIONS[INPUT]])
                assert new, "no input is acknowledged"
                assert new <= set(tally.handled), "Plait's group is behind"
                assert new <= set(map(source_of, tally.watched["subscribe"])), (
                    f"the workers are behind: {group}"
                )
                assert new <= set(map(source_of, tally.watched[OUTPUT])), "Kafka's consumer is behind"
                return True
            return False

        await stage.until("new outputs", flowing)

    async def _drain(self, log) -> None:
        stage, tally = self._stage, self._tally
        tally.inputs = [record.value async for record in log.read(INPUT)]

        async def through() -> bool:
            tally.outputs = [record.value async for record in log.read(OUTPUT)]
            assert set(tally.inputs) <= set(map(source_of, tally.outputs)), "some inputs have no output"
            assert set(tally.inputs) <= set(tally.handled), "Plait's group is behind"
            return all(len(values) >= len(tally.outputs) for values in tally.watched.values())

        await stage.until("the last outputs", through)
        written = sum(partition.end_offset for partition in (await log.describe_topic(OUTPUT)).partitions)
        stage.say(f"{written - len(tally.outputs)} outputs were aborted")
        if written == len(tally.outputs):
            stage.history.failures.append("no transaction was aborted, so the run shows nothing")

    async def _home(self) -> Node | None:
        return await self._stage.home_of(COORDINATOR)

    async def _until_moved(self, home: Node) -> None:
        async def moved() -> bool:
            return await self._home() not in (None, home)

        await self._stage.until("the coordinator to move", moved)

    async def _generations(self) -> dict[str, int]:
        groups = await self._stage.until("the groups", self._stage.admin.groups)
        return {group.name: group.generation for group in groups}

    def _errors(self) -> list[str]:
        return [*self._tally.errors, *self._printed(worker.ERROR)]

    def _printed(self, start: str) -> list[str]:
        lines = [line for node in self._workers for line in node.output.read_text().splitlines()]
        return [line for line in lines if line.startswith(start)]


async def _collect(reader, values: list[bytes]) -> None:
    async with aclosing(reader):
        async for record in reader:
            values.append(record.value)
