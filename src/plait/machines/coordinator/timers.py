"""The coordinator's timeouts. Heartbeats are not logged: a timer only decides when to give a command."""

from plait.log import views
from plait.machines.coordinator import commands as c
from plait.machines.coordinator.group import Group
from plait.machines.coordinator.machine import Coordinator
from plait.machines.host import Host
from plait.machines.uptime import Uptime
from plait.wire.groups import Leave, Who

GATHER_SECONDS = 0.2  # that a group's first member waits for others
SESSION_CHECK_TICKS = 3
EXPIRY_CHECK_TICKS = 600


class Timers:
    def __init__(self, host: Host, machine: Coordinator) -> None:
        self._host = host
        self._machine = machine
        self._uptime = Uptime()
        self._heard: dict[str, dict[str, float]] = {}  # by group that has members, and member
        self._rebalancing: dict[str, tuple[tuple[str, int], float]] = {}  # by group: which wait, since when
        self._unsynced: dict[str, set[str]] = {}  # by group: who has yet to ask for its assignment

    def hear(self, who: Who) -> None:
        self._heard.setdefault(who.group, {})[who.member] = self._uptime.seconds()

    def hear_sync(self, who: Who) -> None:
        self._unsynced.get(who.group, set()).discard(who.member)

    def follow(self, name: str) -> None:
        """The group has had a turn."""
        group = self._machine.groups.get(name)
        if group and group.members:
            self._heard.setdefault(name, {})
        if group is None or group.phase == "Empty":
            self._stop_waiting(name)
        elif group.phase != "Stable":  # there the wait for the followers goes on
            wait = (group.phase, group.generation)
            if wait != self._rebalancing.get(name, (None,))[0]:
                self._rebalancing[name] = (wait, self._uptime.seconds())
                self._unsynced[name] = set(group.members)

    async def run(self) -> None:
        ticks = 0
        while True:
            await self._uptime.tick()
            if self._host.loaded:
                ticks, now = ticks + 1, self._uptime.seconds()
                for name, (wait, since) in list(self._rebalancing.items()):
                    group = self._machine.groups.get(name)
                    if group is None or (group.phase == "Stable" and not self._laggards(group)):
                        self._stop_waiting(name)
                    elif self._hurry(group, now - since):
                        self._rebalancing[name] = (wait, now)
                if not ticks % SESSION_CHECK_TICKS:
                    self._end_sessions(now)
                if ticks % EXPIRY_CHECK_TICKS == SESSION_CHECK_TICKS:
                    self._expire()

    def _hurry(self, group: Group, waited: float) -> bool:
        patience = max((member.rebalance_ms for member in group.members.values()), default=0) / 1000
        if waited < (GATHER_SECONDS if group.gathering else patience):
            return False
        if group.phase == "PreparingRebalance":
            self._host.tell(c.StopWaiting(group.name, group.generation))
        else:
            for member in self._laggards(group):
                self._host.tell(Leave(Who(group.name, member)))
        return True

    def _laggards(self, group: Group) -> list[str]:
        """They may be alive, but have not asked for their assignments, or as the leader given them."""
        unsynced = self._unsynced[group.name] | (set() if group.phase == "Stable" else {group.leader})
        return [member for member in group.members if member in unsynced]

    def _stop_waiting(self, name: str) -> None:
        self._rebalancing.pop(name, None)
        self._unsynced.pop(name, None)

    def _end_sessions(self, now: float) -> None:
        before, self._heard = self._heard, {}
        for name, earlier in before.items():
            if (group := self._machine.groups.get(name)) and group.members:
                heard = self._heard[name] = {member: earlier.get(member, now) for member in group.members}
                for member in group.members.values():
                    if (now - heard[member.id]) * 1000 > member.session_ms:
                        self._host.tell(Leave(Who(name, member.id)))

    def _expire(self) -> None:
        machine, state, now_ms = self._machine, self._host.log.state, self._host.runtime.now_ms()
        deleted = {
            offsets.id
            for group in machine.groups.values()
            for topic, offsets in group.offsets.items()
            if views.identify(state, topic)[0] != offsets.id
        }
        writers = machine.writers.idle(now_ms)
        if any(writer.producer in state.transactions for writer in writers):
            return  # it is back at work, and the end of its transaction will count as a use
        if deleted or machine.idle_groups(now_ms) or writers:
            self._host.tell(c.Expire(sorted(deleted)))
