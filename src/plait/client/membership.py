"""One member's dealings with its consumer group. It is to Kafka's consumers as one of their own."""

from contextlib import suppress

from msgspec.structs import replace

from plait.client.assignors import ASSIGNORS
from plait.client.session import Session
from plait.errors import Rejected
from plait.wire import groups as g
from plait.wire import messages as m
from plait.wire.kafka import consumer
from plait.wire.kafka.codes import Code

SESSION_MS = 10_000  # of silence, after which the others take over
REBALANCE_MS = 300_000  # that the others wait while this member works on one item
WAIT_SECONDS = 6.0
CHECK_TOPICS_BEATS = 4
_OUT_OF_DATE = (Code.REBALANCE_IN_PROGRESS, Code.ILLEGAL_GENERATION, Code.UNKNOWN_MEMBER_ID)

Progress = dict[tuple[str, int], int]  # by topic and partition, the next offset


def must_rejoin(error: Rejected) -> bool:
    return error.code in _OUT_OF_DATE


class Membership:
    def __init__(self, session: Session, group: str, topics: list[str]) -> None:
        self._coordinator = session.machine(g.COORDINATOR)
        self._topics = topics
        self._who = g.Who(group, f"plait-{session.random.getrandbits(128):032x}")
        self._beats = 0
        self._assigned_from: dict[str, tuple[int, int]] = {}  # as the leader: each topic's id and partitions

    async def join(self) -> consumer.Assignment:
        ask, subscription = self._coordinator.ask, consumer.encode_subscription(self._topics)
        protocols = dict.fromkeys(ASSIGNORS, subscription)
        join = g.Join(
            self._who, True, "plait", "", SESSION_MS, REBALANCE_MS, consumer.PROTOCOL_TYPE, protocols
        )
        while (joined := await ask(join, waits=WAIT_SECONDS)) is None:
            pass
        self._who = replace(self._who, generation=joined.generation)
        sync = g.Sync(self._who, await self._assign(joined))
        while (assignment := await ask(sync, waits=WAIT_SECONDS)) is None:
            pass
        return consumer.decode_assignment(assignment)

    async def starts(self, assignment: consumer.Assignment, start: m.Seek) -> m.Starts | None:
        """Where to go on, or None while an open transaction has an offset for one of the partitions."""
        positions = await self._coordinator.ask(g.GetOffsets(self._who.group))
        if any(partition in assignment.get(topic, ()) for topic, partition in positions.undecided):
            return None
        starts: m.Starts = {topic: dict.fromkeys(partitions) for topic, partitions in assignment.items()}
        for topic, partitions in starts.items():
            for partition in partitions:
                if (found := positions.offsets.get(topic, {}).get(partition)) and found.offset >= 0:
                    partitions[partition] = found.offset
        new = [topic for topic, partitions in starts.items() if None in partitions.values()]
        if new and (start.position, start.time_ms) != (None, None):
            found_at = await self._coordinator.ask(g.FindOffsets(new, start.position, start.time_ms))
            first = {
                (topic, partition): at.offset
                for topic in new
                for partition, at in found_at[topic].items()
                if starts[topic].get(partition, 0) is None
            }
            await self.commit(first)  # or else the next member would choose again
            for (topic, partition), offset in first.items():
                starts[topic][partition] = offset
        return starts

    async def beat(self) -> None:
        """Raises Rejected once the member must join again."""
        await self._coordinator.ask(g.Beat(self._who))
        self._beats += 1
        known = self._assigned_from
        if known and not self._beats % CHECK_TOPICS_BEATS and await self._look_up(list(known)) != known:
            raise Rejected("the group's topics have changed", Code.REBALANCE_IN_PROGRESS)

    async def commit(self, progress: Progress) -> None:
        offsets: g.Offsets = {}
        for (topic, partition), offset in progress.items():
            offsets.setdefault(topic, {})[partition] = g.Committed(offset)
        if offsets:
            await self._coordinator.command(g.Commit(self._who, offsets))

    async def leave(self) -> None:
        with suppress(Rejected):
            await self._coordinator.ask(g.Leave(self._who))

    async def _assign(self, joined: g.Joined) -> dict[str, bytes]:
        members = sorted(joined.members, key=lambda member: (member[1] is None, member[1] or member[0]))
        wishes = {member: consumer.decode_subscription(metadata) or [] for member, _, metadata in members}
        self._assigned_from = await self._look_up(sorted({t for topics in wishes.values() for t in topics}))
        counts = {topic: count for topic, (_, count) in self._assigned_from.items() if count}
        shares = ASSIGNORS[joined.protocol](wishes, counts)
        return {member: consumer.encode_assignment(share) for member, share in shares.items()}

    async def _look_up(self, topics: list[str]) -> dict[str, tuple[int, int]]:
        return await self._coordinator.ask(g.IdentifyTopics(topics)) if topics else {}
