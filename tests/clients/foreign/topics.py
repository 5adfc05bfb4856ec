"""Sets up and checks topics through Kafka's protocol alone, so that these tests can be tried on Kafka too."""

from contextlib import closing

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic

PARTITIONS = 3


def create_topics(server, *names):
    admin = AdminClient({"bootstrap.servers": server.address})
    for created in admin.create_topics([NewTopic(name, PARTITIONS) for name in names]).values():
        created.result()


def everything(server, topic, isolation="read_committed"):
    """The keys and values that can be read now, as text."""
    settings = {
        "bootstrap.servers": server.address,
        "group.id": "unused",
        "enable.auto.commit": False,
        "enable.partition.eof": True,
        "fetch.wait.max.ms": 10,
        "isolation.level": isolation,
    }
    records, unfinished = [], set(range(PARTITIONS))
    with closing(Consumer(settings)) as consumer:
        consumer.assign([TopicPartition(topic, partition, OFFSET_BEGINNING) for partition in unfinished])
        while unfinished:
            message = consumer.poll(60)
            assert message is not None, f"partitions {unfinished} of {topic} did not end"
            if error := message.error():
                assert error.code() == KafkaError._PARTITION_EOF, error
                unfinished.discard(message.partition())
            else:
                records.append((message.key().decode(), message.value().decode()))
    return records
