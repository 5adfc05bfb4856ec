"""A Kafka producer that is not idempotent, which is librdkafka's default."""

import os
import signal
import time

from confluent_kafka import Producer

from plait.cluster.appends import STALL_SECONDS


def test_a_stall_of_some_seconds_does_not_make_it_store_records_twice(cluster):
    producer = Producer({"bootstrap.servers": cluster.servers[0].address})
    producer.produce("t", b"0")
    assert producer.flush(60) == 0
    os.kill(cluster.etcd.pid(0), signal.SIGSTOP)
    for number in range(1, 50):
        producer.produce("t", b"%d" % number)
        time.sleep((STALL_SECONDS + 2) / 50)
    os.kill(cluster.etcd.pid(0), signal.SIGCONT)
    assert producer.flush(60) == 0
    with cluster.connect() as log:
        assert sorted(int(record.value) for record in log.read("t")) == list(range(50))
