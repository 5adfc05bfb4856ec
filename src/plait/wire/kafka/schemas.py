"""The one adapter to kafka-python's protocol classes.

They write the replies. Requests are read by their schemas but not by their decoder, which believes
negative lengths and overlooks missing bytes.
"""

from collections.abc import Callable
from functools import cache, lru_cache
from struct import Struct
from typing import Any

import msgspec
from kafka.protocol import admin, consumer, metadata, producer, sasl

from plait.wire.kafka import admin_messages, group_messages, messages
from plait.wire.kafka.apis import Api
from plait.wire.kafka.messages import Reply, Request
from plait.wire.kafka.reader import Reader

_CLASSES: dict[str, Any] = vars(admin) | vars(consumer) | vars(metadata) | vars(producer) | vars(sasl)
_NAMES = {
    schema.API_KEY: name.removesuffix("Request")
    for name, schema in _CLASSES.items()
    if name.endswith("Request") and hasattr(schema, "API_KEY")
}
_REQUESTS: dict[str, type[Request]] = vars(messages) | vars(group_messages) | vars(admin_messages)
_NUMBERS = {
    name: Struct(f">{code}")
    for name, code in {
        "bool": "?",
        "int8": "b",
        "int16": "h",
        "int32": "i",
        "int64": "q",
        "uint16": "H",
        "float64": "d",
    }.items()
}
_UUID_BYTES = 16
_LIBRDKAFKA_SPARE_BYTES = 3  # asking for all topics, it writes four bytes for a null that takes one
_REPLY_HEAD = Struct(">ii")  # length, correlation id
_NO_TAGS = b"\x00"
_HEADER_BYTES = 8  # key, version and correlation id
# A client sends these again and again, byte for byte, and is answered likewise.
_REPETITIVE = frozenset({Api.Heartbeat, Api.AddPartitionsToTxn, Api.AddOffsetsToTxn, Api.EndTxn})
REMEMBERED_MESSAGES = 2048
MAX_REMEMBERED_BYTES = 512

_Parser = Callable[[Reader], Any]


def decode_request(api: Api, version: int, frame: memoryview) -> tuple[Request, str]:
    """The request, which must not be changed, and its client's id."""
    if api in _REPETITIVE and len(frame) <= MAX_REMEMBERED_BYTES:
        return _decode_again(api, version, frame[_HEADER_BYTES:].tobytes())
    return _decode(api, version, frame)


@lru_cache(REMEMBERED_MESSAGES)
def _decode_again(api: Api, version: int, rest: bytes) -> tuple[Request, str]:
    return _decode(api, version, memoryview(bytes(_HEADER_BYTES) + rest))


def _decode(api: Api, version: int, frame: memoryview) -> tuple[Request, str]:
    schema = _CLASSES[f"{api.name}Request"]
    fields, reader = read_fields(schema, version, frame)
    all_topics = api is Api.Metadata and fields["topics"] is None
    reader.finish(spare_bytes=_LIBRDKAFKA_SPARE_BYTES if all_topics else 0)
    if api is Api.Metadata and version == 0:
        fields["topics"] = fields["topics"] or None  # it had no null, so an empty list meant all
    return msgspec.convert(fields, _REQUESTS[schema.name]), str(reader.client_id, "utf-8", "replace")


def encode_reply(api: Api, version: int, correlation: int, reply: Reply) -> bytes:
    if api in _REPETITIVE and len(packed := msgspec.msgpack.encode(reply)) <= MAX_REMEMBERED_BYTES:
        frame = _encode_again(api, version, type(reply), packed)
        return _REPLY_HEAD.pack(len(frame) - 4, correlation) + frame[_REPLY_HEAD.size :]
    return _encode(api, version, correlation, reply)


@lru_cache(REMEMBERED_MESSAGES)
def _encode_again(api: Api, version: int, kind: type[Reply], packed: bytes) -> bytes:
    return _encode(api, version, 0, msgspec.msgpack.decode(packed, type=kind))


def _encode(api: Api, version: int, correlation: int, reply: Reply) -> bytes:
    return frame_reply(reply_schema(api), version, correlation, msgspec.structs.asdict(reply))


def build_request(name: str, version: int, fields: dict[str, Any]) -> Any:
    """A request to send, whose parts are given as dicts. Fields that the version lacks are left out."""
    return _build(_CLASSES[f"{name}Request"], version, fields)


def reply_schema(api: Api) -> Any:
    return _CLASSES[f"{api.name}Response"]


def find(key: int, version: int) -> tuple[Any, Any] | None:
    """The schemas of a request and of its reply, whether or not it is served."""
    if key not in _NAMES:
        return None
    request, reply = _CLASSES[f"{_NAMES[key]}Request"], _CLASSES[f"{_NAMES[key]}Response"]
    return (request, reply) if request.min_version <= version <= request.max_version else None


def read_fields(schema: Any, version: int, frame: memoryview) -> tuple[dict[str, Any], Reader]:
    reader = Reader(frame, flexible=schema.flexible_version_q(version))
    return _request_parser(schema, version)(reader), reader


def frame_reply(schema: Any, version: int, correlation: int, fields: dict[str, Any]) -> bytes:
    body: bytearray = schema(version=version, **fields).encode()
    # A client must be able to read this one header before it knows which versions there are.
    tags = _NO_TAGS if schema.flexible_version_q(version) and schema.name != "ApiVersionsResponse" else b""
    return _REPLY_HEAD.pack(4 + len(tags) + len(body), correlation) + tags + body


def _build(kind: Any, version: int, fields: dict[str, Any]) -> Any:
    values = {}
    for name, value in fields.items():
        if (field := kind.fields[name]).for_version_q(version):
            nested = value and field.is_struct_array()
            values[name] = [_build(field.data_class, version, item) for item in value] if nested else value
    return kind(version=version, **values)


@cache
def _request_parser(schema: Any, version: int) -> _Parser:
    """A schema is gone through once, and not for each item of each request."""
    return _struct_parser(schema._struct, version)


def _struct_parser(struct: Any, version: int) -> _Parser:
    parsers = [(field.name, _parser(field, version)) for field in struct.untagged_fields(version)]

    def parse(reader: Reader) -> dict[str, Any]:
        fields = {name: parser(reader) for name, parser in parsers}
        reader.skip_tags()
        return fields

    return parse


def _parser(field: Any, version: int) -> _Parser:
    if field.is_array():
        item = _parser(field.array_of, version)
        count = Reader.optional_count if field.nullable_for_version_q(version) else Reader.count
        return lambda reader: None if (n := count(reader)) is None else [item(reader) for _ in range(n)]
    if field.is_struct():
        struct = _struct_parser(field, version)
        if field.nullable_for_version_q(version):
            return lambda reader: None if reader.unpack(_NUMBERS["int8"])[0] < 0 else struct(reader)
        return struct
    if field.type_str == "string":
        return Reader.optional_string if field.nullable_for_version_q(version) else Reader.string
    if field.type_str in ("bytes", "records"):
        return Reader.blob
    if field.type_str == "uuid":
        return lambda reader: reader.take(_UUID_BYTES).hex()
    layout = _NUMBERS[field.type_str]
    return lambda reader: layout.unpack(reader.take(layout.size))[0]
