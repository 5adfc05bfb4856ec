"""Kafka's four codecs, with a bound on what they may expand to."""

import struct
from typing import Any

import cramjam

from plait.errors import Corrupt, Invalid, TooLarge

GZIP, SNAPPY, LZ4, ZSTD = 1, 2, 3, 4
_NAMES = {GZIP: "gzip", SNAPPY: "snappy", LZ4: "lz4", ZSTD: "zstd"}
# Java's snappy stream: this magic, two version numbers, then blocks that each follow their length.
_XERIAL_MAGIC = b"\x82SNAPPY\x00"
_XERIAL_HEADER_BYTES = 16
_XERIAL_LENGTH = struct.Struct(">I")
_MAX_XERIAL_BLOCKS = 1 << 15

_cramjam: Any = cramjam  # its stubs omit the submodules and the output limit


def shrink(data: bytes) -> bytes:
    """With zstd."""
    return bytes(_cramjam.zstd.compress(data, level=1))


def compress(codec: int, data: bytes) -> bytes:
    """In a form that every Kafka client reads."""
    if codec == GZIP:
        return bytes(_cramjam.gzip.compress(data))
    if codec == SNAPPY:
        return bytes(_cramjam.snappy.compress_raw(data))
    if codec == LZ4:  # Java refuses blocks that depend on each other
        compressor = _cramjam.lz4.Compressor(content_checksum=False, block_linked=False)
        compressor.compress(data)
        return bytes(compressor.finish())
    return shrink(data)


def expand(codec: int, data: memoryview, limit: int) -> bytes:
    name = _NAMES.get(codec)
    if name is None:
        raise Invalid(f"the batch uses the unknown compression codec {codec}")
    try:
        if codec == SNAPPY:
            return _expand_snappy(data, limit)
        return bytes(getattr(_cramjam, name).decompress(data, max_output_size=limit))
    except _cramjam.OutputLimitExceededError:
        raise TooLarge(f"the {name} batch expands past the limit of {limit} bytes") from None
    except (_cramjam.DecompressionError, struct.error) as error:
        raise Corrupt(f"the batch is not valid {name}: {error}") from None


def _expand_snappy(data: memoryview, limit: int) -> bytes:
    if data[: len(_XERIAL_MAGIC)] != _XERIAL_MAGIC:
        return bytes(_cramjam.snappy.decompress_raw(data, max_output_size=limit))
    blocks: list[bytes] = []
    at = _XERIAL_HEADER_BYTES
    while at < len(data):
        start = at + _XERIAL_LENGTH.size
        at = start + _XERIAL_LENGTH.unpack_from(data, at)[0]
        if at > len(data):
            raise Corrupt("the batch is not valid snappy: a block is cut short")
        if len(blocks) == _MAX_XERIAL_BLOCKS:
            raise TooLarge(f"the snappy batch has more than {_MAX_XERIAL_BLOCKS} blocks")
        blocks.append(_cramjam.snappy.decompress_raw(data[start:at], max_output_size=limit))
        limit -= len(blocks[-1])
    return b"".join(blocks)
