"""An idempotent Kafka producer stores each record once and in order, however outages fall."""

from random import Random

import pytest

from plait.errors import NotNow, OutcomeUnknown
from plait.log.embedded import EmbeddedOrder
from tests.clients.drivers import PATIENCE_SECONDS, Confluent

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
