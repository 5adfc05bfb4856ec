"""One consumer group under Kafka's classic protocol: its members, and how it rebalances."""

from collections import Counter

from msgspec import Struct

from plait.errors import Rejected
from plait.wire.groups import Committed, Join, Joined, Phase, Who
from plait.wire.kafka import consumer
from plait.wire.kafka.codes import Code

MAX_MEMBERS = 2000  # each join looks at all the others


class Member(Struct, array_like=True, gc=False):
    id: str
    instance: str | None
    client_id: str
    host: str
    session_ms: int
    rebalance_ms: int
    protocols: dict[str, bytes]
    assignment: bytes = b""
    joining: bool = False  # it waits for the next generation


class TopicOffsets(Struct, array_like=True, gc=False):
    """The `id` tells the topic from a later one of its name, to which they do not apply."""

    id: int
    partitions: dict[int, Committed]


class Group(Struct, array_like=True, eq=False):
    name: str
    used_ms: int
    phase: Phase = "Empty"
    generation: int = 0
    turns: int = 0  # rises whenever a waiting member or a timer must look again
    gathering: bool = False  # it was empty, so it waits a moment for more members
    protocol_type: str = ""
    protocol: str = ""
    leader: str = ""
    members: dict[str, Member] = {}
    offsets: dict[str, TopicOffsets] = {}

    def member(self, who: Who) -> Member:
        found = self.members.get(who.member)
        if found and who.instance in (None, found.instance):
            return found
        if self._static(who.instance):
            raise Rejected("another member now has this instance id", Code.FENCED_INSTANCE_ID)
        raise Rejected(f"group {self.name!r} has no such member", Code.UNKNOWN_MEMBER_ID)

    def current_member(self, who: Who) -> Member:
        member = self.member(who)
        if who.generation != self.generation:
            raise Rejected(f"the group has gone on to generation {self.generation}", Code.ILLEGAL_GENERATION)
        return member

    def check_not(self, phase: Phase) -> None:
        if self.phase == phase:
            raise Rejected(f"group {self.name!r} is rebalancing", Code.REBALANCE_IN_PROGRESS)

    def check_empty(self) -> None:
        if self.members:
            message = f"group {self.name!r} has {len(self.members)} member(s); stop them first"
            raise Rejected(message, Code.NON_EMPTY_GROUP)

    def topics(self) -> set[str] | None:
        """Those that its members subscribe to, or None if they are not consumers."""
        if self.members and self.protocol_type != consumer.PROTOCOL_TYPE:
            return None
        return {topic for member in self.members.values() for topic in _topics(member.protocols)}

    def joined(self, member: Member) -> Joined:
        others = self.members.values() if member.id == self.leader else ()
        members = [(other.id, other.instance, other.protocols.get(self.protocol, b"")) for other in others]
        return Joined(self.generation, self.protocol, self.leader, members, self.phase == "Stable")

    def join(self, call: Join) -> None:
        who = call.who
        old = self.members.get(who.member) or self._static(who.instance) if call.new else self.member(who)
        self._check_fits(call, old)
        member = Member(
            who.member,
            old.instance if old else who.instance,
            call.client_id,
            call.host,
            call.session_ms,
            call.rebalance_ms,
            call.protocols,
            old.assignment if old else b"",
        )
        unchanged = old and self._may_stay(old, member)
        if old and old.id != member.id:
            del self.members[old.id]
            self.leader = member.id if self.leader == old.id else self.leader
            self.turns += 1
        self.members[member.id], self.protocol_type = member, call.protocol_type
        if not unchanged:
            member.joining = True
            self._rebalance()

    def assign(self, who: Who, assignments: dict[str, bytes]) -> None:
        if self.current_member(who).id == self.leader and self.phase == "CompletingRebalance":
            for member in self.members.values():
                member.assignment = assignments.get(member.id, b"")
            self._enter("Stable")

    def leave(self, who: Who) -> None:
        """A static member may be named by its instance alone."""
        member = (not who.member and self._static(who.instance)) or self.member(who)
        del self.members[member.id]
        self.turns += 1
        self._rebalance()

    def stop_waiting(self, generation: int) -> None:
        """Go on without those who have not joined again. A static member stays until its session ends."""
        if (self.phase, self.generation) == ("PreparingRebalance", generation):
            self.members = {m.id: m for m in self.members.values() if m.joining or m.instance is not None}
            if not self.members or any(member.joining for member in self.members.values()):
                self._complete()

    def _static(self, instance: str | None) -> Member | None:
        return (
            None
            if instance is None
            else next((m for m in self.members.values() if m.instance == instance), None)
        )

    def _check_fits(self, call: Join, old: Member | None) -> None:
        others = [member for member in self.members.values() if member is not old]
        shared = any(all(name in other.protocols for other in others) for name in call.protocols)
        if not (shared and call.protocol_type) or (others and call.protocol_type != self.protocol_type):
            theirs = ", ".join(others[0].protocols) if others else ""
            raise Rejected(
                f"the member shares no way of assigning partitions with group {self.name!r} ({theirs:.200})",
                Code.INCONSISTENT_GROUP_PROTOCOL,
            )
        if len(others) >= MAX_MEMBERS:
            raise Rejected(f"a group may have at most {MAX_MEMBERS} members", Code.GROUP_MAX_SIZE_REACHED)

    def _may_stay(self, old: Member, new: Member) -> bool:
        """Whether the present generation will do for it. A leader joins again to ask for a new one."""
        if old.id != new.id:
            same = self.protocol in new.protocols and _topics(old.protocols) == _topics(new.protocols)
            return self.phase == "Stable" and same
        content = self.phase == "CompletingRebalance" or (self.phase == "Stable" and old.id != self.leader)
        return content and list(old.protocols.items()) == list(new.protocols.items())

    def _rebalance(self) -> None:
        if self.phase != "PreparingRebalance":
            self.gathering = self.phase == "Empty"
            self._enter("PreparingRebalance")
        if not self.members or (not self.gathering and all(m.joining for m in self.members.values())):
            self._complete()

    def _complete(self) -> None:
        self.generation += 1
        self.gathering = False
        members = list(self.members.values())
        if not members:
            self.protocol = self.leader = ""
            self._enter("Empty")
            return
        shared = {name for name in members[0].protocols if all(name in m.protocols for m in members)}
        votes = Counter(next(name for name in member.protocols if name in shared) for member in members)
        self.protocol = votes.most_common(1)[0][0]
        present = [member.id for member in members if member.joining]
        self.leader = self.leader if self.leader in present else present[0]
        for member in members:
            member.joining, member.assignment = False, b""
        self._enter("CompletingRebalance")

    def _enter(self, phase: Phase) -> None:
        self.phase = phase
        self.turns += 1


def _topics(protocols: dict[str, bytes]) -> set[str]:
    return set(consumer.decode_subscription(next(iter(protocols.values()))) or ())
