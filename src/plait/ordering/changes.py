"""Changes of configuration. They travel in cuts, so each takes effect at one point of the order.

A change is judged when it is applied, against ordered state alone. Applying one twice does no harm.
"""

from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from plait.wire.messages import TransactionId
from plait.wire.topics import Compaction, Pin, Retention
from plait.wire.users import UserEdit

Role = Literal["active", "draining", "removed"]


class _Change(Struct, tag=True, frozen=True):
    pass


# Shards


class AddShard(_Change, frozen=True):
    """`replicas` are servers, the primary first. A single server is number 0."""

    token: int
    replicas: tuple[int, ...] = (0,)


class FinalizeShard(_Change, frozen=True):
    id: int


class AddCopy(_Change, frozen=True):
    """The server has copied a finalized shard."""

    shard: int
    server: int


# Topics


class CreateTopic(_Change, frozen=True):
    name: str
    id: int
    partitions: int
    retention: Retention
    pin: Pin = Pin()
    settings: dict[str, str] = {}


class ConfigureTopic(_Change, frozen=True):
    """It is refused if the topic was made or configured after cut `as_of`."""

    id: int
    retention: dict[Literal["ms", "bytes"], int | None]
    as_of: int | None = None
    pin: Pin | None = None
    compaction: Compaction | UnsetType | None = UNSET
    settings: dict[str, str] | None = None


class GrowTopic(_Change, frozen=True):
    id: int
    partitions: int  # in all


class DeleteTopic(_Change, frozen=True):
    id: int


class NewStart(Struct, array_like=True, frozen=True):
    """A partition loses the records below `offset`. The last of them was just below `position`."""

    partition: int
    offset: int
    position: int
    bytes_before: int


class TrimTopic(_Change, frozen=True):
    """A trim made by retention names the policy it followed, and is void if that has since changed."""

    id: int
    starts: list[NewStart]
    policy: Retention | None = None


class HoldTopic(_Change, frozen=True):
    """Nothing from `position` on is removed, until the hold of this name is moved, or released with None."""

    id: int
    name: str
    position: int | None


class Producer(Struct, array_like=True, gc=False):
    """An idempotent producer in one partition. `receipts` packs its last batches."""

    epoch: int
    next_sequence: int
    last_ms: int
    receipts: bytes


class Progress(Struct, array_like=True):
    """How far a partition has come. Between hand-overs, only the replicas of its shard know."""

    offset: int = 0  # the next
    bytes: int = 0  # of all its batches ever
    first_position: int = 0
    position: int = 0  # just past its newest record
    peak_timestamp: int = -1
    appended_ms: int = 0
    producers: dict[int, Producer] = {}
    # Every producer that has written at or above this position is still remembered.
    producers_known_from: int = 0
    # By producer: the offset and position of its first batch in a transaction, which may have ended since.
    undecided: dict[int, tuple[int, int]] = {}


class Handed(Struct, array_like=True, frozen=True):
    key: int
    epoch: int  # under which the old shard wrote
    progress: Progress


class HandOver(_Change, frozen=True):
    """A replica says where partitions ended on the shard that they are leaving."""

    partitions: list[Handed]


# Transactions


class BeginTransaction(_Change, frozen=True):
    """`judge` is the number of the topic whose machine decides it. Without one, its first end does."""

    producer: int
    epoch: int
    timeout_ms: int
    judge: int | None
    owner: str = ""  # the user who may end it


class AddPartitions(BeginTransaction, frozen=True, kw_only=True):
    """Kafka's way to begin one, or widen it: it may write only to the partitions that were added."""

    name: str  # its transactional id, or the start of a long one
    partitions: list[tuple[str, int]]


class EndTransaction(_Change, frozen=True):
    """The one marker for all its partitions."""

    id: TransactionId
    commit: bool


# Sweeps


class Sweep(Struct, array_like=True, frozen=True):
    """How far one server has compacted its files of one topic, in positions."""

    below: int = 0  # no record is left that a key's latest record supersedes, if that lies below this
    cleared: int = 0  # no tombstone is left below this


class Swept(_Change, frozen=True):
    """What a server's files no longer hold, by a sweep that began at cut `as_of`."""

    server: int
    as_of: int
    topics: dict[int, Sweep]  # by number
    aborts: int  # no batch is left of the first so many aborted transactions


class Unswept(_Change, frozen=True):
    """A server is about to take batches from others, which may have compacted less."""

    server: int


# Backups


class HoldBackup(_Change, frozen=True):
    """Begin or renew a hold on all records from `position` on, and with `tables` on all compacted topics."""

    id: int
    position: int
    tables: bool


class ReleaseBackup(_Change, frozen=True):
    id: int


# These leave topics, shards and servers as they are.
ROUTINE_CHANGES = (BeginTransaction, EndTransaction, Swept, Unswept, HoldBackup, ReleaseBackup)

# Users


class EditUser(_Change, frozen=True):
    edit: UserEdit


# Servers


class Join(_Change, frozen=True):
    """A server has started. `previous` is the incarnation that it follows, or 0 if it is new."""

    token: int
    previous: int
    incarnation: int
    address: str
    zone: str
    shards: int
    replicas: int


class MarkDown(_Change, frozen=True):
    server: int


class MarkUp(_Change, frozen=True):
    server: int


class SetRole(_Change, frozen=True):
    server: int
    role: Role


class TakeOver(_Change, frozen=True):
    server: int


class Recovered(_Change, frozen=True):
    """The box has been rebuilt from the servers. Any longer history of the era before is abandoned."""


class Prune(_Change, frozen=True):
    """Every server that is up has the cuts through this one on its disk."""

    through: int


Change = (
    AddShard | FinalizeShard | AddCopy
    | CreateTopic | ConfigureTopic | GrowTopic | DeleteTopic | TrimTopic | HoldTopic | HandOver
    | BeginTransaction | AddPartitions | EndTransaction | Swept | Unswept | EditUser
    | HoldBackup | ReleaseBackup
    | Join | MarkDown | MarkUp | SetRole | TakeOver | Prune | Recovered
)  # fmt: skip
