"""Plait's own calls. Each request names the type of its reply."""

from collections.abc import Iterable
from typing import Annotated, ClassVar, Generic, Literal, NamedTuple, TypeVar

from msgspec import Meta, Raw, Struct

from plait import errors
from plait.wire.address import Address
from plait.wire.batch import HEADER_BYTES, MAX_BATCH_RECORDS
from plait.wire.topics import Compaction, Pin, Retention

MAX_BATCHES_PER_APPEND = 10_000
MAX_TOPICS_PER_READ = 10_000
MAX_HOLD_NAME_CHARACTERS = 200
MAX_OPEN_COMMANDS = 10_000  # of one client at one machine
MAX_TRANSACTION_TIMEOUT_MS = 15 * 60_000

Natural = Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]
Reply = TypeVar("Reply")

_ERRORS: dict[str, type[errors.Error]] = {
    name: kind
    for name, kind in vars(errors).items()
    if isinstance(kind, type) and issubclass(kind, errors.Error)
}


class Failure(Struct, array_like=True, tag=True):
    """An error on its way to the client."""

    kind: str
    message: str
    details: dict[str, int | str | None] = {}

    @classmethod
    def of(cls, error: errors.Error) -> "Failure":
        kind = next(kind for kind in type(error).__mro__ if kind.__name__ in _ERRORS)
        return cls(kind.__name__, str(error), vars(error))

    def error(self) -> errors.Error:
        error = _ERRORS.get(self.kind, errors.Error)(self.message)
        vars(error).update(self.details)
        return error


class PartitionInfo(Struct, frozen=True, omit_defaults=True):
    """It holds the offsets from `start_offset` up to `end_offset`.

    `shard` is its home now, or -1 if it has none. `server` is the address of that shard's primary: None
    while the partition is changing homes, and empty on a single server. If it is `stale`, no replica
    answered, and `end_offset` and `bytes` may be far too low.
    """

    index: int
    shard: int
    start_offset: int
    end_offset: int
    bytes: int
    server: str | None
    stale: bool = False


class TopicInfo(Struct, frozen=True):
    name: str
    id: int
    partitions: list[PartitionInfo]
    retention: Retention
    pin: Pin

    @property
    def stale(self) -> bool:
        return any(partition.stale for partition in self.partitions)


class ShardInfo(Struct, frozen=True):
    """`copies` are the servers that were given the shard after it was finalized."""

    id: int
    state: Literal["open", "finalized"]
    primary: str
    backups: list[str]
    copies: list[str]
    partitions: int
    records: int


class ServerInfo(Struct, frozen=True):
    """A server, as the one that answered sees it. What it cannot know is None.

    `lag_cuts` is how far it is behind in applying the order. `shards_to_copy` counts the shards that must
    be copied elsewhere before it can be removed without leaving one short.
    """

    id: int
    address: str
    zone: str
    state: Literal["up", "down", "draining", "drained"]
    open_shards: int
    shards_to_copy: int
    lag_cuts: int | None
    clock_skew_ms: float | None
    stored_bytes: int | None
    free_bytes: int | None
    cold_bytes: int | None = None  # in the bucket


class Problem(Struct, frozen=True):
    layer: errors.Layer
    message: str


class HoldInfo(Struct, frozen=True):
    """It keeps a topic's records from `position` on. With `against_policy`, that may hold retention back."""

    topic: str
    name: str
    position: int
    against_policy: bool


class TransactionInfo(Struct, frozen=True):
    """An open transaction. Only a Kafka producer's has a `name`, its transactional id, and `topics`."""

    name: str
    producer: int
    topics: list[str]
    position: int  # readers may be waiting here or later
    open_ms: int
    timeout_ms: int


class Status(Struct, frozen=True):
    """`writable` says whether appends can succeed now; `problems` says in words what is wrong."""

    writable: bool
    problems: list[Problem]
    servers: list[ServerInfo]
    sequencer: str
    replicas: int
    cut: int
    tail: int
    unordered_records: int
    open_shards: int
    topics: int
    partitions: int
    stored_bytes: int
    free_bytes: int
    holds: list[HoldInfo] = []
    long_transactions: list[TransactionInfo] = []  # the oldest few


class TransactionId(NamedTuple):
    producer: int
    epoch: int
    cut: int  # that began it


