"""Bytes on the wire: record batches, frames and messages. No I/O."""
