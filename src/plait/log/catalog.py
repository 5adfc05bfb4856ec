"""What each change of configuration does to the state. Live operation and replay both come here.

A change is judged only once it is in a cut, which no server can pass by. So whatever it names is looked up
first, and if that fails it is refused with nothing changed.
"""

from collections.abc import Iterable
from itertools import islice
from typing import assert_never

from msgspec import UNSET
from msgspec.structs import replace

from plait.errors import Conflict, Denied, Error, Invalid, NotFound, TooLarge
from plait.log import backups, membership, placement, shards, transactions, users, watermarks
from plait.log.state import Partition, Removal, Server, Shard, State, Topic, Transaction
from plait.ordering import changes
from plait.storage.index import partition_key
from plait.wire.topics import Pin

MAX_PARTITIONS = 100_000
MAX_DELETED_TOPICS_LISTED = 10_000
MAX_DELETED_TOPIC_IDS = 1000
MAX_HOLDS_PER_TOPIC = 1000

# What was changed, or why nothing was.
ChangeResult = Topic | Shard | Server | Transaction | bool | Error | None
_MAY_MOVE_HOMES = (
    changes.AddShard,
    changes.FinalizeShard,
    changes.Join,
    changes.MarkDown,
    changes.SetRole,
    changes.Recovered,
)
_KEEP_LAYOUT = (
    changes.TrimTopic,
    changes.HoldTopic,
    changes.EditUser,
    changes.Prune,
    changes.TakeOver,
    *changes.ROUTINE_CHANGES,
)


def apply_changes(state: State, proposed: Iterable[changes.Change]) -> list[ChangeResult]:
    results: list[ChangeResult] = []
    unbalanced = False
    for change in proposed:
        try:
            results.append(_apply(state, change))
        except Error as refusal:
            results.append(refusal)
            continue
        if not isinstance(change, _KEEP_LAYOUT):
            state.layout = state.head.cut
        repinned = isinstance(change, changes.ConfigureTopic) and change.pin is not None
        unbalanced |= repinned or isinstance(change, _MAY_MOVE_HOMES)
    if unbalanced:
        placement.rebalance(state)
        shards.forget_spent(state)
    return results


def _apply(state: State, change: changes.Change) -> ChangeResult:
    match change:
        case changes.BeginTransaction():
            return transactions.begin(state, change)
        case changes.EndTransaction():
            return transactions.end(state, change)
        case changes.Swept():
            watermarks.declare(state, change)
        case changes.Unswept():
            watermarks.withdraw(state, membership.get(state, change.server))
        case changes.EditUser():
            return users.apply(state, change.edit)
        case changes.AddShard():
            return shards.add(state, change)
        case changes.FinalizeShard():
            return shards.finalize(state, shards.get(state, change.id))
        case changes.AddCopy():
            shard, holder = shards.get(state, change.shard), membership.get(state, change.server).id
            if holder not in shard.replicas + shard.copies:
                shard.copies += (holder,)
        case changes.CreateTopic():
            return _create_topic(state, change)
        case changes.ConfigureTopic():
            return _configure_topic(state, state.topic(change.id), change)
        case changes.GrowTopic():
            topic = state.topic(change.id)
            _add_partitions(state, topic, change.partitions - len(topic.partitions), new=True)
            return topic
        case changes.DeleteTopic():
            return _delete_topic(state, state.topic(change.id))
        case changes.TrimTopic():
            return _trim(state, state.topics_by_id.get(change.id) or state.topic(change.id), change)
        case changes.HoldTopic():
            return _hold(state.topic(change.id), change)
        case changes.HoldBackup():
            return backups.hold(state, change)
        case changes.ReleaseBackup():
            state.backup_holds.pop(change.id, None)
        case changes.HandOver():
            for handed in change.partitions:
                partition = state.moving.get(handed.key)
                if partition and partition.epoch == handed.epoch:
                    placement.hand_over(state, partition, handed.progress)
        case changes.Join():
            return membership.join(state, change)
        case changes.MarkDown():
            return membership.mark_down(state, membership.get(state, change.server))
        case changes.MarkUp():
            return membership.mark_up(state, membership.get(state, change.server))
        case changes.SetRole():
            server = membership.set_role(state, membership.get(state, change.server), change.role)
            watermarks.settle(state, state.topics.values())
            return server
        case changes.TakeOver():
            membership.take_over(state, membership.get(state, change.server))
        case changes.Recovered():
            membership.begin_era(state)
        case changes.Prune():
            membership.prune(state, change.through)
        case _:
            assert_never(change)
    return None


