"""What a partition remembers of idempotent producers, so that a retry is answered and not stored."""

import struct

from plait.log.append import Append
from plait.log.state import Partition, Producer, State
from plait.storage.limits import Limits
from plait.wire.batch import SEQUENCE_MODULUS, BatchHeader

REMEMBERED_BATCHES = 5  # as many as a producer may have in flight to one partition
_RECEIPT = struct.Struct("<iiqqi")  # sequence, count, offset, position, shard
_KEPT_BYTES = (REMEMBERED_BATCHES - 1) * _RECEIPT.size


def sequence_after(header: BatchHeader) -> int:
    return (header.sequence + header.count) % SEQUENCE_MODULUS


def remember(append: Append, time_ms: int) -> None:
    header = append.header
    receipts = _RECEIPT.pack(header.sequence, header.count, append.offset, append.position, append.shard)
    known = append.partition.producers.get(header.producer)
    if known and known.epoch == header.producer_epoch:
        receipts = known.receipts[-_KEPT_BYTES:] + receipts
    append.partition.producers[header.producer] = Producer(
        header.producer_epoch, sequence_after(header), time_ms, receipts
    )


def recall(partition: Partition, header: BatchHeader) -> Append | None:
    """The ordered batch of which this one is a repeat."""
    known = partition.producers.get(header.producer)
    if known and known.epoch == header.producer_epoch:
        for sequence, count, offset, position, shard in _RECEIPT.iter_unpack(known.receipts):
            if (sequence, count) == (header.sequence, header.count):
                return Append(partition, header, memoryview(b""), offset, shard, position=position)
    return None


def forget_idle(state: State, limits: Limits) -> None:
    """Forget producers that have long been silent, and then the oldest of any that are too many."""
    excess = sum(len(partition.producers) for partition in state.partitions.values()) - limits.producers
    cutoff_ms = state.head.time_ms - limits.producer_idle_ms
    if excess > 0:
        times = sorted(known.last_ms for p in state.partitions.values() for known in p.producers.values())
        cutoff_ms = max(cutoff_ms, times[excess - 1])
    for partition in state.partitions.values():
        for producer in [key for key, known in partition.producers.items() if known.last_ms <= cutoff_ms]:
            position = _RECEIPT.unpack(partition.producers.pop(producer).receipts[-_RECEIPT.size :])[3]
            state.producers_known_from = max(state.producers_known_from, position + 1)
