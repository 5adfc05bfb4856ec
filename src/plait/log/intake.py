"""Judges batches as they arrive, against the ordered state and the batches still on their way to it."""

from collections import deque
from collections.abc import Callable, Iterable

from msgspec import Struct

from plait.errors import Conflict, Error, NotNow, OutOfSequence, StaleProducer, UnknownProducer
from plait.log import producers
from plait.log.append import Append, Outcome
from plait.log.state import Partition
from plait.wire.batch import NO_PRODUCER, SEQUENCE_MODULUS, BatchHeader

MAX_TURNED_AWAY_PRODUCERS = 100_000
# Producers retry in order, so one that sends a batch more often than this has no earlier one to send.
RETRIES_BEFORE_A_GAP_IS_REAL = 5
# Far longer than producers wait between tries, and far shorter than a partition remembers them.
DUE_SECONDS = 3600.0


class Offer(Struct, gc=False):
    """A batch whose bytes have been checked."""

    partition: Partition
    header: BatchHeader
    data: memoryview
    since: int | None
    expect_offset: int | None
    # The producer's earlier batches may have been lost with another server, so none may be taken on trust.
    wary: bool = False
    # On a single server: it is stored only if those before it in its request are.
    dependent: bool = False


class _Due(Struct, gc=False):
    """The sequences of the first and last batch that a producer has been asked to send again."""

    epoch: int
    first: int
    last: int
    tries: int = 0  # how often in a row the first has been refused for a gap
    recent: bool = True  # asked for since the last sweep


class Intake:
    """What `admit` returns may be told only once the partition's earlier batches are ordered."""

    def __init__(self) -> None:
        self._unordered: dict[int, deque[Append]] = {}  # by partition key, oldest first
        self._newest: dict[tuple[int, int], BatchHeader] = {}  # unordered, by partition key and producer
        self._turned_away: dict[tuple[int, int], _Due] = {}  # likewise
        self._sweep_at = 0.0

    def unordered_records(self) -> int:
        return sum(append.header.count for queue in self._unordered.values() for append in queue)

    def newest(self, key: int) -> Append | None:
        queue = self._unordered.get(key)
        return queue[-1] if queue else None

    def admit(self, offer: Offer, store: Callable[[Append], object]) -> Outcome:
        """Give the batch its offset and `store` it; or find the earlier batch of which it is a repeat."""
        try:
            return self._admit(offer, store)
        except Error as verdict:
            return verdict.with_traceback(None)

    def settle(self, appends: Iterable[Append]) -> None:
        """These, the oldest that their partitions admitted, are now ordered or void."""
        for append in appends:
            queue = self._unordered[append.key]
            queue.popleft()
            if not queue:
                del self._unordered[append.key]
            writer = (append.key, append.header.producer)
            if self._newest[writer] is append.header:
                del self._newest[writer]
            if append.void:
                self.turn_away(append.key, append.header)
            elif (due := self._turned_away.get(writer)) and _place(append.header) >= (due.epoch, due.last):
                del self._turned_away[writer]

    def turn_away(self, key: int, header: BatchHeader) -> None:
        """The batch will come again, and the producer's later ones must not get in ahead of it."""
        if header.producer != NO_PRODUCER:
            self._ask_again(key, header).tries = 0

    def sweep(self, now: float) -> None:
        """A batch that is no longer offered was a repeat, or went to another server.

        To wait for it would shut its producer out, once the partition has forgotten how far that had come.
        """
        if now >= self._sweep_at:
            self._sweep_at = now + DUE_SECONDS
            self._turned_away = {writer: due for writer, due in self._turned_away.items() if due.recent}
            for due in self._turned_away.values():
                due.recent = False

    def _ask_again(self, key: int, header: BatchHeader) -> _Due:
        if len(self._turned_away) >= MAX_TURNED_AWAY_PRODUCERS:
            self._turned_away = dict(list(self._turned_away.items())[MAX_TURNED_AWAY_PRODUCERS // 2 :])
        epoch, sequence = _place(header)
        due = self._turned_away.get((key, header.producer))
        if due is None or due.epoch < epoch:
            due = self._turned_away[key, header.producer] = _Due(epoch, sequence, sequence)
        if due.epoch == epoch:
            due.first, due.last = min(due.first, sequence), max(due.last, sequence)
            due.tries += sequence == due.first
            due.recent = True
        return due

    def _admit(self, offer: Offer, store: Callable[[Append], object]) -> Append:
        partition, header = offer.partition, offer.header
        queue = self._unordered.get(partition.key)
        if header.producer != NO_PRODUCER and not self._follows(partition, header, offer.since, offer.wary):
            return self._original(partition, header)
        offset = queue[-1].offset + queue[-1].header.count if queue else partition.end.offset
        if offer.expect_offset is not None and offer.expect_offset != offset:
            raise Conflict(f"the partition's next offset is {offset}, not {offer.expect_offset}", offset)
        append = Append(partition.key, header, offer.data, offset)
        if queue is None:
            queue = self._unordered[partition.key] = deque()
        queue.append(append)
        self._newest[partition.key, header.producer] = header
        store(append)
        return append

    def _follows(self, partition: Partition, header: BatchHeader, since: int | None, wary: bool) -> bool:
        writer = (partition.key, header.producer)
        if newest := self._newest.get(writer):
            epoch, sequence = newest.producer_epoch, producers.sequence_after(newest)
        elif known := partition.end.producers.get(header.producer):
            epoch, sequence = known.epoch, known.next_sequence
        elif since is not None:
            # No guessing for Plait's own client: a new producer begins at 0, too lately to be forgotten.
            if header.sequence or since < partition.end.producers_known_from:
                raise UnknownProducer("the server no longer remembers what this client has sent")
            return True
        elif wary:
            due = self._turned_away.get(writer)
            if due and due.tries >= RETRIES_BEFORE_A_GAP_IS_REAL and _place(header) == (due.epoch, due.first):
                # It has been idle for long, or wrote to a deleted topic of this name; unless the hand-over
                # had no room for it, and then the batch may be a repeat.
                return len(partition.end.producers) < producers.HAND_OVER_WEIGHT or not header.sequence
            epoch, sequence = header.producer_epoch, 0
        elif due := self._turned_away.get(writer):
            epoch, sequence = due.epoch, due.first
        else:
            return True  # Kafka's rule: a producer whose state has expired goes on from any sequence
        if header.producer_epoch < epoch:
            raise StaleProducer(f"the producer's epoch is now {epoch}, not {header.producer_epoch}")
        gap = (header.sequence - (sequence if header.producer_epoch == epoch else 0)) % SEQUENCE_MODULUS
        if 0 < gap < SEQUENCE_MODULUS // 2 and since is None and (wary or writer in self._turned_away):
            # The gap may be of our making. Told that it is out of sequence, a Kafka producer would take a new
            # epoch, and send under it again what other partitions have stored but not yet acknowledged.
            self._ask_again(partition.key, header)
            raise NotNow("the producer's earlier batches must be sent again first", "replicas")
        return not gap

    def _original(self, partition: Partition, header: BatchHeader) -> Append:
        identity = _identity(header)
        for append in self._unordered.get(partition.key, ()):
            if _identity(append.header) == identity:
                return append
        if original := producers.recall(partition, header):
            return original
        raise OutOfSequence(f"sequence {header.sequence} does not follow the producer's last batch")


def _place(header: BatchHeader) -> tuple[int, int]:
    return header.producer_epoch, header.sequence


def _identity(header: BatchHeader) -> tuple[int, int, int, int]:
    return header.producer, header.producer_epoch, header.sequence, header.count
