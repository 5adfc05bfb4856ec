"""Applies a machine's entries. Live operation and recovery both come here, so they cannot differ."""

import logging
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any

from msgspec import Struct, msgpack

from plait.errors import Error
from plait.machines.entries import Chunk, Command, Entry, encode
from plait.machines.machine import Machine, Step
from plait.machines.sessions import Receipt, Session, Sessions
from plait.wire.frames import LENGTH, FrameSplitter
from plait.wire.messages import TransactionId

CHUNK_BYTES = 256 << 10
# A snapshot is a stream of frames, each of which begins with one of these.
_PREAMBLE, _RECEIPT, _PART = b"p", b"r", b"m"

logger = logging.getLogger("plait")


class _Preamble(Struct, array_like=True):
    time_ms: int
    verdicts: list[tuple[TransactionId, bool]]
    known_from: int
    sessions: list[Session]


class Replay:
    """It begins at a partition's first kept `offset`, where a snapshot begins too, unless that is 0."""

    def __init__(self, machine: Machine, offset: int) -> None:
        self._machine = machine
        self._sessions = Sessions()
        self._step = Step()
        self.offset = offset  # of the next entry
        self.snapshot_bytes = 0  # of the latest
        self._restoring = offset or None  # the snapshot, until its last chunk has come
        self._frames = FrameSplitter()
        self._held: list[Entry[Any]] = []  # those that lie between its chunks

    @property
    def verdicts(self) -> dict[TransactionId, bool]:
        return self._step.verdicts

    @property
    def whole(self) -> bool:
        return self._restoring is None

    def feed(self, entry: Entry[Any]) -> list[object]:
        """The result of each command, or the Error that refuses it."""
        self.offset += 1
        if self._restoring is None:
            return self._apply(entry)
        chunk, entry.chunk = entry.chunk, None
        self._held.append(entry)
        if chunk and chunk.snapshot == self._restoring:
            self.snapshot_bytes += len(chunk.data)
            for frame in self._frames.feed(chunk.data):
                self._restore(frame[:1].tobytes(), frame[1:])
            if chunk.last:
                for held in self._held:
                    self._apply(held)
                self._restoring, self._held = None, []
        return []

    def snapshot(self) -> Iterator[Chunk]:
        """The state as of this call. Commands may go on between its chunks."""
        step, sessions = self._step, self._sessions
        preamble = _Preamble(
            step.time_ms, list(step.verdicts.items()), sessions.known_from, list(sessions.all.values())
        )
        frames = chain(
            [_PREAMBLE + encode(preamble)],
            (_RECEIPT + encode(receipt) for receipt in sessions.receipts(encode)),
            map(_PART.__add__, self._machine.snapshot()),
        )
        return self._chunks(self.offset, frames)

    def _chunks(self, offset: int, frames: Iterable[bytes]) -> Iterator[Chunk]:
        data, size = bytearray(), 0
        for frame in frames:
            data += LENGTH.pack(len(frame)) + frame
            while len(data) > CHUNK_BYTES:
                yield Chunk(offset, bytes(data[:CHUNK_BYTES]), last=False)
                del data[:CHUNK_BYTES]
                size += CHUNK_BYTES
        self.snapshot_bytes = size + len(data)
        yield Chunk(offset, bytes(data), last=True)

    def _restore(self, kind: bytes, data: memoryview) -> None:
        if kind == _PART:
            self._machine.restore(data)
        elif kind == _RECEIPT:
            self._sessions.restore(msgpack.decode(data, type=Receipt))
        else:
            preamble = msgpack.decode(data, type=_Preamble)
            self._step.time_ms, self._step.verdicts = preamble.time_ms, dict(preamble.verdicts)
            self._sessions.known_from = preamble.known_from
            self._sessions.all.update((session.client, session) for session in preamble.sessions)

    def _apply(self, entry: Entry[Any]) -> list[object]:
        step, sessions = self._step, self._sessions
        step.time_ms, step.position = max(step.time_ms, entry.time_ms), entry.position
        step.wall_ms, step.restored_ms = entry.time_ms, entry.restored_ms
        results = [
            sessions.apply(command.once, step, partial(self._run, command))
            if command.once
            else self._run(command)
            for command in entry.commands
        ]
        sessions.expire(step.time_ms)
        for transaction in entry.marked:
            step.verdicts.pop(transaction, None)
        return results

    def _run(self, command: Command[Any]) -> object:
        step = self._step
        step.transaction = None if command.transaction in step.verdicts else command.transaction
        try:
            if command.body is not None:
                return self._machine.apply(command.body, step)
            if step.transaction:
                step.decide(commit=False)
                self._machine.abandon(step.transaction, step)
        except Error as refusal:
            return refusal.with_traceback(None)
        except Exception as bug:  # every replay meets it too, so it must not stop the machine for good
            logger.exception("a machine's command met a bug in Plait")
            return Error(f"the command met a bug in Plait: {bug!r:.200}")
        return None
