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
        self._assignment: consumer.Assignment = {}
        self._committed: Progress = {}
        self._reading: dict[str, tuple[int, int]] = {}  # the id and partitions of each topic in its share
        self._assigned_from: dict[
            str, tuple[int, int]
        ] = {}  # the same of all the group's, if it is the leader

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
        # The ids come first, so that offsets can never be applied to a newer topic of the same name.
        self._assignment, self._reading = assignment, await self._look_up(list(assignment))
        positions = await self._coordinator.ask(g.GetOffsets(self._who.group))
        if any(partition in assignment.get(topic, ()) for topic, partition in positions.undecided):
            return None
        self._committed = {
            (topic, partition): found.offset
            for topic, partitions in positions.offsets.items()
            for partition, found in partitions.items()
            if found.offset >= 0
        }
        if (start.position, start.time_ms) != (None, None):
            new = {t: [p for p in assignment[t] if (t, p) not in self._committed] for t in assignment}
            # Committed, or else the next member would choose again.
            await self.commit(
                await self._find(g.FindOffsets(new, start.position, start.time_ms, start.skip_removed))
            )
        return {
            topic_id: {partition: self._committed.get((topic, partition)) for partition in assignment[topic]}
            for topic, (topic_id, count) in self._reading.items()
            if count
        }

    async def beat(self) -> None:
        """Raises Rejected once the member must join again."""
        await self._coordinator.ask(g.Beat(self._who))
        self._beats += 1
        known = self._assigned_from | self._reading
        if not self._beats % CHECK_TOPICS_BEATS and await self._look_up(list(known)) != known:
            raise Rejected("the group's topics have changed", Code.REBALANCE_IN_PROGRESS)

    async def commit(self, progress: Progress) -> None:
        offsets: g.Offsets = {}
        for (topic, partition), offset in progress.items():
            offsets.setdefault(topic, {})[partition] = g.Committed(offset)
        if offsets:
            topic_ids = {topic: self._reading[topic][0] for topic in offsets}
            await self._coordinator.command(g.Commit(self._who, offsets, topic_ids))
            self._committed |= progress

    async def pass_gaps(self, position: int) -> None:
        """All below the position is done. A gap in offsets would show as lag, and once trimmed, as loss."""
        found = await self._find(g.FindOffsets(self._assignment, position, None, skip_removed=True))
        await self.commit({at: offset for at, offset in found.items() if offset > self._committed.get(at, 0)})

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

    async def _find(self, call: g.FindOffsets) -> Progress:
        found = await self._coordinator.ask(call)
        return {(topic, partition): at.offset for topic in found for partition, at in found[topic].items()}

    async def _look_up(self, topics: list[str]) -> dict[str, tuple[int, int]]:
        return await self._coordinator.ask(g.IdentifyTopics(topics)) if topics else {}
