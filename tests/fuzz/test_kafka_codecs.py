"""Damaged input for the parsers that `tests/clients/test_codecs.py` does not reach."""

import random
from contextlib import suppress

import pytest
from aiokafka.record.default_records import DefaultRecordBatchBuilder

from plait.cli.mirroring.batches import sign, unpack
from plait.errors import Error
from plait.wire import records
from plait.wire.batch import HEADER_BYTES, read_header, write_header
from plait.wire.kafka import consumer, refusals, schemas
from plait.wire.kafka.apis import SERVED
from plait.wire.kafka.codes import Code, Refusal
from tests.fuzz.mutations import damaged, rounds

ROUNDS = rounds(25)
UNSERVED = [
    (key, version)
    for key in range(100)
    for version in range(20)
    if schemas.find(key, version) and version not in SERVED.get(key, ())
]
_SIZES = {"bool": 1, "int8": 1, "int16": 2, "uint16": 2, "int32": 4, "int64": 8, "float64": 8, "uuid": 16}


def any_request(key, version, rng):
    """Well formed, with random values."""
    schema, _ = schemas.find(key, version)
    flexible = schema.flexible_version_q(version)
    tags = b"\0" * flexible

    def length(count, size):
        return bytes([count + 1]) if flexible else count.to_bytes(size, signed=True)

    def struct(of):
        return b"".join(map(value, of.untagged_fields(version))) + tags

    def value(field):
        if field.is_array():
            count = rng.choice([0, 1, 2, -1 if field.nullable_for_version_q(version) else 1])
            return length(count, 4) + b"".join(value(field.array_of) for _ in range(count))
        if field.is_struct():
            return b"\1" * field.nullable_for_version_q(version) + struct(field)
        if field.type_str in _SIZES:
            return rng.randbytes(_SIZES[field.type_str])
        count = rng.choice([0, 3, -1 if field.nullable_for_version_q(version) else 1])
        return length(count, 2 if field.type_str == "string" else 4) + b"a" * count

    return key.to_bytes(2) + version.to_bytes(2) + bytes(6) + tags + struct(schema._struct)


def test_a_request_that_is_not_served_gets_a_readable_refusal_or_none():
    rng, answered = random.Random(3), 0
    for key, version in UNSERVED:
        for _ in range(ROUNDS):
            frame = any_request(key, version, rng)
            if reply := refusals.refusal(
                key, version, 7, memoryview(frame), Refusal(Code.UNSUPPORTED_VERSION, "no")
            ):
                schemas.find(key, version)[1].decode(reply[4:], version=version, header=True)
                answered += 1
            with suppress(Error):
                refusals.refusal(
                    key,
                    version,
                    7,
                    memoryview(damaged(frame, rng, keep=8)),
                    Refusal(Code.UNSUPPORTED_VERSION, "no"),
                )
    assert answered > len(UNSERVED) * ROUNDS // 2


def test_what_members_tell_each_other_is_read_or_passed_over():
    rng = random.Random(4)
    subscription = consumer.encode_subscription(["a", "b" * 20])
    assignment = consumer.encode_assignment({"a": [0, 1], "b" * 20: [2]})
    for _ in range(100 * ROUNDS):
        topics = consumer.decode_subscription(damaged(subscription, rng)) or []
        assert consumer.decode_subscription(consumer.encode_subscription(topics)) == topics
        given = consumer.decode_assignment(damaged(assignment, rng))
        assert consumer.decode_assignment(consumer.encode_assignment(given)) == given


def with_a_long_number(batch, rng):
    at = rng.randrange(HEADER_BYTES, min(len(batch), HEADER_BYTES + 60))
    number = bytes([rng.choice([0xFE, 0xFF])]) + b"\xff" * rng.randint(3, 8) + rng.choice([b"\1", b"\x7f"])
    return batch[:at] + number + batch[at + 1 :]


@pytest.mark.parametrize("count", [2, 20])  # taken apart, and passed on whole
@pytest.mark.parametrize("codec", range(5))
def test_the_mirror_refuses_a_damaged_batch_or_hands_it_to_the_servers_check(count, codec):
    rng, accepted = random.Random(codec), 0
    builder = DefaultRecordBatchBuilder(2, codec, False, -1, -1, -1, 1 << 20)
    for number in range(count):
        builder.append(number, 1000 + number, b"key", b"value" * 5, [("name", b"header")])
    whole = bytes(builder.build())
    for _ in range(20 * ROUNDS):
        data = bytearray(
            damaged(whole, rng, keep=8) if rng.random() < 0.5 else with_a_long_number(whole, rng)
        )
        if len(data) >= HEADER_BYTES and rng.random() < 0.9:  # or else the CRC would stop nearly all
            header = read_header(data)
            header.length = len(data) - 12
            write_header(data, header)
        with suppress(Error):
            for batch in unpack(memoryview(data), 0, 1 << 40, [], 1 << 20).batches:
                sign(batch, 1, 0, 0)
                records.check_batch(memoryview(batch.data))
                accepted += 1
    assert 0 < accepted < 20 * ROUNDS
