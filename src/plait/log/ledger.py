"""Applies cuts: gives written batches their positions, and brings the state and the index up to date."""

from collections import defaultdict, deque

from plait.errors import Corrupt, Error
from plait.log import catalog, producers
from plait.log.append import Append
from plait.log.state import Shard, State, Topic
from plait.ordering.cut import Cut
from plait.storage.index import Entry, OpenIndex
from plait.wire.batch import NO_PRODUCER

ChangeResult = Topic | Shard | Error


class Ledger:
    """Live operation and replay both go through `stage` and `apply`, so they cannot differ."""

    def __init__(self, state: State) -> None:
        self.state = state
        self._written: defaultdict[int, deque[Append]] = defaultdict(deque)  # by shard, not yet in a cut

    def stage(self, append: Append) -> None:
        self._written[append.shard].append(append)

    def apply(self, cut: Cut, index: OpenIndex) -> list[ChangeResult]:
        state, head = self.state, self.state.head
        if (cut.number, cut.start) != (head.cut + 1, head.tail):
            raise Corrupt(f"cut {cut.number} at position {cut.start} does not follow cut {head.cut}")
        for shard, position, end in cut.shares():
            state.shards[shard].length += end - position
            written = self._written[shard]
            while position < end and written:
                position = _order(written.popleft(), position, cut.time_ms, index)
            if position != end:
                raise Corrupt(f"cut {cut.number} does not match the batches of shard {shard}")
            head.tail = end
        head.cut, head.time_ms = cut.number, cut.time_ms

        results: list[ChangeResult] = []
        for change in cut.changes:
            try:
                results.append(catalog.apply_change(state, change))
            except Error as refusal:
                results.append(refusal)
        return results


def _order(append: Append, position: int, time_ms: int, index: OpenIndex) -> int:
    partition, header = append.partition, append.header
    if append.offset != partition.end_offset:
        raise Corrupt(f"position {position} has offset {append.offset}, but {partition.end_offset} is next")
    append.position = position
    size = len(append.data)
    if not append.offset:
        partition.first_position = position
    if header.max_timestamp > partition.peak_timestamp:
        partition.peak_timestamp = header.max_timestamp
    index.add(
        Entry(
            position,
            partition.key,
            append.offset,
            header.max_timestamp,
            partition.peak_timestamp,
            time_ms,
            partition.end_bytes,
            append.location,
            size,
            header.count,
            append.shard,
            append.leader_epoch,
            header.crc,
        )
    )
    partition.end_offset += header.count
    partition.end_bytes += size
    partition.end_position = position + header.count
    if header.producer != NO_PRODUCER:
        producers.remember(append, time_ms)
    return partition.end_position
