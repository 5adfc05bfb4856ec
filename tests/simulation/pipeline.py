"""Work over Kafka's protocol: consume, transform and produce in transactions, each output exactly once."""

import asyncio
from collections import Counter
from contextlib import closing, suppress

from plait.client.assignors import round_robin
from plait.wire import records
from plait.wire.kafka import consumer
from plait.wire.kafka.codes import Code
from tests.simulation import topics
from tests.simulation.client import Client
from tests.simulation.groups import GROUP, Feeder, GroupWork
from tests.simulation.history import Scan, Sighting, Write, require
from tests.simulation.host import Host
from tests.simulation.kafka_client import KafkaClient, Place, Refused
from tests.simulation.waiting import PATIENT_TIMEOUT_SECONDS, eventually
from tests.simulation.work import Actor

INPUT = topics.KEPT[1]
OUTPUTS = (topics.KEPT[0], topics.TRIMMED)  # which this work never trims
OUTPUT_PLACES = [(topic, index) for topic in OUTPUTS for index in range(topics.PARTITIONS[topic])]
SHORT_SESSIONS_MS = [1000, 1000, 1000, 2000]
SHORT_TRANSACTIONS_MS = [1000, 5000]
WAKING_SECONDS = 2  # after the work's end, so that zombies get their turn
PATIENT_MS = PATIENT_TIMEOUT_SECONDS * 1000
OUT_OF_GROUP = (Code.REBALANCE_IN_PROGRESS, Code.ILLEGAL_GENERATION, Code.UNKNOWN_MEMBER_ID)
FENCED = (Code.PRODUCER_FENCED, Code.INVALID_PRODUCER_EPOCH)


class PipelineWork(GroupWork):
    NEEDS_PRODUCERS_KEPT = True  # Kafka's rule lets a forgotten producer repeat a batch
    INPUTS = (INPUT,)

    def __init__(self, world, *, calm: bool) -> None:
        super().__init__(world, calm=calm)
        self.sources: dict[bytes, bytes] = {}  # by each output that was ever sent, its input
        self.fetched: list[tuple[Place, list[bytes]]] = []  # what each consumer of a partition was given

    def cast(self, clients: int) -> list[Actor]:
        names = [f"worker-{n}" for n in range(clients)]
        twins = names[:1] if not self.calm and self.world.random("twins").random() < 0.5 else []
        return [Feeder(self), Watcher(self), *(Worker(self, name) for name in names + twins)]

    async def conclude(self, client: Client) -> None:
        inputs = (await client.read(INPUT, position=0)).records
        last = Transformer(self, client, client.host, "last", hostile=False)
        ends = {record.partition: record.offset + 1 for record in inputs}
        draining = asyncio.create_task(last.run())
        await eventually(
            lambda: draining.done() or all(last.offsets.get(p, 0) >= end for p, end in ends.items()),
            "a pipeline never gets through its input",
        )
        draining.cancel()
        with suppress(asyncio.CancelledError):
            await draining
        await self.look(client)
        outputs = (await client.read(*OUTPUTS, position=0)).records
        shown = {output.value for output in outputs}
        for write in map(self.world.history.writes.get, self.sources):
            require(write.outcome != "stored" or write.value in shown, "a committed output was lost", write)
        made = Counter(self.sources[output.value] for output in outputs)
        for record in inputs:
            count = made[record.value]
            require(count == 1, f"an input has {count} outputs, not exactly one", record[2:])
        self.check_offsets(inputs)
        for place, values in self.fetched:
            expected = [output.value for output in outputs if (output.topic, output.partition) == place]
            require(values == expected[: len(values)], "a read_committed consumer was misled", place)


class Worker(Actor):
    """Its restarts, and its twin if it has one, share its transactional id."""

    def __init__(self, work: PipelineWork, name: str) -> None:
        super().__init__(work)
        self._name = name

    async def act(self) -> None:
        work = self._work
        transformer = Transformer(work, self._client, self.host, self._name, hostile=not work.calm)
        with suppress(TimeoutError):
            async with asyncio.timeout(work.until - self._world.now + (0 if work.calm else WAKING_SECONDS)):
                await transformer.run()
        await transformer.leave()


