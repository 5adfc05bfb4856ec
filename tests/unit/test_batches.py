import gzip
import random
import struct

import cramjam
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kafka.record.default_records import DefaultRecordBatch

import plait
from plait.client.slices import Slice, build_batch
from plait.wire import compression, records, uniform
from plait.wire.batch import HEADER_BYTES, MAX_BATCH_BYTES, MAX_EXPANDED_BATCH_BYTES, is_intact, read_header
from tests.batches import altered, batch

GOOD = batch(b"one", b"two", None)


def xerial(data):
    blocks = [bytes(cramjam.snappy.compress_raw(data[at : at + 32768])) for at in range(0, len(data), 32768)]
    return (
        b"\x82SNAPPY\0" + struct.pack(">ii", 1, 1) + b"".join(struct.pack(">i", len(b)) + b for b in blocks)
    )


CODECS = {
    "gzip": (compression.GZIP, gzip.compress),
    "snappy": (compression.SNAPPY, cramjam.snappy.compress_raw),
    "xerial": (compression.SNAPPY, xerial),
    "lz4": (compression.LZ4, cramjam.lz4.compress),
    "zstd": (compression.ZSTD, cramjam.zstd.compress),
}


def check(data):
    return records.check_batch(memoryview(data))


def values_of(data):
    return [record.value for record in records.records(records.uncompressed(memoryview(data)))]


@pytest.mark.parametrize("name", CODECS)
def test_each_codec_is_read(name):
    codec, compress = CODECS[name]
    data = altered(GOOD, bytes(compress(GOOD[HEADER_BYTES:])), attributes=codec)
    assert check(data)[2] == len(GOOD)
    assert values_of(data) == [b"one", b"two", None]


@pytest.mark.parametrize("name", CODECS)
def test_a_decompression_bomb_is_refused(name):
    codec, compress = CODECS[name]
    with pytest.raises(plait.TooLarge, match="expands past"):
        check(altered(GOOD, bytes(compress(bytes(MAX_EXPANDED_BATCH_BYTES + 1))), attributes=codec))


