"""Fetch, versions 4 to 11. Written out for speed: stored batches go into the reply without a copy."""

from collections.abc import Sequence
from struct import Struct

import msgspec

from plait.wire.batch import CONTROL, HEADER_BYTES, read_header, write_header
from plait.wire.kafka.codes import Code
from plait.wire.kafka.reader import INT32, Reader, pack_string

NO_EPOCH = -1

_FIRST_WITH_START_OFFSET = 5
_FIRST_WITH_SESSIONS = 7
_FIRST_WITH_EPOCH = 9
_FIRST_WITH_RACKS = 11

_LIMITS = Struct(">4xiii?")  # skips the replica id
_SESSION_EPOCH = Struct(">4xi")
_WHOLE_REQUEST_EPOCHS = (0, -1)  # any other lists only what has changed in a session
_WANTED_V4 = Struct(">iqi")  # index, offset, limit
_WANTED_V5 = Struct(">iq8xi")
_WANTED_V9 = Struct(">iiq8xi")  # with the leader epoch after the index

_REPLY_HEAD = Struct(">ii4xi")  # length, correlation id, no throttle, topics
_REPLY_HEAD_V7 = Struct(">ii4xh4xi")  # with an error, and session 0: none was made
# A control record: length, attributes, two deltas, a key that says commit, an empty value, no headers.
_COMMIT_MARKER = bytes.fromhex("20 00 00 00 08 00000001 0c 000000000000 00")
# Index, error, high watermark, last stable offset, start offset, no aborted transactions, replica to prefer.
# There are none to list, since their batches are left out.
_FOUND_V4 = Struct(">ihqq4xi")
_FOUND_V5 = Struct(">ihqqq4xi")
_FOUND_V11 = Struct(">ihqqq4xii")

# A partition's index, the leader epoch that the client knows, an offset, and a limit in bytes.
Asked = tuple[int, int, int, int]


class FetchRequest(msgspec.Struct, gc=False):
    max_wait_ms: int
    min_bytes: int
    max_bytes: int
    committed: bool
    incremental: bool
    topics: list[tuple[str, list[Asked]]]


class Found(msgspec.Struct, gc=False):
    """The answer for one partition."""

    code: int
    start_offset: int = -1
    end_offset: int = -1
    stable_offset: int = -1
    batches: Sequence[memoryview] = ()


def decode_request(version: int, frame: memoryview) -> FetchRequest:
    reader = Reader(frame)
    max_wait_ms, min_bytes, max_bytes, committed = reader.unpack(_LIMITS)
    has_sessions = version >= _FIRST_WITH_SESSIONS
    incremental = has_sessions and reader.unpack(_SESSION_EPOCH)[0] not in _WHOLE_REQUEST_EPOCHS
    topics = [(reader.string(), _partitions(reader, version)) for _ in range(reader.count())]
    if has_sessions:
        for _ in range(reader.count()):  # topics that leave the session
            reader.string()
            reader.take(reader.count() * INT32.size)
    if version >= _FIRST_WITH_RACKS:
        reader.optional_string()
    reader.finish()
    return FetchRequest(max_wait_ms, min_bytes, max_bytes, committed, incremental, topics)


def _partitions(reader: Reader, version: int) -> list[Asked]:
    if version >= _FIRST_WITH_EPOCH:
        return list(_WANTED_V9.iter_unpack(reader.take(reader.count() * _WANTED_V9.size)))
    layout = _WANTED_V5 if version >= _FIRST_WITH_START_OFFSET else _WANTED_V4
    rows = layout.iter_unpack(reader.take(reader.count() * layout.size))
    return [(index, NO_EPOCH, offset, limit) for index, offset, limit in rows]


def encode_reply(
    version: int, correlation: int, request: FetchRequest, found: Sequence[Found]
) -> list[bytes | bytearray | memoryview]:
    """`found` has an item for each partition of the request, in its order."""
    between = bytearray()  # all that lies between two runs of batches goes out as one piece
    pieces: list[bytes | bytearray | memoryview] = [between]
    answers = iter(found)
    for name, partitions in request.topics:
        between += pack_string(name) + INT32.pack(len(partitions))
        for asked, answer in zip(partitions, answers, strict=False):
            batches, ends = answer.batches, (answer.end_offset, answer.stable_offset)
            if batches and len(batches[-1]) == HEADER_BYTES:
                batches = [*batches[:-1], _as_marker(batches[-1])]
            size = sum(map(len, batches)) if batches else 0
            if version >= _FIRST_WITH_RACKS:
                between += _FOUND_V11.pack(asked[0], answer.code, *ends, answer.start_offset, -1, size)
            elif version >= _FIRST_WITH_START_OFFSET:
                between += _FOUND_V5.pack(asked[0], answer.code, *ends, answer.start_offset, size)
            else:
                between += _FOUND_V4.pack(asked[0], answer.code, *ends, size)
            if batches:
                between = bytearray()
                pieces += batches
                pieces.append(between)
    if not between:
        pieces.pop()
    return [_head(version, correlation, Code.NONE, len(request.topics), sum(map(len, pieces))), *pieces]


def encode_unknown_session(version: int, correlation: int) -> bytes:
    return _head(version, correlation, Code.FETCH_SESSION_ID_NOT_FOUND, 0, 0)


def _as_marker(empty: memoryview) -> memoryview:
    """librdkafka takes a reply without even a control record for one that was cut short, and reports it."""
    header, batch = read_header(empty), bytearray().join((empty, _COMMIT_MARKER))
    header.base_offset, header.last_offset_delta = header.end_offset - 1, 0
    header.attributes, header.count, header.length = CONTROL, 1, header.length + len(_COMMIT_MARKER)
    write_header(batch, header)
    return memoryview(batch)


def _head(version: int, correlation: int, code: Code, topics: int, body_bytes: int) -> bytes:
    if version >= _FIRST_WITH_SESSIONS:
        return _REPLY_HEAD_V7.pack(_REPLY_HEAD_V7.size - 4 + body_bytes, correlation, code, topics)
    return _REPLY_HEAD.pack(_REPLY_HEAD.size - 4 + body_bytes, correlation, topics)