class Watcher(Actor):
    """Follows the outputs by partition, by ordered view, and with Plait's own client."""

    async def act(self) -> None:
        place = self._random.choice(OUTPUT_PLACES)
        with suppress(TimeoutError):
            async with asyncio.timeout(self._work.until - self._world.now):
                await asyncio.gather(
                    self._follow_partition(place),
                    self._follow_view(self._random.choice(OUTPUTS)),
                    self._repeat([lambda: self._client.read(*OUTPUTS, follow=True)], 0.1, cancel_chance=0),
                )

    async def _follow_partition(self, place: Place) -> None:
        self._work.fetched.append((place, values := []))
        async for record in self._follow(place):
            self._client.sighted(
                Sighting(self._world.now, record.value, place[0], None, place[1], record.offset)
            )
            values.append(record.value)

    async def _follow_view(self, topic: str) -> None:
        self._world.history.scans.append(scan := Scan((topic,), self._world.now, 0))
        async for record in self._follow((f"{topic}.ordered", 0)):
            scan.records.append(
                self._client.sighted(Sighting(self._world.now, record.value, topic, record.offset))
            )
            self._world.seen["ordered view read"] += 1

    async def _follow(self, place: Place):
        offset = 0
        with closing(KafkaClient(self._world, self.host)) as kafka:
            while True:
                try:
                    found, offset = await kafka.fetch(place, offset, wait_ms=1000)
                except Refused as refusal:  # a view begins at its first record
                    start = refusal.reply.responses[0].partitions[0].log_start_offset
                    if refusal.code != Code.OFFSET_OUT_OF_RANGE or start <= offset:
                        raise
                    found, offset = [], start
                for record in found:
                    yield record


