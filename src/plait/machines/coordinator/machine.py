"""The coordinator's state, and what each command does to it."""

from collections.abc import Iterator
from itertools import islice
from typing import assert_never

from msgspec import Struct, msgpack
from msgspec.structs import replace

from plait.errors import Rejected
from plait.machines.coordinator import commands as c
from plait.machines.coordinator.group import Group, Member, TopicOffsets
from plait.machines.coordinator.staged import Staged
from plait.machines.coordinator.writers import Writers, WriterState
from plait.machines.machine import Step
from plait.wire.groups import NO_GENERATION, DeleteGroup, Join, Leave, Sync, Who
from plait.wire.kafka.codes import Code
from plait.wire.messages import TransactionId

MAX_GROUPS = 100_000
# Far longer than Kafka's week: records are kept for ever, and a group that lost its place would skip them.
GROUP_IDLE_MS = 90 * 24 * 3600 * 1000
UNUSED_GROUP_IDLE_MS = 10 * 60_000  # if it has no offsets either
OFFSETS_PER_PART = 500


class _Part(Struct, omit_defaults=True):
    """Of a snapshot. Members and offsets follow their group."""

    group: Group | None = None
    member: tuple[str, Member] | None = None
    offsets: tuple[str, str, TopicOffsets] | None = None
    writer: WriterState | None = None
    staged: tuple[TransactionId, c.SetOffsets] | None = None


_decode_part = msgpack.Decoder(_Part).decode


