"""Copies topics from a Kafka cluster, batch by batch, in transactions that also hold its progress."""
