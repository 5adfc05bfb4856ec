"""A gap in a Kafka producer's sequence is its own fault only if the server has not caused it."""

from types import SimpleNamespace

from plait.errors import NotNow, OutOfSequence
from plait.log import producers
from plait.log.intake import RETRIES_BEFORE_A_GAP_IS_REAL, Intake, Offer
from plait.ordering.changes import Progress
from plait.wire.batch import read_header
from tests.batches import batch


def test_batches_behind_one_that_was_turned_away_are_asked_for_again():
    intake, partition = Intake(), SimpleNamespace(key=1, end=Progress())

    def offer(sequence):
        data = memoryview(batch(b"x", producer=7, sequence=sequence))
        return Offer(partition, read_header(data), data, None, None)

    def admit(sequence):
        return intake.admit(offer(sequence), lambda append: None)

    def order(append):
        producers.remember(partition.end, append, 0)
        intake.settle([append])

    first = admit(0)
    intake.turn_away(partition.key, offer(1).header)
    assert type(admit(2)) is NotNow
    order(first)
    assert type(admit(2)) is NotNow
    order(admit(1))
    assert type(admit(3)) is OutOfSequence
    assert admit(2).header.sequence == 2


def test_after_a_move_a_gap_is_real_only_once_the_producer_has_had_its_chance_to_fill_it():
    intake, partition = Intake(), SimpleNamespace(key=1, end=Progress(producers_known_from=1))

    def admit(producer, sequence):
        data = memoryview(batch(b"x", producer=producer, sequence=sequence))
        offer = Offer(partition, read_header(data), data, None, None, wary=True)
        return intake.admit(offer, lambda append: None)

    assert type(admit(7, 1)) is NotNow  # its first batch was lost with the old server
    assert [admit(7, sequence).offset for sequence in (0, 1)] == [0, 1]
    forgotten = [type(admit(8, 100)) for _ in range(RETRIES_BEFORE_A_GAP_IS_REAL + 1)]
    assert forgotten == [NotNow] * RETRIES_BEFORE_A_GAP_IS_REAL + [OutOfSequence]