class Call(Struct, Generic[Reply], tag=True, array_like=True):
    API_KEY: ClassVar[int]  # far above Kafka's own

    def fits(self, reply: Reply) -> bool:
        """Whether the reply, beyond having its type, can be acted on. If not, it counts as no answer."""
        return True


class Request(Call[Reply]):
    """A client's call."""

    API_KEY = 0x504C


class Pong(Struct, array_like=True):
    """`token` names the server's data directory, and `incarnation` this run of it."""

    log_id: str
    token: int
    incarnation: int
    servers: list[str]  # empty on a single server


class Ping(Request[Pong]):
    """Answered at once, whatever state the cluster is in."""

    def fits(self, reply: Pong) -> bool:
        return _are_addresses(reply.servers)


class OutgoingBatch(Struct, array_like=True, gc=False):
    """`topic` is an id or a name. `since` is a position that the log had reached before the batch was
    first sent; with it, the server says when it may have forgotten the batch, and does not guess."""

    topic: int | str
    partition: int
    data: memoryview
    since: Natural | None = None
    expect_offset: Natural | None = None


class Stored(Struct, array_like=True, tag=True, gc=False):
    """Where a batch's first record went, and how many partitions its topic has now."""

    position: int
    offset: int
    shard: int
    partitions: int = 0


class Appended(Struct, array_like=True, gc=False):
    """A result for each batch. `layout` rises whenever topics or shards change."""

    results: list[Stored | Failure]
    tail: int
    layout: int


class Append(Request[Appended]):
    batches: Annotated[list[OutgoingBatch], Meta(max_length=MAX_BATCHES_PER_APPEND)]

    def fits(self, reply: Appended) -> bool:
        return len(reply.results) == len(self.batches)


class Span(Struct, array_like=True, gc=False):
    """Records `skip` up to `stop` of a stored batch whose first record is at `position`."""

    topic: str
    partition: int
    position: int
    skip: int
    stop: int
    size: int


class Cursor(Struct, array_like=True, frozen=True):
    """A reader's place. The server keeps nothing, so a read can go on over any connection.

    The reader has seen all it wants below `position`, and stops at `end` if there is one. It accepts
    that records were removed up to cut `as_of`; a later removal ahead of it is an error.
    A `soft_end` moves on with any compaction that passes it, so that the reader still meets every key.
    """

    log_id: str
    position: Natural
    end: Natural | None
    as_of: Natural
    soft_end: bool = False

    def follows(self, old: "Cursor") -> bool:
        """No field goes back, so no reader can be led in a circle."""
        return (
            (self.log_id, self.soft_end, self.end is None) == (old.log_id, old.soft_end, old.end is None)
            and self.position >= old.position
            and self.as_of >= old.as_of
            and (self.end or 0) >= (old.end or 0)
        )


class Page(Struct, array_like=True):
    """`data` holds the spans' batches end to end. With `more`, the next page is ready too."""

    spans: list[Span]
    data: memoryview
    next: Cursor
    more: bool = False

    def is_whole(self) -> bool:
        size = 0
        for span in self.spans:
            if span.size < HEADER_BYTES or not 0 <= span.skip < span.stop <= MAX_BATCH_RECORDS:
                return False
            size += span.size
        return size == len(self.data)


TopicNames = Annotated[list[str], Meta(max_length=MAX_TOPICS_PER_READ)]
# Narrows a read to some partitions: by topic's id and partition, the first offset, or None for all.
Starts = dict[Natural, dict[Natural, Natural | None]]


class Seek(Request[Cursor]):
    """Begin a read at a position, a time, the first of some offsets, or the oldest record kept."""

    topics: TopicNames
    position: Natural | None
    time_ms: int | None
    follow: bool
    skip_removed: bool
    starts: Starts | None = None


class Read(Request[Page]):
    """The next page. It waits up to `wait_ms` for new records, or for a transaction in its way to end."""

    topics: TopicNames
    cursor: Cursor
    wait_ms: Natural
    starts: Starts | None = None

    def fits(self, reply: Page) -> bool:
        return reply.is_whole() and reply.next.follows(self.cursor)


class RecordAt(Request[Page]):
    position: Natural

    def fits(self, reply: Page) -> bool:
        return reply.is_whole()


class Tail(Request[int]):
    pass


