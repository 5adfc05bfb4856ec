"""Deterministic state machines, each fed by an internal partition and run at that partition's home."""
