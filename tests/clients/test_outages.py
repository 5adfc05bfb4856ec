"""However outages fall, a producer stores each record once, and a consumer goes on from its offset."""

import asyncio
import threading
from random import Random

import pytest
from confluent_kafka import TopicPartition

from plait.errors import Moved, NotNow, OutcomeUnknown
from plait.log.embedded import EmbeddedOrder
from plait.machines.coordinator.service import CoordinatorService
from tests.clients.drivers import PATIENCE_SECONDS, Confluent, KafkaPython, gather

PARTITIONS, RECORDS = 4, 1200


@pytest.mark.parametrize("seed", range(2))
def test_outages_in_quick_succession_double_nothing(plait_log, monkeypatch, seed):
    random, submit = Random(seed), EmbeddedOrder.submit

    def fitful(order, offers, done):
        """Does to a request what a cluster's primary does when its shard stalls before or after it."""
        fate = random.random()
        if fate < 0.2:
            for offer in offers:
                order.intake.turn_away(offer.partition.key, offer.header)
            submit(order, [NotNow("an outage", "replicas")] * len(offers), done)
        elif fate < 0.3:
            submit(order, offers, lambda outcomes: done([OutcomeUnknown("a stall")] * len(outcomes)))
        else:
            submit(order, offers, done)

    plait_log.create_topic("t", PARTITIONS)
    monkeypatch.setattr(EmbeddedOrder, "submit", fitful)
    producer = Confluent(plait_log.address).producer(
        batch_num_messages=2, retry_backoff_ms=1, retry_backoff_max_ms=2
    )
    errors = set()
    for n in range(RECORDS):
        producer.produce("t", b"%d" % n, partition=n % PARTITIONS, on_delivery=lambda e, _: errors.add(e))
    assert producer.flush(PATIENCE_SECONDS) == 0
    stored = sorted(plait_log.read("t"), key=lambda record: record.partition)
    assert [int(record.value) for record in stored] == sorted(range(RECORDS), key=lambda n: n % PARTITIONS)
    assert errors == {None}


@pytest.fixture
def halfway(plait_log):
    """Group g has read the first of two records in each of two partitions."""
    plait_log.create_topic("t", 2)
    for partition in (0, 1):
        plait_log.append("t", b"old", partition=partition)
    plait_log.reset_group("g", "t", to=plait_log.tail())
    for partition in (0, 1):
        plait_log.append("t", b"new", partition=partition)
    return plait_log.address


@pytest.mark.parametrize("driver", [Confluent, KafkaPython])
@pytest.mark.parametrize("outage", [Moved, NotNow])
def test_a_member_asks_again_for_offsets_that_the_coordinator_could_not_give(
    halfway, monkeypatch, driver, outage
):
    positions, refusals = CoordinatorService.positions, [outage("an outage", "replicas")] * 3

    async def fitful(*given):
        if refusals:
            raise refusals.pop()
        return await positions(*given)

    monkeypatch.setattr(CoordinatorService, "positions", fitful)
    client = driver(halfway)
    with client.consumer(group_id="g") as consumer:
        consumer.subscribe(["t"])
        assert [message.value for message in client.take(consumer, 2)] == [b"new"] * 2
    assert not refusals


def test_librdkafka_keeps_its_offsets_when_its_assignment_grows_in_an_outage(halfway, monkeypatch):
    positions, asked, grown = CoordinatorService.positions, threading.Event(), threading.Event()

    async def late_refusal(*_):
        monkeypatch.setattr(CoordinatorService, "positions", positions)
        asked.set()
        await asyncio.to_thread(grown.wait, PATIENCE_SECONDS)
        raise NotNow("an outage", "replicas")

    monkeypatch.setattr(CoordinatorService, "positions", late_refusal)
    with Confluent(halfway).consumer() as consumer:
        consumer.incremental_assign([TopicPartition("t", 0)])
        assert asked.wait(PATIENCE_SECONDS)
        consumer.incremental_assign([TopicPartition("t", 1)])
        grown.set()
        messages = gather(2, lambda: [m for m in consumer.consume(2, 0.05) if not m.error()])
    assert [message.value() for message in messages] == [b"new"] * 2
