"""The calls of consistent objects. Keys and values are opaque bytes. The writes are also a stored format."""

from hashlib import blake2b
from types import NoneType
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct, msgpack

from plait.wire.messages import Call, Failure, Natural, Reply, TransactionId

OBJECTS = "objects"  # the kind of machine; there is one for each namespace
MAX_VALUE_BYTES = 1_000_000
MAX_KEY_BYTES = 4096
MAX_NAME_CHARACTERS = 500
MIN_LEASE_MS, MAX_LEASE_MS = 500, 3600_000
DEAD_LETTERS_SUFFIX = ".dead"
FOLLOWERS_SUFFIX = ".followers"  # of the semaphore that a map's followers hold
MAX_PREFIXES = 1024

TableKind = Literal["counter", "reference", "set", "map"]
PermitsKind = Literal["lock", "semaphore", "election"]
Kind = TableKind | PermitsKind | Literal["queue", "latch"]

Name = Annotated[str, Meta(min_length=1, max_length=MAX_NAME_CHARACTERS)]
Key = Annotated[bytes, Meta(max_length=MAX_KEY_BYTES)]
Value = Annotated[bytes, Meta(max_length=MAX_VALUE_BYTES)]
Count = Annotated[int, Meta(ge=1, le=1 << 62)]
Int64 = Annotated[int, Meta(ge=-(1 << 63), le=(1 << 63) - 1)]


class Op(Struct, tag=True, array_like=True, gc=False):
    RESULT: ClassVar[Any] = object

    def fits(self, result: Any) -> bool:
        """As `Call.fits`, for one of a reply's results."""
        return isinstance(result, self.RESULT)


# Reads


class Get(Op):
    """The keys' values or None; if they are large, only the first few."""

    name: Name
    kind: TableKind
    keys: list[Key]

    def fits(self, result: Any) -> bool:
        return _is_list(result, bytes, NoneType) and bool(self.keys) <= len(result) <= len(self.keys)


class Scan(Op):
    """A page of keys and values, from just past a key on; and whether that is all."""

    name: Name
    kind: TableKind
    after: Key | None

    def fits(self, result: Any) -> bool:
        match result:
            case [list(page), bool(last)] if last or page:
                return all(_is_list(item, bytes) and len(item) == 2 for item in page)
        return False


class Size(Op):
    RESULT = int

    name: Name
    kind: TableKind | Literal["queue"]


class Remaining(Op):
    RESULT = int

    name: Name
    count: Count


class Leader(Op):
    """The value with which the election's holder stood, or None."""

    RESULT = bytes | None

    name: Name


Read = Get | Scan | Size | Remaining | Leader
# A read, and the fingerprint of what it gave.
Condition = tuple[Read, bytes]


def fingerprint(result: object) -> bytes:
    return blake2b(msgpack.encode(result), digest_size=16).digest()


class ReadIf(Op):
    """None unless the conditions hold; or else the read's result and its fingerprint."""

    conditions: list[Condition]
    read: Read | None

    def fits(self, result: Any) -> bool:
        match result:
            case [found, bytes()]:
                return self.read is None or self.read.fits(found)
        return result is None


# Writes


class Put(Op):
    """A value of None deletes. The result is how many of the keys were there."""

    RESULT = int

    name: Name
    kind: TableKind
    items: list[tuple[Key, Value | None]]
    ttl_ms: Count | None = None
    fence: Natural | None = None


class Swap(Op):
    """Does the put of one key if its value is among the `expected`, and says whether it was."""

    RESULT = bool

    put: Put
    expected: list[Value | None]


class Add(Op):
    RESULT = int

    name: Name
    amount: Int64


class CountDown(Op):
    RESULT = int

    name: Name
    count: Count


class QueueLimits(Struct, array_like=True, frozen=True, gc=False):
    """None leaves a limit as it is."""

    capacity: Count | None = None
    deliveries: Count | None = None


class Enqueue(Op):
    """The result is False, and nothing is added, if the queue lacks room."""

    RESULT = bool

    name: Name
    values: list[Value]
    limits: QueueLimits


class Check(Op):
    """Fails unless the fence is that of a present holder."""

    fence: Natural


class Commit(Op):
    """All the writes if the conditions hold, or else none; the result says which."""

    conditions: list[Condition]
    writes: list[Put | Enqueue | Check]

    def fits(self, result: Any) -> bool:
        return result is True or (result is False and bool(self.conditions))