class Coordinator:
    def __init__(self) -> None:
        self.groups: dict[str, Group] = {}
        self.writers = Writers()
        self.staged = Staged()
        self.touched: dict[str, None] = {}  # the groups that have had a turn, for the service to take

    def group(self, name: str, missing: Code = Code.GROUP_ID_NOT_FOUND) -> Group:
        if found := self.groups.get(name):
            return found
        raise Rejected(f"there is no group {name!r:.300}", missing)

    def group_of(self, who: Who) -> Group:
        return self.group(who.group, Code.UNKNOWN_MEMBER_ID)

    def idle_groups(self, time_ms: int) -> list[Group]:
        return [
            group
            for group in self.groups.values()
            if not group.members
            and group.used_ms + (GROUP_IDLE_MS if group.offsets else UNUSED_GROUP_IDLE_MS) <= time_ms
        ]

    def apply(self, command: c.Command, step: Step) -> object:
        match command:
            case c.SetOffsets():
                self._check_may_commit(command.who, staged=False)
                self.staged.overtake(command)
                self._set_offsets(command, step)
            case c.StageOffsets():
                self.writers.check(command.writer)
                self._check_may_commit(command.offsets.who, staged=True)
                if not step.transaction:
                    raise Rejected("the producer has no transaction open", Code.INVALID_TXN_STATE)
                self.staged.add(step.transaction, command.offsets)
            case c.Decide():
                self._decide(command, step)
            case c.InitWriter():
                return self.writers.init(command, step.time_ms)
            case Join() | Sync() | Leave() | c.StopWaiting():
                self._change_membership(command, step)
            case c.DeleteOffsets():
                return self._delete_offsets(command)
            case DeleteGroup():
                self.group(command.name).check_empty()
                del self.groups[command.name]
                if command.overtakes:
                    self.staged.delete(command.name, self.staged.undecided(command.name))
            case c.Expire():
                self._expire(set(command.topic_ids), step.time_ms)
            case _:
                assert_never(command)
        return None

    def abandon(self, transaction: TransactionId, step: Step) -> None:
        self.staged.end(transaction, commit=False)
        self.writers.fence(transaction)

    def snapshot(self) -> list[bytes]:
        return list(map(msgpack.encode, self._parts()))

    def restore(self, part: memoryview) -> None:
        found = _decode_part(part)
        if found.group:
            self.groups[found.group.name] = found.group
            self.touched[found.group.name] = None
        elif found.member:
            self.groups[found.member[0]].members[found.member[1].id] = found.member[1]
        elif found.offsets:
            _merge(self.groups[found.offsets[0]], *found.offsets[1:])
        elif found.writer:
            self.writers.add(found.writer)
        elif found.staged:
            self.staged.add(*found.staged)

    def _parts(self) -> Iterator[_Part]:
        for name, group in self.groups.items():
            yield _Part(group=replace(group, members={}, offsets={}))
            yield from (_Part(member=(name, member)) for member in group.members.values())
            for topic, offsets in group.offsets.items():
                items = iter(offsets.partitions.items())
                while some := dict(islice(items, OFFSETS_PER_PART)):
                    yield _Part(offsets=(name, topic, TopicOffsets(offsets.id, some)))
        yield from (_Part(writer=writer) for writer in self.writers.all.values())
        yield from (_Part(staged=entry) for entry in self.staged)

    def _decide(self, command: c.Decide, step: Step) -> None:
        writer = self.writers.check(command.writer)
        writer.used_ms = step.time_ms
        if step.transaction:
            step.decide(commit=command.commit)
            writer.committed = command.commit
            for offsets in self.staged.end(step.transaction, commit=command.commit):
                if offsets.offsets or not offsets.overtakes:  # or else it would bring a deleted group back
                    self._set_offsets(offsets, step)
        elif writer.committed not in (None, command.commit):  # such as an abort after a commit in doubt
            raise Rejected("the transaction has already ended the other way", Code.INVALID_TXN_STATE)

    def _change_membership(self, command: Join | Sync | Leave | c.StopWaiting, step: Step) -> None:
        if isinstance(command, c.StopWaiting):
            group = self.group(command.group)
        elif isinstance(command, Join) and command.new and command.who.group not in self.groups:
            self._check_room()
            group = Group(command.who.group, step.time_ms)
        else:
            group = self.group_of(command.who)
        turns = group.turns
        match command:
            case Join():
                group.join(command)
            case Sync():
                group.assign(command.who, command.assignments)
            case Leave():
                group.leave(command.who)
            case c.StopWaiting():
                group.stop_waiting(command.generation)
        self.groups[group.name], group.used_ms = group, step.time_ms
        if group.turns != turns:
            self.touched[group.name] = None

    def _check_room(self) -> None:
        if len(self.groups) >= MAX_GROUPS:
            raise Rejected(f"there are already {MAX_GROUPS} groups", Code.POLICY_VIOLATION)

    def _check_may_commit(self, who: Who, *, staged: bool) -> None:
        """An outsider may commit for an empty group. Older transactional producers never name a member."""
        group = self.groups.get(who.group)
        outsider = who.generation <= NO_GENERATION and not who.member and who.instance is None
        if group is None:
            if who.generation > NO_GENERATION:
                raise Rejected(f"there is no group {who.group!r:.300}", Code.ILLEGAL_GENERATION)
            self._check_room()
        elif outsider and not staged and group.members:
            message = f"group {who.group!r} has {len(group.members)} member(s); stop them first"
            raise Rejected(message, Code.UNKNOWN_MEMBER_ID)
        elif not outsider and (group.members or who.generation > NO_GENERATION):
            group.current_member(who)
            if not staged:
                group.check_not("CompletingRebalance")

    def _set_offsets(self, command: c.SetOffsets, step: Step) -> None:
        name = command.who.group
        group = self.groups[name] = self.groups.get(name) or Group(name, step.time_ms)
        group.used_ms = step.time_ms
        for topic, offsets in command.offsets.items():
            _merge(group, topic, offsets)

    def _delete_offsets(self, command: c.DeleteOffsets) -> list[str]:
        group, partitions = self.group(command.group), command.partitions
        if (subscribed := group.topics()) is None:
            group.check_empty()
        unused = {topic: indexes for topic, indexes in partitions.items() if topic not in (subscribed or ())}
        if command.overtakes:
            self.staged.delete(group.name, [(topic, i) for topic, indexes in unused.items() for i in indexes])
        for topic, indexes in unused.items():
            if offsets := group.offsets.get(topic):
                for index in indexes:
                    offsets.partitions.pop(index, None)
                if not offsets.partitions:
                    del group.offsets[topic]
        return [topic for topic in partitions if topic not in unused]

    def _expire(self, topic_ids: set[int], time_ms: int) -> None:
        self.writers.expire(time_ms)
        for group in self.idle_groups(time_ms):
            del self.groups[group.name]
        for group in self.groups.values() if topic_ids else ():
            group.offsets = {name: kept for name, kept in group.offsets.items() if kept.id not in topic_ids}


def _merge(group: Group, topic: str, offsets: TopicOffsets) -> None:
    known = group.offsets.get(topic)
    if known and known.id == offsets.id:
        known.partitions.update(offsets.partitions)
    else:
        group.offsets[topic] = offsets
