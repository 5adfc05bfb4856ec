"""What a machine's partition holds: a record for each group of commands, keyed by the format's version."""

from functools import cache
from typing import Any, Generic, TypeVar

from msgspec import DecodeError, Struct, msgpack

from plait.errors import Corrupt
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


class Entry(Struct, Generic[Body], array_like=True, gc=False):
    time_ms: int
    position: int  # the tail when it was made
    commands: list[Command[Body]]
    marked: list[TransactionId]  # their markers are in a cut, so their verdicts can go
    chunk: Chunk | None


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
        return _decoder(commands).decode(record.value or b"")
    except DecodeError as error:
        raise Corrupt(f"a machine's log has a command that this Plait does not know: {error}") from None


@cache
def _decoder(commands: Any) -> msgpack.Decoder[Entry[Any]]:
    return msgpack.Decoder(Entry[commands])
