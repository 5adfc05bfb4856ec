"""What clients and servers say about available objects, and the limits of it."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from plait.available.causality import Cell, Context, Delta, Dot, Version
from plait.clocks.hybrid import HybridTime
from plait.clocks.vector import VectorTime
from plait.wire.messages import Call, Failure, Reply

MAX_NAME_CHARACTERS = 500
MAX_KEY_BYTES = 4 << 10  # of a map's key or a set's member
MAX_VALUE_BYTES = 256 << 10
MAX_KEYS_PER_CALL = 4096  # an operation without keys counts as one
MAX_IDS_PER_BLOCK = 1 << 16
COUNTER_LIMIT = 1 << 63

Kind = Literal["counter", "set", "map"]
Key = Annotated[bytes, Meta(max_length=MAX_KEY_BYTES)]


def number_of(version: Version) -> int:
    """A counter's version holds the sum of what its run has added."""
    return int.from_bytes(version.value or b"", signed=True)


class Target(Struct, array_like=True, frozen=True, gc=False):
    """An object, and how many servers must be in touch for a call on it."""

    kind: Kind
    name: Annotated[str, Meta(min_length=1, max_length=MAX_NAME_CHARACTERS)]
    min_servers: int = 1

    @property
    def object(self) -> str:
        return f"{self.kind}:{self.name}"

    def __str__(self) -> str:
        return f"the available {self.kind} {self.name!r}"


class _Operation(Struct, array_like=True, tag=True):
    pass


class Add(_Operation):
    """Its result is the counter's versions."""

    target: Target
    amount: int


class Insert(_Operation):
    target: Target
    keys: Annotated[list[Key], Meta(min_length=1)]


class Put(_Operation):
    """Without `replacing`, it replaces all that the server has. Its stamp is later than `after`."""

    target: Target
    key: Key
    value: Annotated[bytes, Meta(max_length=MAX_VALUE_BYTES)]
    replacing: list[Dot] | None
    after: HybridTime | None


class Remove(_Operation):
    """As with a read, a server that has not reached `needs` refuses it."""

    target: Target
    keys: list[Key]
    replacing: list[Dot] | None
    needs: VectorTime


class Get(_Operation):
    target: Target
    key: Key
    needs: VectorTime


class Scan(_Operation):
    """A page of the keys beyond `after`: with their versions, if it is a map."""

    target: Target
    after: Key | None
    needs: VectorTime


class TakeIds(_Operation):
    count: Annotated[int, Meta(ge=1, le=MAX_IDS_PER_BLOCK)]


class ListObjects(_Operation):
    pass


Operation = Add | Insert | Put | Remove | Get | Scan | TakeIds | ListObjects


def weight(operation: Operation) -> int:
    return max(len(operation.keys), 1) if isinstance(operation, Insert | Remove) else 1


class AvailableInfo(Struct, frozen=True):
    """An object as one server has it. `conflicts` counts a map's keys that hold concurrent values."""

    name: str
    kind: Kind
    entries: int
    conflicts: int
    bytes: int


class Result(Struct, array_like=True, tag=True, omit_defaults=True):
    """`time` covers the writes that this result shows or rests on."""

    time: VectorTime | None = None
    cells: tuple[Cell, ...] = ()
    stamp: HybridTime | None = None
    keys: tuple[bytes, ...] = ()
    more_after: bytes | None = None
    ids: tuple[tuple[int, int], ...] = ()  # ranges
    objects: tuple[AvailableInfo, ...] = ()


class Results(Struct, array_like=True):
    """None stands for a read that did not fit, and is to be sent again."""

    results: list[Result | Failure | None]
    seen: Context
    forgotten: Context


class AvailableCall(Call[Reply]):
    API_KEY = 0x5041


class Apply(AvailableCall[Results]):
    """The writes are made in order, and then the reads."""

    operations: list[Operation]

    def fits(self, reply: Results) -> bool:
        return len(reply.results) == len(self.operations)


class ExchangeCall(Call[Reply]):
    """From another server."""

    API_KEY = 0x5042


class Page(Struct, array_like=True):
    """A delta with just its versions from `start` on, of `total`."""

    transfer: int
    start: int
    total: int
    delta: Delta


class Pull(ExchangeCall[Page]):
    """The first page of what the caller lacks. With `wait`, the server waits a while for there to be any."""

    server: int
    seen: Context
    wait: bool


class PullMore(ExchangeCall[Page]):
    server: int
    transfer: int
    start: int


class GetSeen(ExchangeCall[Context]):
    pass


class Push(ExchangeCall[None]):
    """From a removed server, from which nobody pulls. The last page is answered once all are on disk."""

    page: Page