class Now(Op):
    """The position that the next change will get."""

    RESULT = int


class Delete(Op):
    name: Name


class OpenLease(Op):
    id: Natural
    ms: Annotated[int, Meta(ge=MIN_LEASE_MS, le=MAX_LEASE_MS)]
    owner: Name


class CloseLease(Op):
    id: Natural


class Ticket(Struct, array_like=True, frozen=True, gc=False):
    """Names one claim: on a lock, on permits, or on a queue's item."""

    lease: Natural
    number: Natural


class Acquire(Op):
    """The result says whether a grant has been made, or will be."""

    RESULT = bool

    name: Name
    kind: PermitsKind
    ticket: Ticket
    wait: bool
    capacity: Count
    permits: Count
    value: Key


class Take(Op):
    """Like Acquire."""

    RESULT = bool

    name: Name
    ticket: Ticket
    wait: bool
    limits: QueueLimits


Ending = Literal["done", "failed", "unused"]


class Release(Op):
    """Ends a claim, whether it was granted or still waits."""

    ticket: Ticket
    ending: Ending


Write = (
    Put | Swap | Add | CountDown | Enqueue | Commit | Now | Delete
    | OpenLease | CloseLease | Acquire | Take | Release
)  # fmt: skip


class Grant(Struct, array_like=True, frozen=True, gc=False):
    number: int
    fence: int
    value: bytes  # a queue's item
    deliveries: int


class Results(Struct, array_like=True, gc=False):
    """A result for each op, or for the first few. `grants` are some that the caller's lease has just got."""

    results: list[Any]
    failures: dict[int, Failure]
    grants: list[Grant]

    def is_for(self, fewest: int, most: int) -> bool:
        """Whether it answers so many ops."""
        return fewest <= (count := len(self.results)) <= most and all(0 <= n < count for n in self.failures)


class ObjectCall(Call[Reply]):
    pass


class Query(ObjectCall[Results]):
    ops: list[Read | ReadIf]

    def fits(self, reply: Results) -> bool:
        return reply.is_for(min(len(self.ops), 1), len(self.ops))


class Submit(ObjectCall[Results]):
    """With a `transaction`, its one op is a Commit, which decides that too."""

    ops: list[Write]
    lease: Natural | None
    transaction: TransactionId | None = None

    def fits(self, reply: Results) -> bool:
        return reply.is_for(len(self.ops), len(self.ops))


class Renew(ObjectCall[None]):
    lease: Natural


class Listen(ObjectCall[list[Grant]]):
    """Waits a while for the lease to have grants whose fences are above `after`."""

    lease: Natural
    after: Natural


class Await(ObjectCall[bool]):
    """Waits a while for a latch to open or a queue to have room, and says whether it has."""

    name: Name
    kind: Literal["latch", "queue"]


class Changes(Struct, array_like=True):
    changes: list[tuple[int, bytes, bytes | None]]  # position, key and value
    next: int
    more: bool


class Watch(ObjectCall[Changes]):
    """Waits a while for an object's changes from a position on: all, or those of str keys with a prefix.

    A `follower`, named by its fence, thereby says that it has dealt with the earlier ones.
    """

    name: Name
    kind: TableKind
    start: Natural
    prefixes: Annotated[tuple[Key, ...], Meta(max_length=MAX_PREFIXES)] | None = None
    follower: Natural | None = None
    wait: bool = True

    def fits(self, reply: Changes) -> bool:
        return reply.next >= self.start


class AwaitFollowers(ObjectCall[bool]):
    """Waits a while for a map's followers to deal with these keys' changes, and says whether they have."""

    name: Name
    keys: list[Key]


class ClaimInfo(Struct, frozen=True):
    """`owner` is the host and process of the claim's client. One that still waits has no fence."""

    owner: str
    permits: int
    fence: int | None


class ObjectInfo(Struct, frozen=True):
    """`size` is its entries, its items, its free permits, or what is left of its count."""

    name: str
    kind: Kind
    size: int
    holders: list[ClaimInfo] = []
    waiters: list[ClaimInfo] = []


class Inspect(ObjectCall[list[ObjectInfo]]):
    """One object, or else a page of those whose names come after `after`."""

    name: Name | None
    after: str = ""

    def fits(self, reply: list[ObjectInfo]) -> bool:
        return len(reply) == 1 if self.name else all(found.name > self.after for found in reply)


def _is_list(result: object, *of: type) -> bool:
    return type(result) is list and set(map(type, result)).issubset(of)
