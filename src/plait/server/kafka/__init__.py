"""The front for Kafka's calls."""
