"""The codecs against kafka-python's, and against damaged requests."""

import random
from contextlib import suppress

import pytest
from kafka.protocol.consumer import FetchResponse
from kafka.protocol.producer import ProduceRequest, ProduceResponse

from plait.errors import Corrupt, Error, TooLarge
from plait.wire.kafka import fetch, produce, schemas
from plait.wire.kafka.apis import SERVED, Api
from plait.wire.kafka.codes import Code
from plait.wire.kafka.reader import MAX_REQUEST_ITEMS
from tests.clients.raw import RawClient, encode, fetch_request, framed, metadata_request
from tests.clients.samples import sample_request, set_scene
from tests.fuzz.mutations import damaged

CALLS = [(api, version) for api, versions in SERVED.items() for version in versions]


def decode(api, version, frame):
    if api is Api.Produce:
        return produce.decode_request(memoryview(frame))
    if api is Api.Fetch:
        return fetch.decode_request(version, memoryview(frame))
    return schemas.decode_request(api, version, memoryview(frame))


def as_kafka_python_writes(reply):
    reply.with_header(correlation_id=9)
    return reply.encode(header=True, framed=True)


@pytest.mark.parametrize("version", SERVED[Api.Produce])
def test_produce_agrees_with_kafka_python(version):
    topics = [("é", [(3, b"abc"), (1, None)]), ("empty", []), ("t", [(0, b"d")])]
    frame = encode(ProduceRequest(version=version, acks=1, timeout_ms=5, topic_data=topics))
    request = decode(Api.Produce, version, frame)
    assert request.acks == 1
    assert [(b.topic, b.partition, b.data) for b in request.batches] == [
        ("é", 3, b"abc"),
        ("é", 1, b""),
        ("t", 0, b"d"),
    ]
    assert request.batches[0].data.obj is frame

    topic = ProduceResponse.TopicProduceResponse
    part = topic.PartitionProduceResponse
    refused = part(index=1, error_code=Code.CORRUPT_MESSAGE, base_offset=-1, error_message="é")
    expected = [
        topic(
            name="é", partition_responses=[part(index=3, base_offset=1 << 40, log_start_offset=2), refused]
        ),
        topic(name="empty", partition_responses=[]),
        topic(name="t", partition_responses=[part(index=0, base_offset=0, log_start_offset=0)]),
    ]
    ours = produce.encode_reply(version, 9, request, [(1 << 40, 2), Corrupt("é"), (0, 0)])
    assert ours == as_kafka_python_writes(ProduceResponse(version=version, responses=expected))


@pytest.mark.parametrize("version", SERVED[Api.Fetch])
def test_fetch_agrees_with_kafka_python(version):
    limits = {"max_wait_ms": 1, "min_bytes": 2, "max_bytes": 3, "partition_max_bytes": 4}
    extras = {"forgotten_topics_data": [("gone", [1, 2])], "rack_id": "rack", "isolation_level": 1}
    theirs = fetch_request("t", 1 << 40, 6, 7, epoch=5, version=version, **limits, **extras)
    request = decode(Api.Fetch, version, encode(theirs))
    asked = [(index, 5 if version >= 9 else -1, offset, 4) for index, offset in enumerate([1 << 40, 6, 7])]
    assert request == fetch.FetchRequest(1, 2, 3, True, False, [("t", asked)])

    topic = FetchResponse.FetchableTopicResponse
    offsets = {"log_start_offset": 1, "high_watermark": 8, "last_stable_offset": 7}
    expected = [
        topic.PartitionData(partition_index=0, records=b"abcd", **offsets),
        topic.PartitionData(partition_index=1, error_code=3, high_watermark=-1, records=b""),
        topic.PartitionData(partition_index=2, records=b"e", **offsets),
    ]
    found = [fetch.Found(0, 1, 8, 7, [b"ab", b"cd"]), fetch.Found(3), fetch.Found(0, 1, 8, 7, [b"e"])]
    reply = FetchResponse(version=version, responses=[topic(topic="t", partitions=expected)])
    assert b"".join(fetch.encode_reply(version, 9, request, found)) == as_kafka_python_writes(reply)


def test_a_request_with_bytes_missing_or_to_spare_is_refused():
    for api, version in CALLS:
        frame = encode(sample_request(api.name, version))
        for wrong in [frame + b"\0", *(frame[:size] for size in range(len(frame)))]:
            with pytest.raises(Corrupt):
                decode(api, version, wrong)


def test_unknown_tagged_fields_are_skipped():
    frame = encode(metadata_request("t"))
    assert decode(Api.Metadata, 12, frame[:-1] + b"\x01\x63\x02ab") == decode(Api.Metadata, 12, frame)


def test_a_request_of_too_many_items_is_refused():
    with pytest.raises(TooLarge):
        decode(Api.Metadata, 1, encode(metadata_request(*[""] * (MAX_REQUEST_ITEMS + 1), version=1)))


def test_a_damaged_request_is_decoded_or_refused_with_one_of_plaits_errors():
    rng = random.Random(1)
    for api, version in CALLS:
        frame = encode(sample_request(api.name, version))
        for _ in range(300):
            with suppress(Error):
                decode(api, version, damaged(frame, rng, keep=8))


def test_the_server_answers_every_odd_request_that_it_can_decode(server, log):
    rng = random.Random(2)
    log.append("t", b"kept")
    for api, version in CALLS:
        if api in (Api.SaslHandshake, Api.SaslAuthenticate):
            continue  # a login that fails closes the connection
        with RawClient(server.address) as client:
            scene = set_scene(client, log, api.name, f"{api.name}-{version}")
            frame = encode(sample_request(api.name, version, scene))
            for odd in [damaged(frame, rng, keep=8) for _ in range(40)]:
                with suppress(Error):
                    request = decode(api, version, odd)
                    waits = api is Api.Fetch and request.max_wait_ms > 0
                    waits |= api is Api.JoinGroup and not request[0].member_id  # for the first member
                    if not (waits or (api is Api.Produce and request.acks == 0)):
                        client.socket.sendall(framed(odd))
                        assert client.read_frame() is not None, (odd, server.output())
    assert next(iter(log.read("t"))).value == b"kept"
