"""Compaction's judgement: learns each key's latest offset, and then says which records of a batch stay."""

import asyncio
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from hashlib import blake2b
from itertools import chain, islice

from plait.log.archive import Archive, stays
from plait.log.queries import Bounds, Selection
from plait.log.state import State, Topic
from plait.log.transactions import is_open
from plait.ordering.changes import Sweep
from plait.runtime.seams import Disk
from plait.storage.index import PARTITION_BITS, Entry
from plait.wire import records
from plait.wire.batch import read_header
from plait.wire.records import RawRecord

# A key this long is remembered by a hash this long, which no shorter key can be taken for.
HASH_BYTES = 24
# Others get their turns after this many records, or their worth of batches or bytes.
SLICE_RECORDS = 250
TURNS = 3  # of the event loop: enough for an append to be read, committed and answered
BATCH_WORTH_RECORDS = 10
RECORD_WORTH_BYTES = 200

Latest = dict[int, dict[bytes, int]]  # by partition and key, its latest offset


@dataclass(slots=True)
class Plan:
    """For one topic: where this server stood, and where it will once its files have been sifted."""

    old: Sweep
    new: Sweep
    latest: Latest = field(default_factory=dict)

    def reach(self, key: int) -> range:
        """The positions at which a partition may lose records."""
        if self.latest.get(key):
            return range(self.new.below)
        return range(self.old.cleared, self.new.cleared)


class Sieve:
    """For one sweep, which begins at cut `as_of`. It remembers at most `room` keys."""

    def __init__(self, state: State, disk: Disk, room: int) -> None:
        self._state = state
        self._disk = disk
        self._work = 0  # since the event loop's last turn
        self.as_of = state.head.cut
        self.room = room
        self.plans: dict[int, Plan] = {}  # by topic's number

    async def learn(
        self, archive: Archive, topic: Topic, keys: Collection[int], wanted: range, young: Bounds
    ) -> tuple[Latest, int]:
        """The latest offsets among some partitions' committed records, and the position that it came to.

        It stops early when it has no more room, at a young record, and at one of an open transaction.
        That may have its verdict, but Kafka's readers cannot see it yet, so they need what it replaces.
        """
        partitions = [partition for partition in topic.partitions if partition.key in keys]
        shards = sorted({stay.shard for p in partitions for stay in stays(p, p.start_offset)})
        selection = Selection([topic.number], {p.key: 0 for p in partitions}, for_reader=True)
        learnt: Latest = {}
        position, blocked = wanted.start, False
        while position < wanted.stop and not blocked:
            found, end, blocked, _ = await archive.scan(shards, selection, position, wanted.stop)
            for entry, batch in found:
                if young.passed_by(entry) or is_open(self._state, read_header(batch), entry.position):
                    return learnt, max(position, entry.position)
                latest, shift = learnt.setdefault(entry.key, {}), entry.position - entry.offset
                first, stop = position - shift, wanted.stop - shift
                for some in _slices(plain := records.uncompressed(batch)):
                    for name, record in zip(_names(some), some, strict=True):
                        if name is not None and first <= (offset := record.offset) < stop:
                            if name not in latest:
                                if not self.room:
                                    return learnt, offset + shift
                                self.room -= 1
                            latest[name] = offset
                    await self._take_turns(some, plain)
            position = max(position, end)
            await asyncio.sleep(0)
        return learnt, position

    def touches(self, entry: Entry) -> bool:
        """Whether the batch may lose records."""
        plan = self.plans.get(entry.key >> PARTITION_BITS)
        topic = self._state.topics_by_number.get(entry.key >> PARTITION_BITS)
        if not (plan and topic) or topic.configured > self.as_of:
            return False
        reach = plan.reach(entry.key)
        return bool(reach) and entry.position < reach.stop and entry.position + entry.count > reach.start

    async def thins(self, entry: Entry, batch: memoryview) -> bool:
        return self.touches(entry) and not all(await self._judge(entry, records.uncompressed(batch)))

    async def sift(self, entry: Entry, batch: memoryview) -> memoryview | None:
        """What is left of a batch."""
        if not self.touches(entry):
            return batch
        plain = records.uncompressed(batch)
        kept = await self._judge(entry, plain)
        if all(kept):
            return batch
        if not any(kept):
            return None
        thin = partial(records.thinned, batch, plain, kept)
        small = len(kept) + len(plain) // RECORD_WORTH_BYTES <= SLICE_RECORDS
        return thin() if small else await self._disk.run(thin)

    async def _judge(self, entry: Entry, plain: memoryview) -> list[bool]:
        plan = self.plans[entry.key >> PARTITION_BITS]
        latest = plan.latest.get(entry.key, {}).get
        cleared = plan.new.cleared - entry.position + entry.offset  # as an offset
        kept: list[bool] = []
        for some in _slices(plain):
            kept += [
                name is None
                or (
                    latest(name, 0) <= record.offset
                    and (record.offset >= cleared or record.value is not None)
                )
                for name, record in zip(_names(some), some, strict=True)
            ]
            await self._take_turns(some, plain)
        return kept

    async def _take_turns(self, some: list[RawRecord], plain: memoryview) -> None:
        self._work += len(some) + BATCH_WORTH_RECORDS + len(plain) // RECORD_WORTH_BYTES
        if self._work >= SLICE_RECORDS:
            self._work = 0
            for _ in range(TURNS):
                await asyncio.sleep(0)


def _slices(plain: memoryview) -> Iterator[list[RawRecord]]:
    rest = chain(records.records(plain))  # the parser itself cannot be resumed
    while some := list(islice(rest, SLICE_RECORDS)):
        yield some


def _names(some: list[RawRecord]) -> list[bytes | None]:
    return [
        key
        if (key := record.key) is None or len(key) < HASH_BYTES
        else blake2b(key, digest_size=HASH_BYTES).digest()
        for record in some
    ]