@pytest.mark.parametrize(
    ("data", "error", "cause"),
    [
        (b"", plait.Invalid, "cut short"),
        (GOOD[:-1], plait.Invalid, "exactly one batch"),
        (GOOD + GOOD, plait.Invalid, "exactly one batch"),
        (GOOD[:-1] + b"?", plait.Corrupt, "CRC"),
        (altered(GOOD, magic=1), plait.Invalid, "format v1"),
        (altered(GOOD, count=4, last_offset_delta=3), plait.Invalid, "4 records it declares"),
        (altered(GOOD, count=2, last_offset_delta=1), plait.Invalid, "2 records it declares"),
        (altered(GOOD, count=0, last_offset_delta=-1), plait.Invalid, "0 records"),
        (altered(GOOD, last_offset_delta=9), plait.Invalid, "last offset of 9"),
        (altered(GOOD, count=1 << 30, last_offset_delta=(1 << 30) - 1), plait.TooLarge, "limit"),
        (altered(GOOD, batch(b"x")[HEADER_BYTES:] * 3), plait.Invalid, "not numbered"),
        (altered(GOOD, attributes=0x20), plait.Invalid, "control"),
        (altered(GOOD, attributes=5), plait.Invalid, "codec 5"),
        (altered(GOOD, attributes=1), plait.Invalid, "not valid gzip"),
        (altered(GOOD, producer=7, sequence=-1), plait.Invalid, "negative"),
        (GOOD + bytes(MAX_BATCH_BYTES), plait.TooLarge, "limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_batch_is_refused_with_its_cause(data, error, cause):
    with pytest.raises(error, match=cause):
        check(data)


@pytest.mark.parametrize("count", [3, 70])  # the larger is checked in bulk
@pytest.mark.parametrize("distances", [[0], [0, 9, 4], [0, -5, 2], [0, -3], [0, 63], [0, 64], [0, -1001]])
def test_a_wrong_highest_time_is_put_right(count, distances):
    good = general([b"v"] * count, lambda number: 1000 + distances[number % len(distances)])
    for claimed in (-1, 0, 999, 1000, 1002, 1004, 1009, 1010, 1063, 1064, (1 << 63) - 1):
        header, mended, _ = check(altered(good, max_timestamp=claimed))
        assert bytes(mended) == good and header == read_header(good)
        assert header.max_timestamp == 1000 + max(distances)


def test_every_bit_of_a_stored_batch_is_protected():
    header = read_header(GOOD)
    stamps = (header.base_offset, header.leader_epoch, header.crc)
    assert is_intact(memoryview(GOOD), *stamps)
    for bit in range(8 * len(GOOD)):
        flipped = bytearray(GOOD)
        flipped[bit // 8] ^= 1 << bit % 8
        assert not is_intact(memoryview(flipped), *stamps)


@settings(max_examples=1500)
@given(
    st.lists(
        st.tuples(st.integers(0, len(GOOD) - HEADER_BYTES), st.binary(max_size=11)), min_size=1, max_size=3
    ),
    st.sampled_from([None, *CODECS]),
    st.booleans(),
)
def test_a_mangled_batch_is_refused_or_reads_alike_in_another_parser(edits, codec_name, after_compression):
    codec, compress = CODECS.get(codec_name, (0, bytes))
    body = bytearray(compress(GOOD[HEADER_BYTES:]) if after_compression else GOOD[HEADER_BYTES:])
    for at, junk in edits:
        body[at : at + len(junk)] = junk
    data = altered(GOOD, bytes(body if after_compression else compress(bytes(body))), attributes=codec)
    try:
        check(data)
    except plait.Error:
        return
    plain = bytes(records.uncompressed(memoryview(data)))
    assert values_of(data) == [record.value for record in DefaultRecordBatch(plain)]


def general(values, time_of=lambda number: 1000):
    builder = records.new_builder(7, 3, 0)
    for number, value in enumerate(values):
        builder.append(number, time_of(number), None, value, [])
    return bytes(builder.build())


@pytest.mark.parametrize("count", [32, 63, 64, 65, 1000, 8192, 8193, 32768])
@pytest.mark.parametrize("size", [0, 1, 55, 56, 57, 58, 63, 64, 100, 1000, 8182, 8183, 8184, 8191, 8192])
def test_uniform_batches_are_what_the_general_builder_and_parser_make(count, size):
    count = min(count, 2_000_000 // (size + 1))
    values = [random.Random(number).randbytes(size) for number in range(count)]
    data = general(values)
    assert uniform.build(values)[HEADER_BYTES:] == data[HEADER_BYTES:]
    assert build_batch([Slice(None, "t", 0, values, None, range(count))], 7, 3, 1000) == data
    assert uniform.value_size(memoryview(data), count) == size
    assert uniform.values(memoryview(data), count, size) == values


def test_records_of_one_size_and_nearly_one_time_are_checked_in_bulk():
    data = general([b"\xff" * 3] * 70, lambda number: 1000 + number % 64)
    assert uniform.value_size(memoryview(data), 70) is None
    assert uniform.value_size(memoryview(data), 70, latest_ms=63) == 3
    passed = 0
    for at in range(HEADER_BYTES, len(data)):
        for bit in (1, 2, 128):
            mangled = data[:at] + bytes([data[at] ^ bit]) + data[at + 1 :]
            if uniform.value_size(memoryview(mangled), 70, latest_ms=63):
                passed += 1
                shapes = [(r.offset, r.key, len(r.value), r.headers) for r in DefaultRecordBatch(mangled)]
                assert shapes == [(number, None, 3, []) for number in range(70)]
    assert passed == 70 * 3 * 3 + 68 * 2  # the values, and all times but the first and the highest


def test_a_batch_passes_as_uniform_only_if_all_its_framing_is_right():
    data = general([b"\xff" * 3] * 70)
    for at in range(HEADER_BYTES, len(data)):
        mangled = memoryview(data[:at] + bytes([data[at] ^ 2]) + data[at + 1 :])
        assert uniform.value_size(mangled, 70) == (3 if data[at] == 0xFF else None)
    assert [count for count in range(200) if uniform.value_size(memoryview(data), count) is not None] == [70]


@pytest.mark.parametrize(
    "others", [[b"a", b"abc"], [None], ["ab"], ["YWI="], [2], [memoryview(b"abcd").cast("h")]]
)
def test_values_are_alike_only_if_all_are_bytes_of_one_size(others):
    assert uniform.alike([b"ab"] * 20 + others + [b"ab"] * 20) is None


def test_alike_values_are_safe_from_their_callers_changes():
    given = [b"ab"] * 40 + [bytearray(b"cd")]
    values = uniform.alike(given)
    given[0], given[-1][0] = b"xy", 0
    assert values == [b"ab"] * 40 + [b"cd"]