class Begin(Request[TransactionId]):
    """Open a transaction. Until it ends, the producer's transactional batches of this epoch belong to it."""

    producer: Natural
    epoch: Annotated[int, Meta(ge=0, lt=1 << 15)]
    timeout_ms: Annotated[int, Meta(gt=0, le=MAX_TRANSACTION_TIMEOUT_MS)]
    judge: str | None = None  # the machine that will decide it


class End(Request[bool]):
    """Decide a transaction that has no judge, unless it has ended. The reply says whether it committed."""

    id: TransactionId
    commit: bool


class Abort(Request[None]):
    """Have a machine abort a transaction that it judges, unless it has decided already."""

    machine: str
    id: TransactionId


class Home(Struct, array_like=True):
    server: str  # empty on a single server
    tail: int


class FindMachine(Request[Home]):
    """The server that runs a machine, which is made if it is missing."""

    name: str


class ListMachines(Request[list[str]]):
    pass


class Once(Struct, array_like=True, frozen=True, gc=False):
    """Makes a command take effect once. The client has done with its commands below `floor`.

    `since` is a position that the log had reached before the command was first sent.
    """

    client: Natural
    sequence: Natural
    floor: Natural
    since: Natural


class CallMachine(Request[Raw]):
    """One of the machine's own calls, and its reply."""

    name: str
    call: Raw
    once: Once | None


class Decided(Struct, array_like=True):
    reply: Raw
    stored: Stored


class AppendAndDecide(Request[Decided | None]):
    """A transaction's only batch and the command that decides it, in one cut, which takes a single server.

    None means that this request did neither.
    """

    batch: OutgoingBatch
    command: CallMachine


class Topics(Struct, array_like=True):
    topics: list[TopicInfo]
    tail: int
    layout: int
    homeless: Problem | None = None  # why a partition has no server

    def has_one_whole(self) -> bool:
        partitions = self.topics[0].partitions if len(self.topics) == 1 else []
        in_order = all(partition.index == index for index, partition in enumerate(partitions))
        return bool(partitions) and in_order and _are_addresses({p.server for p in partitions if p.server})


class DescribeTopics(Request[Topics]):
    """One topic, or all of them."""

    name: str | None

    def fits(self, reply: Topics) -> bool:
        return self.name is None or reply.has_one_whole()


class FindTopic(Request[Topics]):
    """Where to append to a topic. With `create`, it is made with one partition if it is missing.

    A writer that was turned away gives the layout under which it was, and the server waits a little for
    a newer one. The partitions' offsets and sizes may be out of date.
    """

    name: str
    stale_layout: int | None
    create: bool

    def fits(self, reply: Topics) -> bool:
        return reply.has_one_whole()


class CreateTopic(Request[TopicInfo]):
    """The client picks the `id`, so a repeat of this request finds its own topic and succeeds."""

    name: str
    id: Natural
    partitions: int
    retention: Retention
    pin: Pin = Pin()


class ConfigureTopic(Request[TopicInfo]):
    """Sets the limits that it names and whatever is not None, and leaves the rest.

    It is a Conflict if the topic was configured after `layout`, so a late copy cannot undo a newer change.
    """

    name: str
    retention: dict[Literal["ms", "bytes"], int | None]
    layout: Natural | None = None
    pin: Pin | None = None
    compaction: Compaction | bool | None = None  # True keeps the one it has, if any
    partitions: int | None = None


class DeleteTopic(Request[None]):
    """Names the `id`, so a repeat cannot delete a newer topic of the same name."""

    id: Natural


class Trim(Request[None]):
    name: str
    before: Natural


class Hold(Request[None]):
    topic: str
    name: Annotated[str, Meta(min_length=1, max_length=MAX_HOLD_NAME_CHARACTERS)]
    position: Natural | None


class ListShards(Request[list[ShardInfo]]):
    pass


class AddShard(Request[ShardInfo]):
    """A repeat with the same `token` adds nothing."""

    token: Natural


class FinalizeShard(Request[ShardInfo]):
    id: Natural


class GetStatus(Request[Status]):
    pass


class SetServerRole(Request[None]):
    id: Natural
    role: Literal["active", "draining", "removed"]


class Recover(Request[bool]):
    """Rebuild etcd from the servers, but for those named. The reply says whether it had to."""

    without: list[Natural]


def _are_addresses(servers: Iterable[str]) -> bool:
    try:
        return all(map(Address.parse, servers))
    except errors.Invalid:
        return False
