"""What one client sends to one partition: numbered batches, stored in order and once."""

from collections import deque
from dataclasses import dataclass
from random import Random

from plait.client.bulk import Slice
from plait.client.delivery import Delivery
from plait.wire.batch import SEQUENCE_MODULUS
from plait.wire.messages import OutgoingBatch
from plait.wire.records import new_builder

BATCH_BYTES = 1 << 20
MAX_UNANSWERED_BATCHES = 5  # the server remembers this many, so any of them can be sent again

Item = Delivery | Slice


@dataclass(slots=True, eq=False)
class Batch:
    items: list[Item]
    message: OutgoingBatch
    sequence: int
    # It was sent on a connection that broke, so it may be stored already, or yet be.
    in_doubt: bool = False


class Lane:
    """Sequences are dense, so once a batch is refused for good, none behind it can be stored."""

    __slots__ = (
        "_in_flight",
        "_producer",
        "_random",
        "_sequence",
        "partition",
        "queued",
        "topic",
        "topic_id",
        "unanswered",
    )

    def __init__(self, topic: str, topic_id: int, partition: int, random: Random) -> None:
        self.topic = topic
        self.topic_id = topic_id
        self.partition = partition
        self._random = random
        self.queued: deque[Item] = deque()
        self.unanswered: deque[Batch] = deque()
        self.restart()

    def restart(self) -> list[Item]:
        """Go on as a new producer. Returns the items that were sent and not answered."""
        items = [item for batch in self.unanswered for item in batch.items]
        self.unanswered.clear()
        self._in_flight = 0  # how many of the unanswered are on the present connection
        self._producer = self._random.getrandbits(63)
        self._sequence = 0
        return items

    def items(self) -> list[Item]:
        return [*(item for batch in self.unanswered for item in batch.items), *self.queued]

    def next_batch(self, since: int, now_ms: int) -> Batch | None:
        unanswered = self.unanswered
        if self._in_flight == len(unanswered):
            if not self.queued or len(unanswered) == MAX_UNANSWERED_BATCHES:
                return None
            # A conditional batch travels alone, so that its conflict strands no other.
            if unanswered and (self.queued[0].expect_offset, unanswered[0].message.expect_offset) != (
                None,
                None,
            ):
                return None
            unanswered.append(self._build(since, now_ms))
        self._in_flight += 1
        return unanswered[self._in_flight - 1]

    def answered(self) -> None:
        self.unanswered.popleft()
        self._in_flight -= 1

    def conflicted(self) -> None:
        self._sequence = self.unanswered[0].sequence
        self.answered()

    def disconnected(self) -> None:
        for batch in self.unanswered:
            batch.in_doubt = True
        self._in_flight = 0

    def _build(self, since: int, now_ms: int) -> Batch:
        queued = self.queued
        builder = new_builder(self._producer, self._sequence)
        add = builder.append
        expect_offset = queued[0].expect_offset
        items: list[Item] = []
        count = size = 0
        while queued:
            item = queued[0]
            size += item.size
            if items and (size > BATCH_BYTES or expect_offset is not None or item.expect_offset is not None):
                break
            items.append(queued.popleft())
            item.write(add, count, now_ms)
            count += item.count
        message = OutgoingBatch(
            self.topic_id, self.partition, memoryview(builder.build()), since, expect_offset
        )
        batch = Batch(items, message, self._sequence)
        self._sequence = (self._sequence + count) % SEQUENCE_MODULUS
        return batch
