"""Ordering across servers: replication, the sequencer, failures and recovery. `Member` is its face."""
