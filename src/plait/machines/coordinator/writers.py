"""Kafka's transactional ids: which producer and epoch may use each."""

from msgspec import Struct

from plait.errors import Rejected
from plait.machines.coordinator.commands import InitWriter, Writer
from plait.wire.batch import NO_PRODUCER
from plait.wire.kafka.codes import Code
from plait.wire.messages import TransactionId

MAX_WRITERS = 100_000
WRITER_IDLE_MS = 7 * 24 * 3600 * 1000
LAST_EPOCH = (1 << 15) - 2  # one more is kept for fencing it


class WriterState(Struct, array_like=True, gc=False):
    current: Writer
    timeout_ms: int
    used_ms: int
    renewed: Writer | None = None  # the epoch that asked for the current one, and may ask again
    committed: bool | None = None  # how this epoch last ended a transaction


class Writers:
    def __init__(self) -> None:
        self.all: dict[str, WriterState] = {}
        self._by_producer: dict[int, WriterState] = {}

    def add(self, state: WriterState) -> None:
        self.all[state.current.name] = self._by_producer[state.current.producer] = state

    def check(self, writer: Writer) -> WriterState:
        state = self.all.get(writer.name)
        if state is None or state.current.producer != writer.producer:
            message = f"transactional id {writer.name!r} has expired, or has another producer"
            raise Rejected(message, Code.INVALID_PRODUCER_ID_MAPPING)
        if state.current.epoch != writer.epoch:
            raise _fenced(writer)
        return state

    def init(self, command: InitWriter, time_ms: int) -> tuple[Writer, int]:
        """The new epoch, and the producer whose open transaction must now be aborted."""
        asker, known = command.writer, self.all.get(command.writer.name)
        writer = Writer(asker.name, command.spare_producer, 0)
        if known is None:
            if len(self.all) >= MAX_WRITERS:
                raise Rejected(f"there are already {MAX_WRITERS} transactional ids", Code.POLICY_VIOLATION)
        elif asker == known.renewed:
            return known.current, asker.producer
        elif asker.producer != NO_PRODUCER and asker != known.current:
            raise _fenced(asker)
        else:
            del self._by_producer[known.current.producer]
            if known.current.epoch < LAST_EPOCH:
                writer = Writer(asker.name, known.current.producer, known.current.epoch + 1)
        renewed = None if asker.producer == NO_PRODUCER else asker
        self.add(WriterState(writer, command.timeout_ms, time_ms, renewed))
        return writer, known.current.producer if known else NO_PRODUCER

    def fence(self, transaction: TransactionId) -> None:
        """Its producer must not take the abort for an empty transaction, and commit that."""
        state = self._by_producer.get(transaction.producer)
        if state and state.current.epoch == transaction.epoch:
            state.current = Writer(state.current.name, transaction.producer, transaction.epoch + 1)
            state.renewed = state.committed = None

    def idle(self, time_ms: int) -> list[Writer]:
        return [state.current for state in self.all.values() if state.used_ms + WRITER_IDLE_MS <= time_ms]

    def expire(self, time_ms: int) -> None:
        for writer in self.idle(time_ms):
            del self.all[writer.name], self._by_producer[writer.producer]


def _fenced(writer: Writer) -> Rejected:
    message = f"a newer producer has transactional id {writer.name!r}, or its transaction timed out"
    return Rejected(message, Code.PRODUCER_FENCED)
