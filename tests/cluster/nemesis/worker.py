"""A consume-transform-produce loop on confluent-kafka. It takes a name and servers, and prints its errors."""

import secrets
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from random import Random

from confluent_kafka import Consumer, KafkaException, Message, Producer, TopicPartition

INPUT, OUTPUT, GROUP = "in", "out", "workers"
DOOMED = b"doomed"  # marks the outputs of a transaction that is aborted on purpose
ERROR, HUNG = "error:", "hung"
ABORT_CHANCE = 0.2
BATCH_RECORDS = 200
SESSION_MS = 5000
CALL_SECONDS = 10
HUNG_SECONDS = 3


def settings(servers: str) -> dict[str, object]:
    """Short waits, so that a client retries in the middle of faults and does not sleep through them."""
    return {
        "bootstrap.servers": servers,
        "socket.timeout.ms": 3000,
        "socket.connection.setup.timeout.ms": 1000,
        "reconnect.backoff.max.ms": 500,
        "log_level": 0,
    }


class Worker:
    def __init__(self, name: str, servers: str) -> None:
        # Once librdkafka has bootstrapped anew, it never sends a transaction's offsets.
        shared = settings(servers) | {"metadata.recovery.strategy": "none"}
        self._producing = shared | {"transactional.id": name, "transaction.timeout.ms": 2 * SESSION_MS}
        self._consumer = Consumer(
            shared
            | {
                "group.id": GROUP,
                "enable.auto.commit": False,
                "auto.offset.reset": "earliest",
                "session.timeout.ms": SESSION_MS,
                "heartbeat.interval.ms": 300,
                "fetch.wait.max.ms": 100,
            }
        )
        self._batch: list[Message] = []
        self._random = Random()

    def run(self) -> None:
        """Until an error that only new clients can get past."""
        with closing(self._consumer):
            self._new_producer()
            self._consumer.subscribe([INPUT], on_revoke=lambda *_: self._batch.clear())
            while True:
                message = self._consumer.poll(0 if self._batch else 0.2)
                if message is not None and message.error():
                    print(ERROR, message.error(), flush=True)
                elif message is not None:
                    self._batch.append(message)
                if self._batch and (message is None or len(self._batch) == BATCH_RECORDS):
                    self._transact()
                    self._batch.clear()

    def _new_producer(self) -> None:
        """It aborts what the last one left open."""
        self._producer = Producer(self._producing)
        _insist(self._producer.init_transactions)

    def _transact(self) -> None:
        producer, doomed = self._producer, self._random.random() < ABORT_CHANCE
        following = {message.partition(): message.offset() + 1 for message in self._batch}
        offsets = [TopicPartition(INPUT, *place) for place in following.items()]
        member = self._consumer.consumer_group_metadata()
        producer.begin_transaction()
        try:
            for message in self._batch:
                attempt = DOOMED if doomed else secrets.token_hex(6).encode()
                producer.produce(OUTPUT, message.value() + b"/" + attempt, key=message.value())
            producer.flush(CALL_SECONDS)
            _unless_hung(lambda seconds: producer.send_offsets_to_transaction(offsets, member, seconds))
            _insist(producer.abort_transaction if doomed else producer.commit_transaction)
            if not doomed:
                return
        except TimeoutError:
            print(HUNG, flush=True)
            self._new_producer()
        except KafkaException as error:
            if not error.args[0].txn_requires_abort():
                raise
            print(ERROR, error, flush=True)
            _insist(producer.abort_transaction)
        for place in {message.partition(): message.offset() for message in reversed(self._batch)}.items():
            self._consumer.seek(TopicPartition(INPUT, *place))


def _unless_hung(call: Callable[[float], object]) -> None:
    """librdkafka waits for ever for a group's coordinator that has left the metadata (its issue 5511)."""
    thread = ThreadPoolExecutor(1)
    done = thread.submit(_insist, call)
    thread.shutdown(wait=False)
    done.result(HUNG_SECONDS)


def _insist(call: Callable[[float], object]) -> None:
    while True:
        try:
            call(CALL_SECONDS)
            return
        except KafkaException as error:
            if not error.args[0].retriable():
                raise
            print(ERROR, error, flush=True)


if __name__ == "__main__":
    while True:
        try:
            Worker(*sys.argv[1:]).run()
        except KafkaException as failure:
            print(ERROR, failure, flush=True)
