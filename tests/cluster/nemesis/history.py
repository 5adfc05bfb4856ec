"""What the clients did and saw. All times are of one monotonic clock."""

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple


class Seen(NamedTuple):
    position: int
    topic: str
    partition: int
    offset: int
    key: bytes
    value: bytes


@dataclass(slots=True)
class Append:
    """Its `value` is unique. A Kafka producer is told the `place`, (partition, offset), but no position."""

    writer: str
    topic: str
    key: bytes
    value: bytes
    began: float
    ended: float = math.inf
    outcome: Literal["unknown", "acknowledged", "refused"] = "unknown"
    position: int | None = None
    place: tuple[int, int | None] | None = None


@dataclass(slots=True)
class Read:
    """Of the history's topics, from `start`. Only a `finished` read claims to have reached the tail."""

    reader: str
    start: int
    began: float
    ended: float
    records: list[Seen]
    finished: bool


@dataclass(slots=True)
class Tail:
    reader: str
    began: float
    ended: float
    position: int


@dataclass(slots=True)
class History:
    topics: tuple[str, ...] = ()  # that its readers read, if others share the log; or else all
    appends: list[Append] = field(default_factory=list)  # each writer's in the order of its calls
    reads: list[Read] = field(default_factory=list)
    tails: list[Tail] = field(default_factory=list)
    # Once all is healed and the writers have stopped: the whole log through each server, and through Kafka.
    final_reads: list[Read] = field(default_factory=list)
    fetched: set[tuple[str, int, int, bytes]] | None = None  # topic, partition, offset and value
    stalls: list[str] = field(default_factory=list)  # what did not resume after healing
    forks: list[str] = field(default_factory=list)  # servers that found etcd at odds with their own cuts
    failures: list[str] = field(default_factory=list)  # crashes, surprising errors and wrong diagnoses
    judged: bool = False  # a pipeline holds its own records to account, and adds to the failures
