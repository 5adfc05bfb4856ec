"""What the clients asked and were told. Times are virtual seconds, and NEVER if it did not happen."""

import hashlib
import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

NEVER = math.inf


class Violation(AssertionError):
    """A promise was broken."""


def require(holds: object, promise: str, *evidence: object) -> None:
    if not holds:
        raise Violation("\n  ".join([promise, *(f"{item!r:.500}" for item in evidence)]))


class Sighting(NamedTuple):
    """A record that was acknowledged or read. A fetch gives no position, and `append_many` nothing else."""

    at: float
    value: bytes
    topic: str
    position: int | None
    partition: int | None = None
    offset: int | None = None
    timestamp: int | None = None


@dataclass
class Write:
    """Its value is unique, and so names it."""

    writer: str
    topic: str
    key: bytes | None
    value: bytes = field(repr=False)
    began: float
    partition: int | None = None
    expect_offset: int | None = None
    outcome: Literal["stored", "refused", "unknown"] = "unknown"
    error: str | None = None
    reason: str = ""
    transaction: int | None = None


@dataclass
class Scan:
    """A read, a subscription or a `record_at`. No topics means all."""

    topics: tuple[str, ...]
    began: float
    position: int | None = None
    time_ms: int | None = None
    skip_removed: bool = False
    below: float = NEVER
    ended: float = NEVER
    outcome: Literal["open", "complete", "trimmed"] = "open"
    records: list[Sighting] = field(default_factory=list, repr=False)

    def covers(self, topic: str) -> bool:
        return not self.topics or topic in self.topics


@dataclass
class Removal:
    """A trim below a position, or a deletion."""

    topic: str
    began: float
    below: int | None = None
    ended: float = NEVER


class Tail(NamedTuple):
    began: float
    ended: float
    position: int


@dataclass
class History:
    writes: dict[bytes, Write] = field(default_factory=dict)
    sightings: list[Sighting] = field(default_factory=list)
    scans: list[Scan] = field(default_factory=list)
    removals: list[Removal] = field(default_factory=list)
    tails: list[Tail] = field(default_factory=list)
    # In a cluster, batches can be ordered just after their topic's deletion. They then go again.
    wasted_positions: list[int] = field(default_factory=list)
    dense: bool = True  # if not, machines and aborted transactions take positions and offsets too
    clock_spread_seconds: float = 0.0  # between the furthest that servers' clocks have been behind and ahead

    def digest(self) -> str:
        return hashlib.sha256(repr(self).encode()).hexdigest()
