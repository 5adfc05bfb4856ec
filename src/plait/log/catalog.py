"""What each change of configuration does to the state. Live operation and replay both come here."""

import heapq
from collections.abc import Iterator
from typing import assert_never

from msgspec.structs import replace

from plait.errors import Conflict, NotFound, TooLarge
from plait.log.state import Partition, Removal, Shard, State, Topic
from plait.ordering import changes
from plait.storage.index import partition_key

MAX_PARTITIONS = 100_000
MAX_OPEN_SHARDS = 10_000
MAX_DELETED_TOPICS_LISTED = 10_000


def apply_change(state: State, change: changes.Change) -> Topic | Shard:
    """Returns what was changed. Raises an Error, with nothing changed, if the change does not fit."""
    match change:
        case changes.AddShard():
            return _add_shard(state, change.token)
        case changes.FinalizeShard():
            return _finalize_shard(state, change.id)
        case changes.CreateTopic():
            return _create_topic(state, change)
        case changes.ConfigureTopic():
            return _configure_topic(state, state.topic(change.id), change)
        case changes.DeleteTopic():
            return _delete_topic(state, state.topic(change.id))
        case changes.TrimTopic():
            return _trim(state, state.topic(change.id), change)
        case _:
            assert_never(change)


def _add_shard(state: State, token: int) -> Shard:
    for shard in state.shards.values():
        if shard.token == token:
            return shard
    homes = _homes(state)
    if len(homes) >= MAX_OPEN_SHARDS:
        raise TooLarge(f"there are already {MAX_OPEN_SHARDS} open shards, which is the limit")
    shard = _open_shard(state, token)
    for _ in range(len(state.partitions) // (len(homes) + 1)):
        _move(state, max(homes.values(), key=len).pop(), shard.id)
    return shard


def _finalize_shard(state: State, shard_id: int) -> Shard:
    shard = state.shards.get(shard_id)
    if shard is None:
        raise NotFound(f"there is no shard {shard_id}")
    if shard.final_cut is None:
        leaving = _homes(state)[shard_id]
        shard.final_cut = state.layout = state.head.cut
        if not state.open_shards():
            _open_shard(state, token=-1)
        for partition, home in zip(leaving, _least_loaded(state), strict=False):
            _move(state, partition, home)
    return shard


def _open_shard(state: State, token: int) -> Shard:
    shard = Shard(len(state.shards), token)
    state.shards[shard.id] = shard
    state.layout = state.head.cut
    return shard


def _homes(state: State) -> dict[int, list[Partition]]:
    homes: dict[int, list[Partition]] = {shard: [] for shard in state.open_shards()}
    for partition in state.partitions.values():
        homes[partition.home].append(partition)
    return homes


def _least_loaded(state: State) -> Iterator[int]:
    """Homes for new partitions, each the open shard that then has the fewest."""
    loads = sorted((state.shards[shard].partitions, shard) for shard in state.open_shards())
    while True:
        load, shard = loads[0]
        yield shard
        heapq.heapreplace(loads, (load + 1, shard))


def _move(state: State, partition: Partition, home: int) -> None:
    state.shards[partition.home].partitions -= 1
    state.shards[home].partitions += 1
    partition.home = home
    partition.leader_epoch += 1


def _create_topic(state: State, change: changes.CreateTopic) -> Topic:
    topic = state.topics.get(change.name) or state.topics_by_id.get(change.id)
    if topic:
        if (topic.name, topic.id) == (change.name, change.id):
            return topic
        raise Conflict(f"topic {topic.name!r} already exists, with {len(topic.partitions)} partition(s)")
    if len(state.partitions) + change.partitions > MAX_PARTITIONS:
        raise TooLarge(f"the log may have at most {MAX_PARTITIONS} partitions in all")
    number = state.topics_created
    partitions = [
        Partition(partition_key(number, index), home)
        for index, home in zip(range(change.partitions), _least_loaded(state), strict=False)
    ]
    topic = Topic(change.name, change.id, number, change.retention, partitions, configured=state.head.cut)
    state.topics[topic.name] = state.topics_by_id[topic.id] = state.topics_by_number[number] = topic
    for partition in partitions:
        state.partitions[partition.key] = partition
        state.shards[partition.home].partitions += 1
    state.topics_created += 1
    state.layout = state.head.cut
    return topic


def _configure_topic(state: State, topic: Topic, change: changes.ConfigureTopic) -> Topic:
    if change.as_of is not None and topic.configured > change.as_of:
        raise Conflict(f"topic {topic.name!r} has been configured meanwhile")
    topic.retention = replace(topic.retention, **{str(k): v for k, v in change.retention.items()})
    topic.configured = state.layout = state.head.cut
    return topic


def _delete_topic(state: State, topic: Topic) -> Topic:
    del state.topics[topic.name], state.topics_by_id[topic.id], state.topics_by_number[topic.number]
    deleted = state.deleted_topics
    removal = deleted.pop(topic.name, Removal())
    for partition in topic.partitions:
        del state.partitions[partition.key]
        state.shards[partition.home].partitions -= 1
        if partition.end_offset:
            removal = removal.widened(
                Removal(state.head.cut, partition.first_position, partition.end_position)
            )
    if removal.below:
        deleted[topic.name] = removal
        state.last_removal_cut = state.head.cut
    if len(deleted) > MAX_DELETED_TOPICS_LISTED:
        oldest = deleted.pop(next(name for name in deleted if name))
        deleted[""] = deleted.get("", Removal()).widened(oldest)
    state.layout = state.head.cut
    return topic


def _trim(state: State, topic: Topic, change: changes.TrimTopic) -> Topic:
    if change.policy in (None, topic.retention):
        for start in change.starts:
            partition = topic.partitions[start.partition]
            if start.offset > partition.start_offset:
                partition.start_offset = start.offset
                partition.start_bytes = start.bytes_before
                partition.removal = Removal(state.head.cut, partition.first_position, start.position)
                topic.removal = topic.removal.widened(partition.removal)
                state.last_removal_cut = state.head.cut
    return topic
