"""The calls of consumer groups. Kafka's are turned into these, so both kinds of client share one group."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from plait.wire.messages import Call, Natural, Reply, TopicNames
from plait.wire.topics import MAX_TOPIC_PARTITIONS

COORDINATOR = "coordinator"  # the machine's name
NO_GENERATION = -1

Int32 = Annotated[int, Meta(ge=-(1 << 31), lt=1 << 31)]
Text = Annotated[str, Meta(max_length=8000)]  # so that it fits one of Kafka's strings
Phase = Literal["Empty", "PreparingRebalance", "CompletingRebalance", "Stable"]


class GroupCall(Call[Reply]):
    pass


class Who(Struct, array_like=True, frozen=True, gc=False):
    """A member as of a generation. With neither, it is a client from outside the group."""

    group: Text
    member: Text = ""
    instance: Text | None = None  # names a static member, across its restarts
    generation: Int32 = NO_GENERATION


class Committed(Struct, array_like=True, frozen=True, gc=False):
    offset: Annotated[int, Meta(ge=-(1 << 63), le=(1 << 63) - 1)]
    leader_epoch: Int32 = -1
    metadata: str = ""


Offsets = dict[str, dict[Int32, Committed]]  # by topic and partition


class Joined(Struct, array_like=True):
    """Only the leader is given the `members`: the id, instance and metadata of each."""

    generation: int
    protocol: str
    leader: str
    members: list[tuple[str, str | None, bytes]]
    assigned: bool  # already, since a static member has merely restarted


class Join(GroupCall[Joined | None]):
    """A `new` member brings its own id. The reply is None if the rebalance is taking a while: ask again."""

    who: Who
    new: bool
    client_id: Text
    host: Text
    session_ms: Int32
    rebalance_ms: Int32
    protocol_type: Text
    protocols: dict[Text, bytes]  # the best first

    def fits(self, reply: Joined | None) -> bool:
        return reply is None or reply.protocol in self.protocols


class Sync(GroupCall[bytes | None]):
    """The leader brings the assignments. The reply is the member's own, or None if it must ask again."""

    who: Who
    assignments: dict[str, bytes]


class Beat(GroupCall[None]):
    who: Who


class Leave(GroupCall[None]):
    who: Who


class Commit(GroupCall[list[tuple[str, int, int]]]):
    """The reply has the topic, partition and Kafka's code of each offset that was left out."""

    who: Who
    offsets: Offsets
    topic_ids: dict[str, int] = {}  # of the topics that were read, which may have been made anew since


class Positions(Struct, array_like=True):
    offsets: Offsets
    undecided: list[tuple[str, int]]  # the partitions for which an open transaction has an offset


class GetOffsets(GroupCall[Positions]):
    group: str


class MemberInfo(Struct, frozen=True):
    id: str
    instance: str | None
    client_id: str
    host: str
    partitions: dict[str, list[int]]  # by topic


class OffsetInfo(Struct, frozen=True, omit_defaults=True):
    """`offset` is the next that the group will read, or None if it has committed none.

    If it is `stale`, no replica answered, and `end_offset` and `lag` may be far too low.
    """

    topic: str
    partition: int
    offset: int | None
    end_offset: int
    lag: int
    member: str | None
    stale: bool = False


class GroupInfo(Struct, frozen=True):
    name: str
    state: Phase
    generation: int
    protocol: str
    members: list[MemberInfo]
    offsets: list[OffsetInfo]

    @property
    def lag(self) -> int:
        return sum(offset.lag for offset in self.offsets)

    @property
    def stale(self) -> bool:
        return any(offset.stale for offset in self.offsets)


class DescribeGroups(GroupCall[list[GroupInfo]]):
    """One group, or all of them."""

    name: str | None


class ResetGroup(GroupCall[None]):
    """To a position or a time, or else to the tail. No topics means those that the group has read."""

    name: Text
    topics: TopicNames
    position: Natural | None
    time_ms: int | None


class FindOffsets(GroupCall[Offsets]):
    """Where these partitions stand at a position or a time. A removal past the position is Trimmed."""

    partitions: dict[str, list[int]]
    position: Natural | None
    time_ms: int | None
    skip_removed: bool


class IdentifyTopics(GroupCall[dict[str, tuple[int, int]]]):
    """The id of each and its number of partitions, or -1 and 0."""

    topics: TopicNames

    def fits(self, reply: dict[str, tuple[int, int]]) -> bool:
        return reply.keys() == set(self.topics) and all(n <= MAX_TOPIC_PARTITIONS for _, n in reply.values())


class DeleteGroup(GroupCall[None]):
    name: str
    overtakes: bool = False  # the offsets that transactions have staged. From 0.2.2 on, the server sets it.
