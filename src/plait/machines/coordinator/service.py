"""The coordinator's calls. Kafka's front and Plait's own both come here."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from plait.errors import Invalid, Rejected
from plait.log import views
from plait.log.log import Log
from plait.log.state import Topic
from plait.log.watchers import Watchers
from plait.machines.coordinator import commands as c
from plait.machines.coordinator import reports
from plait.machines.coordinator.group import Group, Member, TopicOffsets
from plait.machines.coordinator.machine import Coordinator
from plait.machines.coordinator.timers import Timers
from plait.machines.coordinator.transactions import Origin, Transactions
from plait.machines.service import Service
from plait.runtime.seams import Runtime
from plait.wire import groups as g
from plait.wire.kafka.codes import Code
from plait.wire.messages import Once

MIN_SESSION_MS = 1000
MAX_SESSION_MS = 30 * 60_000
MAX_METADATA_CHARACTERS = 4096
LOOK_SECONDS = 0.3  # a member that waits shows this often that it is still there
NATIVE_WAIT_SECONDS = 5.0

T = TypeVar("T")
Refused = list[tuple[str, int, int]]  # topic, partition, code


class CoordinatorService(Service):
    CALLS = g.GroupCall

    def __init__(self, log: Log, runtime: Runtime, topic: Topic) -> None:
        self.machine = Coordinator()
        super().__init__(log, runtime, topic, self.machine, c.Command)
        self.transactions = Transactions(self.host, self.judge, self.machine.writers)
        self._log = log
        self._timers = Timers(self.host, self.machine)
        self._turns = Watchers()
        self.host.applied = self._applied

    async def keep_time(self) -> None:
        await self._timers.run()

    async def answer(self, call: g.GroupCall[Any], once: Once | None) -> object:
        match call:
            case g.Join():
                return await self.join(call, NATIVE_WAIT_SECONDS)
            case g.Sync():
                return await self.sync(call, NATIVE_WAIT_SECONDS)
            case g.Beat():
                await self.beat(call.who)
            case g.Leave():
                await self.host.submit(call, once)
            case g.DeleteGroup():
                await self.host.submit(g.DeleteGroup(call.name, overtakes=True), once)
            case g.Commit():
                return await self.commit(call, once=once)
            case g.GetOffsets():
                return await self.positions(call.group)
            case g.DescribeGroups():
                await self.host.fresh()
                names = sorted(self.machine.groups) if call.name is None else [call.name]
                return await reports.describe(self._log, list(map(self.machine.group, names)))
            case g.IdentifyTopics():
                await self._log.order.fresh()
                return {topic: views.identify(self._log.state, topic) for topic in call.topics}
            case g.FindOffsets():
                await self._log.order.fresh()
                return await reports.find_offsets(self._log, call)
            case g.ResetGroup():
                await self.host.fresh()
                topics = call.topics or list(reports.offsets_of(self._log, self.machine.group(call.name)))
                offsets = await reports.offsets_at(self._log, topics, call.position, call.time_ms)
                await self.commit(g.Commit(g.Who(call.name), offsets), once=once)
            case _:
                raise Invalid(f"this server does not serve {type(call).__name__}")
        return None

    async def join(self, call: g.Join, seconds: float) -> g.Joined | None:
        """The member's generation, once the rebalance has made it; or None if the time is up first."""
        if not call.who.group:
            raise Rejected("a group needs a name", Code.INVALID_GROUP_ID)
        if not MIN_SESSION_MS <= call.session_ms <= MAX_SESSION_MS:
            message = f"a session's timeout must be from {MIN_SESSION_MS} to {MAX_SESSION_MS} ms"
            raise Rejected(message, Code.INVALID_SESSION_TIMEOUT)
        await self.host.submit(call)

        def joined(group: Group) -> g.Joined | None:
            member = group.member(call.who)
            return None if member.joining else group.joined(member)

        return await self._wait(call.who, joined, seconds)

    async def sync(self, call: g.Sync, seconds: float) -> bytes | None:
        """The member's assignment, once the leader has given it."""
        group, member = await self.present(call.who)
        self._timers.hear_sync(call.who)
        if member.id == group.leader and group.phase == "CompletingRebalance":
            await self.host.submit(call)

        def assigned(group: Group) -> bytes | None:
            member = group.current_member(call.who)
            group.check_not("PreparingRebalance")
            return member.assignment if group.phase == "Stable" else None

        return await self._wait(call.who, assigned, seconds)

    async def beat(self, who: g.Who) -> None:
        self._log.order.check_following()
        group, _ = await self.present(who)
        group.check_not("PreparingRebalance")

    async def commit(
        self, call: g.Commit, writer: tuple[c.Writer, Origin] | None = None, once: Once | None = None
    ) -> Refused:
        """With a `writer`, the offsets count only if its open transaction commits."""
        offsets, refused = self._sift(call)
        if refused:  # this server may not have heard of a new topic yet
            await self._log.order.fresh()
            offsets, refused = self._sift(call)
        command = c.SetOffsets(call.who, offsets, overtakes=True)
        if writer:
            await self.transactions.stage(*writer, command)
        elif offsets:
            await self.host.submit(command, once)
            if call.who.member:  # as in Kafka, it stands for a heartbeat
                self._timers.hear(call.who)
        return refused

    async def positions(self, name: str) -> g.Positions:
        await self.host.fresh()
        group = self.machine.groups.get(name)
        undecided = self.machine.staged.undecided(name)
        return g.Positions(reports.offsets_of(self._log, group) if group else {}, undecided)

    async def present(self, who: g.Who) -> tuple[Group, Member]:
        """Only a refusal needs fresh state: whatever a member then does is checked when it is applied."""
        try:
            member = (group := self.machine.group_of(who)).current_member(who)
        except Rejected:
            await self.host.fresh()
            member = (group := self.machine.group_of(who)).current_member(who)
        self._timers.hear(who)
        return group, member

    def _sift(self, call: g.Commit) -> tuple[dict[str, TopicOffsets], Refused]:
        good: dict[str, TopicOffsets] = {}
        refused: Refused = []
        for topic, partitions in call.offsets.items():
            topic_id, count = views.identify(self._log.state, topic)
            for index, committed in partitions.items():
                if not 0 <= index < count or call.topic_ids.get(topic, topic_id) != topic_id:
                    refused.append((topic, index, Code.UNKNOWN_TOPIC_OR_PARTITION))
                elif len(committed.metadata) > MAX_METADATA_CHARACTERS:
                    refused.append((topic, index, Code.OFFSET_METADATA_TOO_LARGE))
                else:
                    good.setdefault(topic, TopicOffsets(topic_id, {})).partitions[index] = committed
        return good, refused

    async def _wait(self, who: g.Who, outcome: Callable[[Group], T | None], seconds: float) -> T | None:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + seconds
        while True:
            self.host.check_open()
            found = outcome(self.machine.group_of(who))
            self._timers.hear(who)
            if found is not None or loop.time() >= deadline:
                return found
            self._log.order.check_following()
            await self._turns.wait((who.group,), LOOK_SECONDS)

    def _applied(self) -> None:
        if touched := self.machine.touched:
            self.machine.touched = {}
            self._turns.wake(touched)
            for name in touched:
                self._timers.follow(name)
