"""What one client sends to one partition: numbered batches, stored in order and once."""

from collections import deque
from dataclasses import dataclass
from itertools import islice
from random import Random

from plait.client.slices import Slice, Writer, build_batch
from plait.errors import Unavailable
from plait.wire.batch import SEQUENCE_MODULUS
from plait.wire.messages import OutgoingBatch

BATCH_BYTES = 1 << 20
MAX_UNANSWERED_BATCHES = 5  # the server remembers this many, so any of them can be sent again


@dataclass(slots=True, eq=False)
class Batch:
    items: list[Slice]
    message: OutgoingBatch
    sequence: int
    # An attempt went unanswered, so it may be stored already, or yet be.
    in_doubt: bool = False


class Lane:
    """Sequences are dense, so once a batch is refused for good, none behind it can be stored."""

    def __init__(self, topic: str, topic_id: int, partition: int, server: str | None, random: Random) -> None:
        self.topic = topic
        self.topic_id = topic_id
        self.partition = partition
        self.server = server  # None until a lookup finds it
        self._random = random
        self.queued: deque[Slice] = deque()
        self.unanswered: deque[Batch] = deque()
        self.writer: Writer | None = None  # of its latest batch, if it is a lane for transactions
        self.round = 0  # replies to an earlier round mean nothing
        self.silent_ticks = 0
        self.cause: Unavailable | None = None  # of the silence, if a server has named one
        self.restart()

    def restart(self) -> list[Slice]:
        """Go on as a new producer. Returns the items that were sent and not answered."""
        items = [item for batch in self.unanswered for item in batch.items]
        self.unanswered.clear()
        self._producer = self._random.getrandbits(63)
        self._sequence = 0
        self._next_round()
        return items

    def is_spent(self) -> bool:
        """It was for a transaction that has ended, and has nothing left."""
        return bool(self.writer and self.writer.done) and not (self.queued or self.unanswered)

    def items(self) -> list[Slice]:
        return [*(item for batch in self.unanswered for item in batch.items), *self.queued]

    def next_batch(self, since: int, now_ms: int) -> Batch | None:
        unanswered = self.unanswered
        if self._bounced:
            return None
        if self._sent == len(unanswered):
            if not self.queued or len(unanswered) == MAX_UNANSWERED_BATCHES:
                return None
            # A conditional batch travels alone, so that its conflict strands no other.
            if unanswered and (self.queued[0].expect_offset, unanswered[0].message.expect_offset) != (
                None,
                None,
            ):
                return None
            unanswered.append(self._build(since, now_ms))
        self._sent += 1
        return unanswered[self._sent - 1]

    def answered(self) -> None:
        self.unanswered.popleft()
        self._sent -= 1
        self.silent_ticks, self.cause = 0, None

    def conflicted(self) -> None:
        self._sequence = self.unanswered[0].sequence
        self.answered()

    def bounced(self) -> bool:
        """A batch has come back, to go again. Returns whether all have, and a server must now be found."""
        self._bounced += 1
        if self._bounced == self._sent:
            self._next_round()
            self.server = None
        return self.server is None

    def send_again(self) -> None:
        """What is in flight will not be answered."""
        for batch in islice(self.unanswered, self._bounced, self._sent):
            batch.in_doubt = True
        self._next_round()

    def move(self, server: str | None) -> None:
        if server != self.server:
            self.send_again()
            self.server = server

    def _next_round(self) -> None:
        self.round += 1
        self._sent = self._bounced = 0  # how many of the unanswered have been, in this round

    def _build(self, since: int, now_ms: int) -> Batch:
        queued = self.queued
        expect_offset = queued[0].expect_offset
        if queued[0].writer is not self.writer:
            self.writer, self._sequence = queued[0].writer, 0
        items: list[Slice] = []
        count = size = 0
        while queued:
            item = queued[0]
            size += item.size
            if items and (size > BATCH_BYTES or expect_offset is not None or item.expect_offset is not None):
                break
            items.append(queued.popleft())
            count += len(item.values)
        if self.writer and self.writer.in_doubt:  # it goes as it went, even if the topic has been made anew
            batch = Batch(items, self.writer.in_doubt, self._sequence, in_doubt=True)
        else:
            data = memoryview(build_batch(items, self._producer, self._sequence, now_ms))
            message = OutgoingBatch(self.topic_id, self.partition, data, since, expect_offset)
            batch = Batch(items, message, self._sequence)
        self._sequence = (self._sequence + count) % SEQUENCE_MODULUS
        return batch
