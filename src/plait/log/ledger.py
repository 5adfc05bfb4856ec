"""Applies cuts: gives written batches their positions, and brings the state and the index up to date."""

from collections import deque
from collections.abc import Iterable, Iterator

from msgspec import Struct

from plait.errors import Corrupt, Moved, NotFound, Removed, StaleProducer
from plait.log import catalog, membership, producers, transactions
from plait.log.append import Append
from plait.log.catalog import ChangeResult
from plait.log.recent import Recent
from plait.log.state import Partition, State
from plait.ordering.cut import Cut
from plait.ordering.sequencer import Durable
from plait.storage.index import PARTITION_BITS, Entry, OpenIndex, Stray
from plait.wire.batch import NO_PRODUCER, TRANSACTIONAL

OLD_COPY = (
    "this data directory lacks records that the server had synced: it is an old copy, or was rolled back"
)


class Snapshot(Struct, array_like=True, tag=1):
    """Another server's state, for one that has missed cuts which the box no longer holds."""

    checkpoint: bytes


def durable_of(appends: Iterable[Append], state: State) -> dict[int, Durable]:
    """How far the open shards reach with these batches, which follow their ordered ones."""
    shards: dict[int, Durable] = {}
    for append in appends:
        durable = shards.get(append.shard)
        if durable is None:
            if append.shard not in state.open_shards:
                continue
            durable = shards[append.shard] = Durable(state.shards[append.shard].length, {})
        durable.length += append.header.count
        durable.topics[append.key >> PARTITION_BITS] = durable.length
    return shards


class Ledger:
    """Live operation and replay both go through `stage` and `apply`, so they cannot differ."""

    def __init__(self, state: State) -> None:
        self.state = state
        self._written: dict[int, deque[Append]] = {}  # by shard, not yet in a cut
        self.recent = Recent()

    def stage(self, append: Append, index: OpenIndex) -> None:
        if self.is_final(append.shard):
            void(append)
            index.add_stray(_useless(append))
        elif (written := self._written.get(append.shard)) is None:
            self._written[append.shard] = deque((append,))
        else:
            written.append(append)

    def is_final(self, shard: int) -> bool:
        """A backup can be sent a shard's batches before the cut that opens it."""
        return shard < self.state.shards_opened and shard not in self.state.open_shards

    def unordered(self) -> Iterator[Append]:
        for written in self._written.values():
            yield from written

    def carried(self) -> list[Stray]:
        """What the unordered batches leave behind, when they are written again in the next segment."""
        return [
            _useless(append)  # it may be aborted, which no trim would show
            if append.header.attributes & TRANSACTIONAL
            else Stray(append.key, append.offset, len(append.data))
            for append in self.unordered()
        ]

    def durable(self) -> dict[int, Durable]:
        return durable_of(self.unordered(), self.state)

    def apply(self, cut: Cut, index: OpenIndex) -> list[ChangeResult]:
        state, head = self.state, self.state.head
        if (cut.number, cut.previous, cut.start) != (head.cut + 1, head.id, head.tail):
            raise Corrupt(f"cut {cut.number} at position {cut.start} does not follow cut {head.cut}")
        for number, position, end in cut.shares():
            shard = state.shards[number]
            if state.me in shard.replicas:
                self._order(number, position, end, cut.time_ms, index)
            else:
                self.recent.clear()
            if not shard.length:
                shard.first_position = position
            shard.length += end - position
            shard.end_position = head.tail = end
        for number, end in cut.topic_ends.items():
            if topic := state.topics_by_number.get(number):
                if not topic.end_position:
                    topic.first_position = cut.start
                topic.end_position = end
        head.cut, head.id, head.time_ms = cut.number, cut.id, cut.time_ms

        results: list[ChangeResult] = []
        if cut.proposals:
            aborts = state.aborts
            results = catalog.apply_changes(state, [p.change for p in cut.proposals])
            if state.aborts != aborts:
                self.recent.clear()
            if cut.reconfigures:
                self._void_final(index)
        if state.servers:
            state.boxed_cuts[cut.number] = cut
        return results

    def adopt(self, snapshot: Snapshot, index: OpenIndex) -> None:
        """Skip to another server's state. None of the cuts in between may concern this server's records."""
        state, theirs = self.state, State.restore(snapshot.checkpoint)
        theirs.make_mine(state.owner)
        if (me := theirs.servers.get(theirs.me)) and me.role == "removed":
            raise Removed(membership.removed(me))
        for shard in theirs.shards.values():
            mine = state.shards.get(shard.id)
            if theirs.me in shard.replicas and shard.length != (mine.length if mine else 0):
                raise Corrupt(OLD_COPY)
        for key, partition in theirs.partitions.items():
            if partition.shard in theirs.shards and theirs.knows_end_of(partition):
                known = state.partitions.get(key)
                if known is None or known.epoch != partition.epoch:
                    raise Corrupt(OLD_COPY)
                partition.end = known.end
        for name in State.__struct_fields__:
            setattr(state, name, getattr(theirs, name))
        state.__post_init__()
        self.recent.clear()
        self._void_final(index)

    def _order(self, shard: int, position: int, end: int, time_ms: int, index: OpenIndex) -> None:
        written, partitions = self._written.get(shard), self.state.partitions
        while position < end and written:
            append = written.popleft()
            if partition := partitions.get(append.key):
                append.position = position
                if entry := _record(self.state, partition, append, time_ms):
                    index.add(entry)
                    self.recent.add(entry, append)
            else:
                append.void = NotFound("the topic has been deleted")
            if append.void:
                index.add_stray(_useless(append))
            position += append.header.count
        if position != end:
            raise Corrupt(OLD_COPY)
        if not written:
            del self._written[shard]

    def _void_final(self, index: OpenIndex) -> None:
        """What lies beyond a shard's final cut was never acknowledged or read."""
        for shard in [shard for shard in self._written if self.is_final(shard)]:
            for append in self._written.pop(shard):
                void(append)
                index.add_stray(_useless(append))


def _useless(append: Append) -> Stray:
    return Stray(append.key, 0, len(append.data))


def void(append: Append) -> None:
    append.void = Moved(f"shard {append.shard} was finalized before it had ordered the batch", "replicas")


def _record(state: State, partition: Partition, append: Append, time_ms: int) -> Entry | None:
    """Returns its row for the index, unless it is refused."""
    header, end, size = append.header, partition.end, len(append.data)
    if (append.offset, append.leader_epoch) != (end.offset, partition.epoch):
        raise Corrupt(f"position {append.position} has offset {append.offset}, but {end.offset} is next")
    if not append.offset:
        end.first_position = append.position
    end.appended_ms = time_ms  # even if it is refused, or retention would take its offsets for old ones
    if header.attributes & TRANSACTIONAL and not transactions.enlist(
        state, partition, header, append.position
    ):
        # Its offsets stay empty: the batches behind it were stamped already.
        append.void = StaleProducer(
            "the producer has no transaction open in this partition; it may have timed out"
        )
        end.offset, end.position = end.offset + header.count, append.position + header.count
        return None
    if header.max_timestamp > end.peak_timestamp:
        end.peak_timestamp = header.max_timestamp
    entry = Entry(
        append.position,
        append.key,
        append.offset,
        header.max_timestamp,
        end.peak_timestamp,
        time_ms,
        end.bytes,
        append.location,
        size,
        header.count,
        append.shard,
        append.leader_epoch,
        header.crc,
    )
    end.offset += header.count
    end.bytes += size
    end.position = append.position + header.count
    if header.producer != NO_PRODUCER:
        producers.remember(end, append, time_ms)
    return entry
