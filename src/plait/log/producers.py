"""What a partition remembers of idempotent producers, so that a retry is answered and not stored."""

import struct
from collections.abc import Iterable

from msgspec.structs import replace

from plait.log import transactions
from plait.log.append import Append
from plait.log.state import Partition, State
from plait.ordering.changes import Producer, Progress
from plait.storage.limits import Limits
from plait.wire.batch import SEQUENCE_MODULUS, BatchHeader

REMEMBERED_BATCHES = 5  # as many as a producer may have in flight to one partition
# A hand-over must fit one request to etcd. A partition with more producers forgets its oldest.
HAND_OVER_WEIGHT = 2000  # partitions and producers together
_RECEIPT = struct.Struct("<iiqqi")  # sequence, count, offset, position, shard
_KEPT_BYTES = (REMEMBERED_BATCHES - 1) * _RECEIPT.size


def sequence_after(header: BatchHeader) -> int:
    return (header.sequence + header.count) % SEQUENCE_MODULUS


def remember(end: Progress, append: Append, time_ms: int) -> None:
    header = append.header
    receipts = _RECEIPT.pack(header.sequence, header.count, append.offset, append.position, append.shard)
    known = end.producers.get(header.producer)
    if known and known.epoch == header.producer_epoch:
        receipts = known.receipts[-_KEPT_BYTES:] + receipts
    end.producers[header.producer] = Producer(
        header.producer_epoch, sequence_after(header), time_ms, receipts
    )


def recall(partition: Partition, header: BatchHeader) -> Append | None:
    """The ordered batch of which this one is a repeat."""
    known = partition.end.producers.get(header.producer)
    if known and known.epoch == header.producer_epoch:
        for sequence, count, offset, position, shard in _RECEIPT.iter_unpack(known.receipts):
            if (sequence, count) == (header.sequence, header.count):
                return Append(partition.key, header, memoryview(b""), offset, shard, position=position)
    return None


def forget_idle(state: State, limits: Limits) -> None:
    """Forget producers that have long been silent, and then the oldest of any that are too many."""
    ends = [partition.end for partition in state.partitions.values() if partition.end.producers]
    excess = sum(len(end.producers) for end in ends) - limits.producers
    cutoff_ms = state.head.time_ms - limits.producer_idle_ms
    if excess > 0:
        times = sorted(known.last_ms for end in ends for known in end.producers.values())
        cutoff_ms = max(cutoff_ms, times[excess - 1])
    for end in ends:
        transactions.forget_decided(state, end)
        _forget(end, [producer for producer, known in end.producers.items() if known.last_ms <= cutoff_ms])


def to_hand_over(state: State, end: Progress) -> Progress:
    """A copy that remembers only the latest producers."""
    copy = replace(end, producers=dict(end.producers))
    transactions.forget_decided(state, copy)
    oldest_first = sorted(copy.producers, key=lambda producer: copy.producers[producer].last_ms)
    _forget(copy, oldest_first[:-HAND_OVER_WEIGHT])
    return copy


def _forget(end: Progress, forgotten: Iterable[int]) -> None:
    for producer in forgotten:
        position = _RECEIPT.unpack(end.producers.pop(producer).receipts[-_RECEIPT.size :])[3]
        end.producers_known_from = max(end.producers_known_from, position + 1)
