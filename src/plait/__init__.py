"""Plait: a durable, sharded, totally ordered log."""
