"""A gap in a Kafka producer's sequence is its own fault only if the server has not caused it."""

from types import SimpleNamespace

import pytest

from plait.errors import NotNow, OutOfSequence
from plait.log import producers
from plait.log.append import Append
from plait.log.intake import DUE_SECONDS, RETRIES_BEFORE_A_GAP_IS_REAL, Intake, Offer
from plait.ordering.changes import Progress
from plait.wire.batch import read_header
from tests.batches import batch


class Door:
    """An intake, and one partition."""

    def __init__(self, *, wary=False):
        self.intake, self.partition, self.wary = Intake(), SimpleNamespace(key=1, end=Progress()), wary

    def offer(self, sequence, producer=7):
        data = memoryview(batch(b"x", producer=producer, sequence=sequence))
        return Offer(self.partition, read_header(data), data, None, None, self.wary)

    def admit(self, sequence, producer=7):
        return self.intake.admit(self.offer(sequence, producer), lambda append: None)

    def turn_away(self, sequence):
        self.intake.turn_away(self.partition.key, self.offer(sequence).header)

    def order(self, append):
        producers.remember(self.partition.end, append, 0)
        self.intake.settle([append])


def test_a_gap_is_real_only_once_every_batch_that_was_turned_away_is_back():
    door = Door()
    first = door.admit(0)
    door.turn_away(1)
    assert type(door.admit(2)) is NotNow
    door.order(first)
    assert type(door.admit(2)) is NotNow
    door.order(door.admit(1))
    assert type(door.admit(3)) is NotNow
    for sequence in (2, 3):
        door.order(door.admit(sequence))
    assert type(door.admit(5)) is OutOfSequence
    assert door.admit(4).header.sequence == 4


def test_after_a_move_a_producer_gets_its_chance_to_send_what_was_lost_with_the_old_server():
    door = Door(wary=True)
    for _ in range(2 * RETRIES_BEFORE_A_GAP_IS_REAL):
        assert type(door.admit(1)) is NotNow
        door.turn_away(0)
    assert [door.admit(sequence).offset for sequence in (0, 1)] == [0, 1]


@pytest.mark.parametrize(("others", "verdict"), [(1, Append), (2, OutOfSequence)])
def test_an_unknown_producer_that_insists_goes_on_unless_a_hand_over_may_have_left_it_out(
    others, verdict, monkeypatch
):
    monkeypatch.setattr(producers, "HAND_OVER_WEIGHT", 2)
    door = Door(wary=True)
    for producer in range(others):
        door.order(door.admit(0, producer))
    for _ in range(RETRIES_BEFORE_A_GAP_IS_REAL):
        assert [type(door.admit(sequence)) for sequence in (100, 101)] == [NotNow, NotNow]
    assert type(door.admit(100)) is verdict


def test_a_batch_that_was_turned_away_is_awaited_only_while_its_producer_keeps_trying():
    door = Door()
    door.turn_away(3)
    for sweeps in range(5):
        door.intake.sweep(sweeps * DUE_SECONDS)
        door.intake.sweep(sweeps * DUE_SECONDS + 1)
        assert type(door.admit(4)) is NotNow
    for sweeps in (5, 6):  # batch 3 was stored elsewhere, and the producer is idle until it is forgotten
        door.intake.sweep(sweeps * DUE_SECONDS)
    assert door.admit(4).offset == 0
