"""confluent-kafka's idempotent producer, and its consumer. Both block, so they run in threads."""

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from itertools import count
from random import Random
from time import monotonic, sleep

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, KafkaException, Producer, TopicPartition

from tests.cluster.nemesis.clients import KEYS, TOPICS
from tests.cluster.nemesis.history import Append, History
from tests.cluster.nemesis.worker import settings

WRITER = "kafka"
MAX_UNACKNOWLEDGED = 2000


def produce(
    history: History,
    addresses: Sequence[str],
    random: Random,
    stopped: Callable[[], bool],
    patience: float,
    pace: float,
) -> None:
    def settle(append: Append, error: KafkaError | None, message) -> None:
        append.ended = monotonic()
        if error:  # it retries for five minutes, so this is a refusal for good
            history.failures.append(f"{append} failed: {error}")
        else:
            append.outcome, append.place = "acknowledged", (message.partition(), message.offset())

    producer = Producer(
        settings(",".join(addresses))
        | {"enable.idempotence": True, "request.timeout.ms": 2000, "linger.ms": 2}
    )
    numbers = count()
    try:
        while not stopped():
            if len(producer) < MAX_UNACKNOWLEDGED:
                value = f"{WRITER} {next(numbers)}".encode()
                append = Append(WRITER, random.choice(list(TOPICS)), random.choice(KEYS), value, monotonic())
                history.appends.append(append)
                producer.produce(append.topic, value, append.key, on_delivery=partial(settle, append))
            sleep(random.uniform(0, 0.02) / pace)
            producer.poll(0)
        if left := producer.flush(patience):
            history.stalls.append(f"Kafka's producer still waits for {left} acknowledgements")
    except KafkaException as error:
        history.failures.append(f"Kafka's producer gave up: {error}")


def fetch_all(history: History, addresses: Sequence[str], patience: float) -> None:
    options = {"group.id": "unused", "enable.auto.commit": False, "enable.partition.eof": True}
    unfinished = {(topic, n) for topic, partitions in TOPICS.items() for n in range(partitions)}
    fetched, deadline = set(), monotonic() + patience
    with closing(Consumer(settings(",".join(addresses)) | options | {"fetch.wait.max.ms": 20})) as consumer:
        consumer.assign([TopicPartition(topic, n, OFFSET_BEGINNING) for topic, n in unfinished])
        while unfinished and monotonic() < deadline:
            for message in consumer.consume(10_000, 0.1):
                if not message.error():
                    fetched.add((message.topic(), message.partition(), message.offset(), message.value()))
                elif message.error().code() == KafkaError._PARTITION_EOF:
                    unfinished.discard((message.topic(), message.partition()))
    if unfinished:
        history.stalls.append(f"Kafka's consumer did not reach the end of {sorted(unfinished)}")
    else:
        history.fetched = fetched
