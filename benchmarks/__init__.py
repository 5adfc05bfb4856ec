"""Plait beside Kafka, Redis and NATS, measured in one run: `python -m benchmarks --help`."""