class Transformer:
    """One run of the loop. If `hostile`, its timeouts are short, and now and then it sleeps through them."""

    def __init__(self, work: PipelineWork, client: Client, host: Host, name: str, *, hostile: bool) -> None:
        self._work = work
        self._world = work.world
        self._client = client
        self._random = host.random
        self._kafka = KafkaClient(work.world, host)
        self._name = name
        self._hostile = hostile
        self._producer = self._epoch = self._generation = -1
        self._member = ""
        self._sequences: Counter[Place] = Counter()
        self.offsets: dict[int, int] = {}  # by assigned partition

    async def run(self) -> None:
        with closing(self._kafka):
            while True:
                try:
                    await self.init()
                    while True:
                        await self._serve_generation()
                except Refused as refusal:
                    if refusal.code not in FENCED:
                        raise
                    self._world.seen["producer fenced"] += 1
                    self._world.seen["call failed"] += 1
                    self._producer = self._epoch = -1  # as after a restart
                    await asyncio.sleep(self._random.uniform(0, 1))

    async def leave(self) -> None:
        """What it leaves open is for the timeouts to end."""
        if not self._hostile:
            with closing(self._kafka), suppress(Refused):
                self._kafka = KafkaClient(self._world, self._client.host)
                self._producer = self._epoch = -1
                await self.init()
                await self._kafka.coordinate("LeaveGroup", group_id=GROUP, member_id=self._member)

    async def init(self) -> None:
        timeout_ms = self._patience_ms(SHORT_TRANSACTIONS_MS)
        reply = await self._as_writer("InitProducerId", transaction_timeout_ms=timeout_ms)
        self._producer, self._epoch = reply.producer_id, reply.producer_epoch
        self._sequences.clear()

    async def _serve_generation(self) -> None:
        try:
            await self._join()
            while True:
                await self._as_member("Heartbeat")
                busy = False
                for partition in self.offsets:
                    busy |= await self._step(partition)
                await asyncio.sleep(0 if busy else 0.3)
        except Refused as refusal:
            if refusal.code == Code.MEMBER_ID_REQUIRED:
                self._member = refusal.reply.member_id
            elif refusal.code == Code.UNKNOWN_MEMBER_ID:
                self._member = ""
            elif refusal.code not in OUT_OF_GROUP:
                raise

    async def _join(self) -> None:
        self.offsets, patience_ms = {}, self._patience_ms(SHORT_SESSIONS_MS)
        joined = await self._kafka.coordinate(
            "JoinGroup",
            group_id=GROUP,
            session_timeout_ms=patience_ms,
            rebalance_timeout_ms=patience_ms,
            member_id=self._member,
            protocol_type=consumer.PROTOCOL_TYPE,
            protocols=[("roundrobin", consumer.encode_subscription([INPUT]))],
        )
        self._generation = joined.generation_id
        wishes = {member.member_id: [INPUT] for member in joined.members}
        shares = round_robin(wishes, {INPUT: topics.PARTITIONS[INPUT]}) if wishes else {}
        given = [(member, consumer.encode_assignment(share)) for member, share in shares.items()]
        synced = await self._as_member("SyncGroup", assignments=given)
        mine = consumer.decode_assignment(bytes(synced.assignment)).get(INPUT, [])
        found = await self._kafka.coordinate(
            "OffsetFetch", group_id=GROUP, topics=[(INPUT, mine)], require_stable=True
        )
        self.offsets = {p.partition_index: max(p.committed_offset, 0) for p in found.topics[0].partitions}

    async def _step(self, partition: int) -> bool:
        found, following = await self._kafka.fetch((INPUT, partition), self.offsets[partition])
        for record in found:
            seen = Sighting(self._world.now, record.value, INPUT, None, partition, record.offset)
            self._work.note(self._client.sighted(seen))
        if not found or await self.transact([record.value for record in found], partition, following):
            self.offsets[partition] = following
        return bool(found)

    async def transact(self, inputs: list[bytes], partition: int, following: int) -> bool:
        writes = await self.produce(inputs)
        await self._dawdle(0.2)
        await self._as_writer("AddOffsetsToTxn", group_id=GROUP)
        try:
            await self._as_writer(
                "TxnOffsetCommit", **self._membership(), topics=[(INPUT, [(partition, following, -1, "")])]
            )
        except Refused as refusal:
            if refusal.code in OUT_OF_GROUP:
                self._world.seen["member fenced"] += 1
                self._world.seen["call failed"] += 1
                await self.init()  # which aborts
            raise
        await self._dawdle(0.05)
        commit = self._random.random() < 0.8
        await self.end(writes, commit=commit)
        return commit

    async def produce(self, inputs: list[bytes]) -> list[Write]:
        places = self._random.choices(OUTPUT_PLACES, k=len(inputs))
        writes = self._client.begin_together([(topic, None, index) for topic, index in places])
        for write, source in zip(writes, inputs, strict=True):
            write.outcome = "refused"  # so it may not be read, until its commit is asked for
            self._work.sources[write.value] = source
        for place in dict.fromkeys(places):
            await self._kafka.coordinate(
                "AddPartitionsToTxn",
                **{f"v3_and_below_{name}": value for name, value in self._identity().items()},
                v3_and_below_topics=[(place[0], [place[1]])],
            )
            builder = records.new_builder(
                self._producer, self._sequences[place], self._epoch, transactional=True
            )
            values = [write.value for write in writes if (write.topic, write.partition) == place]
            for number, value in enumerate(values):
                builder.append(number, self._client.host.now_ms(), None, value, [])
            await self._kafka.produce(place, bytes(builder.build()), self._name)
            self._sequences[place] += len(values)
        return writes

    async def end(self, writes: list[Write], *, commit: bool) -> None:
        def mark(outcome: str) -> None:
            for write in writes if commit else ():
                write.outcome = outcome

        mark("unknown")
        try:
            await self._as_writer("EndTxn", committed=commit)
        except Refused as refusal:
            mark("unknown" if refusal.retried else "refused")
            raise
        mark("stored")
        self._world.seen[f"Kafka transaction {'committed' if commit else 'aborted'}"] += 1

    async def _dawdle(self, chance: float) -> None:
        """With heartbeats only its transaction times out, and without them its session may."""
        if self._hostile and self._random.random() < chance:
            beats = self._random.random() < 0.3
            for _ in range(self._random.randint(5, 10)):
                await asyncio.sleep(0.3)
                with suppress(Refused):
                    await (self._as_member("Heartbeat") if beats else asyncio.sleep(0))

    def _patience_ms(self, short: list[int]) -> int:
        return self._random.choice(short) if self._hostile else PATIENT_MS

    def _identity(self) -> dict[str, object]:
        return {"transactional_id": self._name, "producer_id": self._producer, "producer_epoch": self._epoch}

    def _membership(self) -> dict[str, object]:
        return {"group_id": GROUP, "generation_id": self._generation, "member_id": self._member}

    async def _as_writer(self, name: str, **fields):
        return await self._kafka.coordinate(name, **self._identity(), **fields)

    async def _as_member(self, name: str, **fields):
        return await self._kafka.coordinate(name, **self._membership(), **fields)