def _create_topic(state: State, change: changes.CreateTopic) -> Topic:
    topic = state.topics.get(change.name) or state.topics_by_id.get(change.id)
    if topic:
        if (topic.name, topic.id) == (change.name, change.id):
            return topic
        raise Conflict(f"topic {topic.name!r} already exists, with {len(topic.partitions)} partition(s)")
    if change.id in state.deleted_topic_ids:
        raise NotFound(f"topic {change.name!r} was made, and has been deleted since")
    _check_pin(state, change.pin)
    topic = Topic(
        change.name, change.id, state.topics_created, change.retention, change.pin, [], state.head.cut
    )
    topic.settings = change.settings
    # The producers of a deleted topic of that name go on where they were.
    _add_partitions(state, topic, change.partitions, new=topic.name not in state.deleted_topics)
    state.topics[topic.name] = state.topics_by_id[topic.id] = state.topics_by_number[topic.number] = topic
    state.topics_created += 1
    return topic


def _add_partitions(state: State, topic: Topic, count: int, *, new: bool) -> None:
    if len(state.partitions) + count > MAX_PARTITIONS and not topic.internal:
        raise TooLarge(f"the log may have at most {MAX_PARTITIONS} partitions in all")
    for home in list(islice(placement.new_homes(state, topic.pin), max(count, 0))):
        partition = Partition(partition_key(topic.number, len(topic.partitions)), home, home)
        topic.partitions.append(partition)
        state.partitions[partition.key] = partition
        placement.count_home(state, partition, +1)
        if state.servers and new:
            partition.settled_ms = state.head.time_ms


def _configure_topic(state: State, topic: Topic, change: changes.ConfigureTopic) -> Topic:
    if change.as_of is not None and topic.configured > change.as_of:
        raise Conflict(f"topic {topic.name!r} has been configured meanwhile")
    if change.pin is not None:
        _check_pin(state, change.pin)
        topic.pin = change.pin
    topic.was_compacted = topic.is_table
    topic.retention = replace(topic.retention, **{str(k): v for k, v in change.retention.items()})
    if change.compaction is not UNSET:
        topic.retention = replace(topic.retention, compaction=change.compaction)
    if change.settings is not None:
        topic.settings = change.settings
    topic.configured = state.head.cut
    return topic


def _check_pin(state: State, pin: Pin) -> None:
    members = {server.id: server for server in state.members()}
    if unknown := [server for server in pin.servers if server not in members]:
        raise Invalid(f"cannot pin to server {unknown[0]}: there is no such server")
    if pin != Pin() and not any(pin.allows(server.id, server.zone) for server in members.values()):
        raise Invalid(f"cannot pin to zone {pin.zone!r}: none of the servers is in it")


def _delete_topic(state: State, topic: Topic) -> Topic:
    if topic.holds:  # even one at the end, which is for the records to come
        _check_not_held(topic, topic.held_from + 1)
    backups.check_may_remove(state, topic, topic.end_position)
    del state.topics[topic.name], state.topics_by_id[topic.id], state.topics_by_number[topic.number]
    for partition in topic.partitions:
        del state.partitions[partition.key]
        state.moving.pop(partition.key, None)
        placement.count_home(state, partition, -1)
    state.deleted_topic_ids = [*state.deleted_topic_ids[-MAX_DELETED_TOPIC_IDS:], topic.id]
    if topic.end_position:
        deleted = state.deleted_topics
        removal = Removal(state.head.cut, topic.first_position, topic.end_position)
        deleted[topic.name] = deleted.pop(topic.name, Removal()).widened(removal)
        state.last_removal_cut = state.head.cut
        if len(deleted) > MAX_DELETED_TOPICS_LISTED:
            oldest = deleted.pop(next(name for name in deleted if name))
            deleted[""] = deleted.get("", Removal()).widened(oldest)
    return topic


def _trim(state: State, topic: Topic, change: changes.TrimTopic) -> Topic:
    if change.policy in (None, topic.retention):
        below = max((start.position for start in change.starts), default=0)
        _check_not_held(topic, below)
        backups.check_may_remove(state, topic, below)
        for partition, start in [(topic.partition(start.partition), start) for start in change.starts]:
            if start.offset > partition.start_offset:
                partition.start_offset = start.offset
                partition.start_bytes = start.bytes_before
                partition.stints = [stint for stint in partition.stints if stint.offset > start.offset]
                partition.removal = Removal(state.head.cut, topic.first_position, start.position)
                topic.removal = topic.removal.widened(partition.removal)
                state.last_removal_cut = state.head.cut
    return topic


def _hold(topic: Topic, change: changes.HoldTopic) -> Topic:
    if change.position is None:
        topic.holds.pop(change.name, None)
    elif change.name in topic.holds or len(topic.holds) < MAX_HOLDS_PER_TOPIC:
        topic.holds[change.name] = change.position
    else:
        raise TooLarge(f"a topic may have at most {MAX_HOLDS_PER_TOPIC} holds")
    return topic


def _check_not_held(topic: Topic, below: int) -> None:
    if topic.holds and below > topic.held_from:
        name = min(topic.holds, key=topic.holds.__getitem__)
        raise Denied(f"{name} still needs topic {topic.name!r} from position {topic.held_from} on")
