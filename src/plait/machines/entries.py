"""What a machine's partition holds: a record for each group of commands, keyed by the format's version."""

from functools import cache
from typing import Any, Generic, TypeVar

from msgspec import DecodeError, Raw, Struct, msgpack

from plait.errors import Corrupt, Invalid
from plait.wire import records
from plait.wire.messages import Once, TransactionId

FORMAT = b"1"

Body = TypeVar("Body")
encode = msgpack.Encoder().encode


class Command(Struct, Generic[Body], array_like=True, gc=False):
    """It names its `transaction` only if that was open as the entry was made. With no body, it aborts it."""

    body: Body | None
    once: Once | None
    transaction: TransactionId | None


class Chunk(Struct, array_like=True, gc=False):
    """A piece of the snapshot of the state as it was before the entry at offset `snapshot`."""

    snapshot: int
    data: bytes
    last: bool


class Entry(Struct, Generic[Body], array_like=True, gc=False, omit_defaults=True):
    time_ms: int
    position: int  # the tail when it was made
    commands: list[Command[Body]]
    marked: list[TransactionId]  # their markers are in a cut, so their verdicts can go
    chunk: Chunk | None
    restored_ms: int = 0  # the log's, when it was made


def checked(command: object, commands: Any) -> Raw:
    """Encoded. One that could not be read back would stop the machine at every replay, so it is refused."""
    data = encode(command)
    try:
        _decoder(commands).decode(data)
    except DecodeError as error:
        raise Invalid(f"the request is past a limit: {error}") from None
    return Raw(data)


def to_batch(entry: Entry[Any]) -> memoryview:
    builder = records.new_builder()
    builder.append(0, entry.time_ms, FORMAT, encode(entry), [])
    return memoryview(builder.build())


def from_batch(batch: memoryview, commands: Any) -> Entry[Any]:
    """`commands` is the type of the machine's."""
    [record] = records.records(batch)
    if record.key != FORMAT:
        raise Corrupt(f"a machine's log is in format {record.key!r}, not {FORMAT!r}; upgrade Plait")
    try:
        entry: Entry[Any] = _entry_decoder(commands).decode(record.value or b"")
    except DecodeError as error:
        raise Corrupt(f"a machine's log has a command that this Plait does not know: {error}") from None
    return entry


@cache
def _entry_decoder(commands: Any) -> msgpack.Decoder[Any]:
    return msgpack.Decoder(Entry[commands])


@cache
def _decoder(kind: Any) -> msgpack.Decoder[Any]:
    return msgpack.Decoder(kind)
