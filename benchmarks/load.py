"""What a client is asked to write or read, and the records that this stands for."""

import random
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from itertools import cycle, islice

POOL_BYTES = 4_000_000


@dataclass(frozen=True)
class Load:
    topic: str = "unnamed"
    records: int = 1
    record_bytes: int = 100
    uneven: bool = False
    """Sizes then run from half of `record_bytes` to one and a half times it."""
    partitions: int = 1
    copies: int = 1
    records_per_call: int = 1000
    settings: Mapping[str, object] = field(default_factory=dict)
    """Passed to a Kafka producer."""

    def values(self) -> Iterator[bytes]:
        return islice(cycle(payloads(self.record_bytes, self.uneven)), self.records)

    def calls(self) -> Iterator[tuple[int, list[bytes]]]:
        """The values in lists of `records_per_call`, dealt to the partitions in turn."""
        values = self.values()
        for partition in cycle(range(self.partitions)):
            if not (chunk := list(islice(values, self.records_per_call))):
                return
            yield partition, chunk

    def checksum(self) -> int:
        pool = payloads(self.record_bytes, self.uneven)
        laps, rest = divmod(self.records, len(pool))
        return laps * checksum(pool) + checksum(pool[:rest])


@cache
def payloads(record_bytes: int, uneven: bool = False) -> list[bytes]:
    """Random values, made once and reused in a cycle, so that no run is timed making them."""
    generator = random.Random(record_bytes)
    sizes = []
    for _ in range(POOL_BYTES // record_bytes // 2):  # in pairs, so that the mean stays exact
        spread = generator.randint(-record_bytes // 2, record_bytes // 2) if uneven else 0
        sizes += record_bytes + spread, record_bytes - spread
    return list(map(generator.randbytes, sizes))


def checksum(values: Iterable[bytes]) -> int:
    """Blind to order, because the peers have none across partitions."""
    return sum(map(zlib.crc32, values))
