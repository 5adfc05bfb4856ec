"""Apache Kafka's jars."""

from benchmarks import jars

KAFKA_VERSION = "4.4.0"


def classpath() -> str:
    return jars.classpath("org.apache.kafka", ["kafka_2.13", "kafka-tools"], KAFKA_VERSION)
