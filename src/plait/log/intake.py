"""Judges batches as they arrive, against the ordered state and the batches still on their way to it."""

from collections import deque

from plait.errors import Conflict, OutOfSequence, StaleProducer, UnknownProducer
from plait.log import producers
from plait.log.append import Append
from plait.log.state import Partition, State
from plait.wire.batch import NO_PRODUCER, BatchHeader

MAX_VOIDED_PRODUCERS = 100_000


class Intake:
    """Whatever `admit` returns or raises may be told only once all that was admitted before is ordered."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._unordered: dict[int, deque[Append]] = {}  # by partition key, oldest first
        self._newest: dict[tuple[int, int], BatchHeader] = {}  # unordered, by partition key and producer
        # The epoch and sequence with which an otherwise unknown producer must begin again.
        self._voided: dict[tuple[int, int], tuple[int, int]] = {}
        self.unwritten: list[Append] = []

    def unordered_records(self) -> int:
        return sum(append.header.count for queue in self._unordered.values() for append in queue)

    def admit(
        self,
        partition: Partition,
        header: BatchHeader,
        data: memoryview,
        expect_offset: int | None,
        since: int | None,
    ) -> Append:
        """Give the batch its offset, or return the earlier batch of which it is a repeat."""
        queue = self._unordered.get(partition.key)
        if header.producer != NO_PRODUCER and not self._follows(partition, header, since):
            return self._original(partition, header)
        offset = queue[-1].offset + queue[-1].header.count if queue else partition.end_offset
        if expect_offset is not None and expect_offset != offset:
            raise Conflict(f"the partition's next offset is {offset}, not {expect_offset}", offset)
        append = Append(partition, header, data, offset)
        if queue is None:
            queue = self._unordered[partition.key] = deque()
        queue.append(append)
        self._newest[partition.key, header.producer] = header
        self.unwritten.append(append)
        return append

    def settle(self, appends: list[Append]) -> None:
        """These, the oldest that were admitted, are now part of the state or have lost their topic."""
        for append in appends:
            key = append.partition.key
            queue = self._unordered[key]
            queue.popleft()
            if not queue:
                del self._unordered[key]
            writer = (key, append.header.producer)
            if self._newest[writer] is append.header:
                del self._newest[writer]
            if self._voided:
                self._voided.pop(writer, None)

    def void(self) -> None:
        """Nothing that is unordered will be stored."""
        for key, queue in self._unordered.items():
            for append in reversed(queue):
                header = append.header
                self._voided[key, header.producer] = (header.producer_epoch, header.sequence)
        for writer in list(self._voided)[:-MAX_VOIDED_PRODUCERS]:
            del self._voided[writer]
        self._unordered.clear()
        self._newest.clear()
        self.unwritten = []

    def _follows(self, partition: Partition, header: BatchHeader, since: int | None) -> bool:
        writer = (partition.key, header.producer)
        if newest := self._newest.get(writer):
            epoch, sequence = newest.producer_epoch, producers.sequence_after(newest)
        elif known := partition.producers.get(header.producer):
            epoch, sequence = known.epoch, known.next_sequence
        elif since is not None:
            # No guessing for Plait's own client: a new producer begins at 0, too lately to be forgotten.
            if header.sequence or since < self._state.producers_known_from:
                raise UnknownProducer("the server no longer remembers what this client has sent")
            return True
        elif writer in self._voided:
            epoch, sequence = self._voided[writer]
        else:
            return True  # Kafka's rule: a producer whose state has expired goes on from any sequence
        if header.producer_epoch < epoch:
            raise StaleProducer(f"the producer's epoch is now {epoch}, not {header.producer_epoch}")
        return header.sequence == (sequence if header.producer_epoch == epoch else 0)

    def _original(self, partition: Partition, header: BatchHeader) -> Append:
        identity = _identity(header)
        for append in self._unordered.get(partition.key, ()):
            if _identity(append.header) == identity:
                return append
        if original := producers.recall(partition, header):
            return original
        raise OutOfSequence(f"sequence {header.sequence} does not follow the producer's last batch")


def _identity(header: BatchHeader) -> tuple[int, int, int, int]:
    return header.producer, header.producer_epoch, header.sequence, header.count
