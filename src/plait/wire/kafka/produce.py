"""Produce, versions 3 to 8. Written out for speed: batches stay slices of the request."""

from collections.abc import Sequence
from struct import Struct

import msgspec

from plait.errors import Error, TooLarge
from plait.wire.kafka.codes import Code, Refusal, code_of, message_of
from plait.wire.kafka.reader import INT32, Reader, pack_string
from plait.wire.messages import MAX_BATCHES_PER_APPEND, OutgoingBatch

_ACKS_AND_TIMEOUT = Struct(">hi")
_INDEX_AND_SIZE = Struct(">ii")
_REPLY_HEAD = Struct(">iii")  # length, correlation id, topics
# Index, error, base offset, append time, start offset, record errors, and the length of the message.
_PARTITION = Struct(">ihqqqih")
_RECORD_ERROR = Struct(">ih")  # its place in the batch, and the length of a message of its own
_NO_MESSAGE = -1
_PARTITION_BYTES = {3: 22, 4: 22, 5: 30, 6: 30, 7: 30, 8: 36}  # each version has a prefix of those
_BEFORE_RECORD_ERRORS = 34
_FIRST_WITH_MESSAGE = 8
_NO_THROTTLE = bytes(4)


class BadRecords(Refusal):
    """Clients tell the senders of these records apart from those whose records only shared their batch."""

    def __init__(self, message: str, places: list[int]) -> None:
        super().__init__(Code.INVALID_RECORD, message)
        self.places = places


# A batch's offset and its partition's start offset, or why it was not stored.
Result = tuple[int, int] | Error | Refusal


class ProduceRequest(msgspec.Struct, gc=False):
    acks: int
    topics: list[tuple[str, int]]  # each with the number of its batches
    batches: list[OutgoingBatch]
    transactional_id: str | None


def decode_request(frame: memoryview) -> ProduceRequest:
    reader = Reader(frame)
    transactional_id = reader.optional_string()
    acks, _ = reader.unpack(_ACKS_AND_TIMEOUT)
    topics: list[tuple[str, int]] = []
    batches: list[OutgoingBatch] = []
    for _ in range(reader.count()):
        name, count = reader.string(), reader.count()
        topics.append((name, count))
        if max(len(batches) + count, len(topics)) > MAX_BATCHES_PER_APPEND:
            raise TooLarge(f"a Produce request may name at most {MAX_BATCHES_PER_APPEND} partitions")
        for _ in range(count):
            index, size = reader.unpack(_INDEX_AND_SIZE)
            batches.append(OutgoingBatch(name, index, reader.take(0 if size == -1 else size)))
    reader.finish()
    return ProduceRequest(acks, topics, batches, transactional_id)


def encode_reply(version: int, correlation: int, request: ProduceRequest, results: Sequence[Result]) -> bytes:
    size = _PARTITION_BYTES[version]
    pieces = []
    at = 0
    for name, count in request.topics:
        pieces.append(pack_string(name) + INT32.pack(count))
        for number in range(at, at + count):
            index, result = request.batches[number].partition, results[number]
            if isinstance(result, tuple):
                pieces.append(_PARTITION.pack(index, 0, result[0], -1, result[1], 0, -1)[:size])
            else:
                places = result.places if isinstance(result, BadRecords) else []
                head = _PARTITION.pack(index, code_of(result), -1, -1, -1, len(places), 0)
                pieces.append(head[: min(size, _BEFORE_RECORD_ERRORS)])
                if version >= _FIRST_WITH_MESSAGE:
                    pieces += [_RECORD_ERROR.pack(place, _NO_MESSAGE) for place in places]
                    pieces.append(pack_string(message_of(result)))
        at += count
    pieces.append(_NO_THROTTLE)
    body = b"".join(pieces)
    return _REPLY_HEAD.pack(_REPLY_HEAD.size - 4 + len(body), correlation, len(request.topics)) + body
