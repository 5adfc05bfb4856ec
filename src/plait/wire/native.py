"""How Plait's own calls travel: extra request types in Kafka's framing, with msgpack bodies."""

import struct
from functools import cache
from typing import Any, Union, cast, get_args

import msgspec

from plait.errors import Corrupt, Error, Invalid
from plait.wire.frames import LENGTH
from plait.wire.messages import Call, Failure, Reply, Request

VERSION = 0

# Length, then Kafka's request header v1: key, version, correlation id and a null client id.
_REQUEST = struct.Struct(">Ihhih")
_REQUEST_HEADER_BYTES = _REQUEST.size - LENGTH.size
# Length, correlation id, and whether the body is a Failure.
_REPLY = struct.Struct(">Ii?")
_REPLY_HEADER = struct.Struct(">i?")

LATER = memoryview(b"")
# How msgpack begins bytes: none, and any number.
_NO_BYTES = b"\xc4\0"
_BYTES, _BYTES_TAG = struct.Struct(">BI"), 0xC6

_encoder = msgspec.msgpack.Encoder()
_failures = msgspec.msgpack.Decoder(Failure)


def encode_request(correlation: int, request: Call[Any]) -> bytearray:
    frame = bytearray(_REQUEST.size)
    try:
        _encoder.encode_into(request, frame, _REQUEST.size)
    except (OverflowError, TypeError, UnicodeError) as error:
        raise Invalid(f"an argument cannot be sent: {error}") from None
    _REQUEST.pack_into(frame, 0, len(frame) - LENGTH.size, request.API_KEY, VERSION, correlation, -1)
    return frame


def encode_head(request: Call[None], size: int) -> bytearray:
    """For a request whose last field is LATER: all but that field's bytes, which need then not be copied."""
    head = encode_request(0, request)
    head[-len(_NO_BYTES) :] = _BYTES.pack(_BYTES_TAG, size)
    LENGTH.pack_into(head, 0, len(head) - LENGTH.size + size)
    return head


def decode_request(version: int, frame: memoryview, family: type[Call[Any]] = Request) -> Call[Any]:
    if version != VERSION:
        raise Invalid(f"the client speaks version {version} of Plait's protocol, and the server {VERSION}")
    return decode_call(frame[_REQUEST_HEADER_BYTES:], family)


def decode_call(body: memoryview | msgspec.Raw, family: type[Call[Any]]) -> Call[Any]:
    try:
        return _request_decoder(family).decode(body)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise Invalid(f"the request is malformed: {error}") from None


def encode_reply(correlation: int, reply: object) -> bytearray:
    """`reply` is the request's reply, or the error that refuses it."""
    failed = isinstance(reply, Error)
    frame = bytearray(_REPLY.size)
    _encoder.encode_into(Failure.of(reply) if isinstance(reply, Error) else reply, frame, _REPLY.size)
    _REPLY.pack_into(frame, 0, len(frame) - LENGTH.size, correlation, failed)
    return frame


def correlation_of(frame: memoryview) -> int:
    if len(frame) < _REPLY_HEADER.size:
        raise Corrupt("a reply is too short for its header")
    correlation: int = _REPLY_HEADER.unpack_from(frame)[0]
    return correlation


def decode_reply(request: Call[Reply], frame: memoryview) -> Reply | Error:
    """The server's answer. Raises Corrupt if the frame is not one."""
    failed = _REPLY_HEADER.unpack_from(frame)[1]
    return decode_answer(request, frame[_REPLY_HEADER.size :], failed=failed)


def decode_answer(
    request: Call[Reply], body: memoryview | msgspec.Raw, *, failed: bool = False
) -> Reply | Error:
    try:
        if failed:
            failure, name = _failures.decode(body), type(request).__name__
            if f"malformed: Invalid value {name!r}" in failure.message:  # `decode_call` met an unknown tag
                return Invalid(
                    f"the server does not know the call {name}; if its release is older, upgrade it"
                )
            return failure.error()
        reply = _reply_decoder(type(request)).decode(body)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise Corrupt(f"a reply is malformed: {error}") from None
    if not request.fits(reply):
        raise Corrupt(f"a reply does not fit its {type(request).__name__}")
    return cast(Reply, reply)


@cache
def _request_decoder(family: Any) -> msgspec.msgpack.Decoder[Call[Any]]:
    return msgspec.msgpack.Decoder(Union[tuple(family.__subclasses__())])  # noqa: UP007


@cache
def _reply_decoder(kind: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(get_args(kind.__orig_bases__[0])[0])
