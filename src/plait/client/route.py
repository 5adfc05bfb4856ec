"""Where one topic's records go."""

from collections.abc import Callable, Sequence
from random import Random

from plait.client.lane import Lane
from plait.client.partitioner import partitions_for
from plait.client.slices import Slice
from plait.client.values import as_natural
from plait.errors import Invalid, NotFound, Unavailable
from plait.wire.messages import TopicInfo, Topics

# Takes a topic, with each partition's shard, and a key. Returns a partition, or None for the usual.
Placement = Callable[[TopicInfo, bytes | None], int | None]

MIN_LANES_TO_PRUNE = 64
ANY_SERVER = ""  # whichever the client is connected to


class Route:
    def __init__(self, name: str, placement: Placement | None, random: Random) -> None:
        self.name = name
        self._placement = placement
        self._random = random
        self._lanes: dict[tuple[int, int | None], Lane] = {}  # by partition, and transactional producer
        self._topic: TopicInfo | None = None
        self._prune_at = MIN_LANES_TO_PRUNE
        self._sticky = 0  # takes the records that have no key, and so keeps their order
        self.known = False  # if not, its items wait until its lanes are empty and the topic is looked up
        self.layout = 0
        self.silent_ticks = 0
        self.cause: Unavailable | None = None  # why a lookup failed, or found a partition without a home
        self.returned: list[Slice] = []  # by lanes whose topic is gone; older than those waiting
        self.waiting: list[Slice] = []

    def learn(self, found: Topics) -> None:
        [topic] = found.topics
        if self._topic is None or self._topic.id != topic.id:
            if not self.is_drained():
                self.abandon()
                return
            self._lanes = {}
            self._sticky = self._random.randrange(len(topic.partitions))
        self.expect(len(topic.partitions))
        self._topic, self.layout = topic, found.layout
        self.cause = Unavailable(found.homeless.message, found.homeless.layer) if found.homeless else None
        self.known |= self.is_drained()
        for lane in self._lanes.values():
            lane.move(topic.partitions[lane.partition].server)

    def expect(self, partitions: int) -> None:
        """If the topic has grown, its keys move. Their earlier records must be stored first."""
        if self._topic and partitions > len(self._topic.partitions):
            self.known = False

    def abandon(self) -> None:
        """The topic is gone. Any server will say so to its lanes, which then give their items back."""
        self.known = False
        for lane in self._lanes.values():
            lane.move(ANY_SERVER)

    def is_drained(self) -> bool:
        return not any(lane.queued or lane.unanswered for lane in self._lanes.values())

    def take(self) -> list[Slice]:
        items, self.returned, self.waiting = self.returned + self.waiting, [], []
        return items

    def place(self, active: dict[Lane, None], refuse: Callable[[list[Slice], Exception], None]) -> None:
        """Move the waiting items to their lanes, and note those in `active`."""
        assert self._topic
        items = self.take()
        if self._topic.retention.compaction:
            items = [keyed for item in items if (keyed := self._keyed(item, refuse))]
        for item in items:
            try:
                placed = self._lanes_for(item)
            except Exception as error:  # the user's placement function may raise anything
                refuse([item], error)
                continue
            for lane, piece in placed:
                lane.queued.append(piece)
                active[lane] = None

    def only_place(self, item: Slice) -> tuple[int, int] | None:
        """The topic's id and a partition, if the log has a single server and all of the item goes there."""
        if not (topic := self._topic) or not self.known or self._placement:
            return None
        if topic.partitions[0].server != ANY_SERVER:
            return None
        first, *others = set(self._partitions(item))
        return None if others else (topic.id, first)

    def _keyed(self, item: Slice, refuse: Callable[[list[Slice], Exception], None]) -> Slice | None:
        """The server would refuse the whole batch, with other callers' records in it."""
        pieces = item.scatter([key is None for key in item.keys] if item.keys else [True])
        if keyless := pieces.get(True):
            self.known = False  # in case it is no longer compacted
            refuse([keyless], Invalid(f"topic {self.name!r} is compacted, so every record needs a key"))
        return pieces.get(False)

    def _lanes_for(self, item: Slice) -> list[tuple[Lane, Slice]]:
        if len(partitions := self._partitions(item)) == 1:
            return [(self._lane(partitions[0], item), item)]
        lanes = {partition: self._lane(partition, item) for partition in dict.fromkeys(partitions)}
        return [(lanes[partition], piece) for partition, piece in item.scatter(partitions).items()]

    def _partitions(self, item: Slice) -> list[int]:
        """One for each record, or one for them all."""
        assert self._topic
        if item.partition is not None:
            return [item.partition]
        spread = len(self._topic.partitions) > 1
        if not self._placement and not (spread and item.keys):
            if spread and item.expect_offset is not None:
                raise Invalid(
                    f"topic {self.name!r} has several partitions, so expect_offset needs a partition or a key"
                )
            return [self._sticky]
        keys = item.keys or [None] * len(item.values)
        partitions = self._usual(keys)
        return list(map(self._chosen, keys, partitions)) if self._placement else partitions

    def _usual(self, keys: Sequence[bytes | None]) -> list[int]:
        assert self._topic
        present = [key for key in keys if key is not None]
        hashed = partitions_for(present, len(self._topic.partitions)) if present else []
        if len(hashed) == len(keys):
            return hashed
        rest = iter(hashed)
        return [self._sticky if key is None else next(rest) for key in keys]

    def _chosen(self, key: bytes | None, usual: int) -> int:
        assert self._topic
        chosen = self._placement(self._topic, key) if self._placement else None
        return usual if chosen is None else as_natural("the partition that placement returns", chosen)

    def _lane(self, partition: int, item: Slice) -> Lane:
        assert self._topic
        name = (partition, item.writer.producer if item.writer else None)
        if name not in self._lanes:
            if partition >= (count := len(self._topic.partitions)):
                self.known = False  # the topic may have been made anew, so look again next time
                raise NotFound(f"topic {self.name!r} has partitions 0 to {count - 1}, not {partition}")
            if item.writer and len(self._lanes) >= self._prune_at:
                self._lanes = {name: lane for name, lane in self._lanes.items() if not lane.is_spent()}
                self._prune_at = 2 * len(self._lanes) + MIN_LANES_TO_PRUNE
            server = self._topic.partitions[partition].server
            self._lanes[name] = Lane(self.name, self._topic.id, partition, server, self._random)
        return self._lanes[name]
