"""Which shard is each partition's home, and how it moves.

Replay runs these rules again, so they are part of the stored format: a new rule needs a new kind of change.
"""

import heapq
from collections.abc import Iterator
from itertools import repeat

from msgspec.structs import replace

from plait.log.state import NO_SHARD, Partition, Shard, State, Stint
from plait.ordering.changes import Progress
from plait.wire.topics import Pin


def new_homes(state: State, pin: Pin) -> Iterator[int]:
    """Homes for new partitions, each the allowed shard that then has the fewest."""
    loads = sorted((shard.partitions, shard.id) for shard in _allowed(state, pin))
    while loads:
        load, shard = loads[0]
        yield shard
        heapq.heapreplace(loads, (load + 1, shard))
    yield from repeat(NO_SHARD)


def rebalance(state: State) -> None:
    """Spread the partitions evenly over the open shards that their topics allow, moving as few as can be."""
    by_pin: dict[Pin, list[Partition]] = {}
    for topic in state.topics.values():
        by_pin.setdefault(topic.pin, []).extend(topic.partitions)
    for pin, partitions in by_pin.items():
        _spread(state, partitions, _allowed(state, pin))


def hand_over(state: State, partition: Partition, end: Progress) -> None:
    """End the partition's stay on its old shard, and begin the one on its home."""
    began = partition.stints[-1].offset if partition.stints else 0
    if end.offset > max(began, partition.start_offset):
        partition.stints.append(
            Stint(
                partition.shard,
                partition.epoch,
                end.offset,
                end.bytes,
                end.position,
                end.peak_timestamp,
                end.appended_ms,
            )
        )
    partition.shard, partition.epoch = partition.home, partition.leader_epoch
    producers = dict(end.producers) if state.knows_end_of(partition) else {}
    partition.end = replace(end, producers=producers, undecided=dict(end.undecided))
    partition.settled_ms = state.head.time_ms if state.servers else 0
    state.moving.pop(partition.key, None)
    state.layout = state.head.cut


def count_home(state: State, partition: Partition, change: int) -> None:
    if partition.home != NO_SHARD:
        state.shards[partition.home].partitions += change


def _allowed(state: State, pin: Pin) -> list[Shard]:
    if not state.servers or pin == Pin():
        return list(state.open_shards.values())
    servers = state.servers
    return [s for s in state.open_shards.values() if pin.allows(s.replicas[0], servers[s.replicas[0]].zone)]


def _spread(state: State, partitions: list[Partition], shards: list[Shard]) -> None:
    homes: dict[int, list[Partition]] = {shard.id: [] for shard in shards}
    loose: list[Partition] = []
    for partition in partitions:
        homes.get(partition.home, loose).append(partition)
    if not homes:
        for partition in loose:
            if partition.home != NO_SHARD:
                _move(state, partition, NO_SHARD)
        return

    share, extra = divmod(len(partitions), len(homes))
    room: dict[int, list[int]] = {}  # by primary: a shard's id for each partition that it lacks
    for rank, shard in enumerate(sorted(shards, key=lambda shard: -len(homes[shard.id]))):
        quota, held = share + (rank < extra), homes[shard.id]
        if len(held) > quota:  # the highest indexes go, so that every topic is spread
            loose += sorted(held, key=lambda partition: partition.index)[quota:]
        room.setdefault(shard.replicas[0], []).extend([shard.id] * (quota - len(held)))
    # Staying with its primary spares a partition's clients a new connection.
    strangers = []
    for partition in loose:
        nearby = partition.home != NO_SHARD and room.get(state.shards[partition.home].replicas[0])
        if nearby:
            _move(state, partition, nearby.pop())
        else:
            strangers.append(partition)
    strangers.sort(key=lambda partition: partition.index)
    for partition, home in zip(strangers, [home for free in room.values() for home in free], strict=True):
        _move(state, partition, home)


def _move(state: State, partition: Partition, home: int) -> None:
    count_home(state, partition, -1)
    partition.home = home
    count_home(state, partition, +1)
    partition.leader_epoch += 1
    state.moving[partition.key] = partition
    if not state.servers or partition.shard == NO_SHARD:  # every server knows where it ended
        hand_over(state, partition, partition.end)
