"""What consumers tell each other through their group: subscriptions and assignments."""

from collections.abc import Iterable
from contextlib import suppress

from plait.errors import Error
from plait.wire.kafka.reader import INT16, INT32, Reader, pack_string

PROTOCOL_TYPE = "consumer"
_VERSION_0 = INT16.pack(0)
_NO_USER_DATA = INT32.pack(0)

Assignment = dict[str, list[int]]  # partitions by topic


def encode_subscription(topics: Iterable[str]) -> bytes:
    names = list(map(pack_string, topics))
    return b"".join((_VERSION_0, INT32.pack(len(names)), *names, _NO_USER_DATA))


def decode_subscription(data: bytes) -> list[str] | None:
    """The topics, with which every version begins; or None if it is something else."""
    with suppress(Error):
        reader = Reader(memoryview(data), at=INT16.size)
        return [reader.string() for _ in range(reader.count())]
    return None


def encode_assignment(assignment: Assignment) -> bytes:
    topics = [
        b"".join((pack_string(topic), INT32.pack(len(partitions)), *map(INT32.pack, partitions)))
        for topic, partitions in assignment.items()
    ]
    return b"".join((_VERSION_0, INT32.pack(len(topics)), *topics, _NO_USER_DATA))


def decode_assignment(data: bytes) -> Assignment:
    """Empty if it is something else."""
    with suppress(Error):
        reader = Reader(memoryview(data), at=INT16.size)
        return {
            reader.string(): [reader.unpack(INT32)[0] for _ in range(reader.count())]
            for _ in range(reader.count())
        }
    return {}
