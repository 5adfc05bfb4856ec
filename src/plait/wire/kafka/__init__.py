"""Kafka's requests and replies, as bytes and as typed values."""
