"""A later stage's input: a topic with parcels of rows for key groups, and word of the senders' progress."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

import polars as pl
from msgspec import Struct, msgpack

import plait
from plait.jobs.stored import BEGINNING, FORMAT, Commit
from plait.streams import rows
from plait.streams.rows import HASH, POSITION, RESERVED, Frame, Refuse
from plait.streams.stages import Context, Replica, Stage

Heard = dict[str, tuple[int, int]]
_GROUP = RESERVED + "group"


class _Versioned(Struct, array_like=True):
    format: int


class Message(_Versioned):
    """Rows for one group, the last of them from position `last`; or else progress, for all groups."""

    group: int | None
    progress: Heard
    rows: int = 0
    last: int = BEGINNING
    data: memoryview = memoryview(b"")


_version_of = msgpack.Decoder(_Versioned).decode
_message_of = msgpack.Decoder(Message).decode


def decode(value: bytes, topic: str, position: int) -> Message:
    try:
        if (found := _version_of(value).format) == FORMAT:
            return _message_of(value)
    except (ValueError, RecursionError) as error:
        raise _stray(topic, position, str(error)) from None
    raise plait.Invalid(
        f"{_place(topic, position)} is in format {found}, and this Plait reads {FORMAT}; upgrade Plait"
    )


def _place(topic: str, position: int) -> str:
    return f"the record at position {position} of topic {topic!r}"


def _stray(topic: str, position: int, why: str) -> plait.Corrupt:
    return plait.Corrupt(
        f"{_place(topic, position)} is not one of the job's: {why}. Nothing else may write to that topic;"
        " to start afresh, use `plait job reset`"
    )


@dataclass
class Parcel:
    topic: str
    position: int
    message: Message
    _frame: Frame | None = None

    @property
    def end(self) -> int:
        return self.position + 1

    @property
    def rows(self) -> int:
        return self.message.rows

    @property
    def frame(self) -> Frame:
        if self._frame is None:
            frame = rows.decode(self.message.data, _place(self.topic, self.position))
            if len(frame) != self.rows:
                raise _stray(self.topic, self.position, f"it has {len(frame)} rows, not {self.rows}")
            self._frame = frame
        return self._frame


def parcels(frames: list[Frame], groups: int, refuse: Refuse | None) -> Iterator[tuple[int, bytes, Frame]]:
    """Each with its key group and its rows."""
    for group, frame in _by_group(rows.in_order(frames), groups) if frames else ():
        for piece, data in rows.pieces(frame, refuse=refuse, compress=True):
            last = cast(int, piece[POSITION].max())
            yield group, msgpack.encode(Message(FORMAT, group, {}, len(piece), last, memoryview(data))), piece


def progress(commits: list[Commit]) -> bytes:
    promises = {
        _sender(*commit.task): (commit.cursor.frontier, commit.cursor.watermark) for commit in commits
    }
    return msgpack.encode(Message(FORMAT, None, promises))


class ShuffledStage(Stage[Parcel]):
    def __init__(self, number: int, context: Context) -> None:
        super().__init__(number, context)
        self.node = context.graph.heads[number]
        senders = (_sender(stage, g) for stage in self.node.upstream for g in range(context.job.tasks[stage]))
        self.unheard: Heard = dict.fromkeys(senders, (0, BEGINNING))

    def open(self, position: int) -> plait.Reader[plait.Batch]:
        board = self.context.board
        return board.log.subscribe_batches(board.inbox(self.number), start=position)

    def deal(self, batch: plait.Batch, replicas: list[Replica[Parcel]]) -> None:
        topic, groups = self.context.board.inbox(self.number), self.context.job.tasks[self.number]
        for position, value in zip(batch.positions, batch.values, strict=True):
            message = decode(value or b"", topic, position)
            if not (0 <= (message.group or 0) < groups and message.progress.keys() <= self.unheard.keys()):
                raise _stray(topic, position, "it names a task that the job does not have")
            parcel = Parcel(topic, position, message, self._own_rows(message, value))
            for replica in replicas:
                if position >= replica.read_to and parcel.message.group in (None, replica.group):
                    replica.held.append(parcel)

    def _own_rows(self, message: Message, value: bytes | None) -> Frame | None:
        if message.group is None:
            return None
        sent, frame = self.context.sent.pop((self.number, message.group), (None, None))
        return frame if sent == value else None

    def heard(self, before: Heard, parcels: list[Parcel], frontier: int) -> Heard:
        """Each sender's latest promise that does not reach past this frontier."""
        heard = self.unheard | before
        for parcel in parcels:
            for sender, promise in parcel.message.progress.items():
                if promise[0] <= frontier:
                    heard[sender] = max(heard[sender], promise)
        return heard


def _sender(stage: int, group: int) -> str:
    return f"{stage}/{group}"


def _by_group(frame: Frame, groups: int) -> list[tuple[int, Frame]]:
    if groups == 1:
        return [(0, frame)]
    if len(frame) == 1:
        return [(frame[HASH][0] % groups, frame)]
    numbered = frame.hstack([(frame[HASH] % groups).cast(pl.UInt16).alias(_GROUP)])
    parts = numbered.partition_by(_GROUP, as_dict=True, include_key=False)
    return [(group, part) for (group,), part in parts.items()]
