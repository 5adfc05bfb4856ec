"""Versions, and requests that are not what they should be."""

import socket
import struct
import uuid

from kafka.protocol.metadata import ApiVersionsRequest, ApiVersionsResponse

from plait.wire.frames import MAX_FRAME_BYTES
from plait.wire.kafka.apis import SERVED, Api
from plait.wire.kafka.codes import Code
from plait.wire.messages import MAX_BATCHES_PER_APPEND
from tests.clients.raw import (
    CLASSES,
    RawClient,
    batch,
    encode,
    framed,
    metadata_request,
    produce_request,
)
from tests.clients.samples import build, sample_request, set_scene


def header(key, version):
    return struct.pack(">hhih", key, version, 77, -1)


def offered(reply):
    return {api.api_key: range(api.min_version, api.max_version + 1) for api in reply.api_keys}


def error_codes(value):
    if isinstance(value, dict):
        own = [code for name, code in value.items() if name.endswith("error_code")]
        return own + error_codes(list(value.values()))
    return [code for item in value for code in error_codes(item)] if isinstance(value, list) else []


def test_the_versions_that_librdkafka_looks_for_are_offered(raw):
    versions = offered(raw.call(ApiVersionsRequest(version=3)))
    for api, needed in {
        Api.Produce: {0, 3, 7},
        Api.Fetch: {4, 10},
        Api.FindCoordinator: {0},
        Api.ListOffsets: {1},
        Api.InitProducerId: {0},
        Api.OffsetForLeaderEpoch: {2},
    }.items():
        assert needed <= set(versions[api])


def test_every_version_that_is_offered_works(log, raw):
    for key, versions in offered(raw.call(ApiVersionsRequest(version=0))).items():
        if key == Api.SaslAuthenticate:
            continue  # this server has no login; tests/security tries each version
        for version in SERVED[key] if key in (Api.Produce, Api.SaslHandshake) else versions:
            kind = Api(key).name
            reply = raw.call(sample_request(kind, version, set_scene(raw, log, kind, f"{kind}-{version}")))
            expected = Code.SECURITY_DISABLED if key == Api.DescribeAcls else Code.NONE
            assert set(error_codes(reply.to_dict(json=False))) <= {expected}, reply


def test_what_is_not_served_is_refused_in_its_own_schema(log, raw):
    for kind, version in [("Produce", 2), ("Produce", 9), ("Fetch", 3), ("Fetch", 12), ("OffsetFetch", 8)]:
        reply = raw.call(sample_request(kind, version))
        assert error_codes(reply.to_dict(json=False)) == [Code.UNSUPPORTED_VERSION], reply
    [topic] = raw.call(produce_request("t", batch(b"a"), batch(b"b"), version=12)).responses
    assert (topic.name, [part.index for part in topic.partition_responses]) == ("t", [0, 1])
    assert "Produce v12; Plait serves v3 to v8" in topic.partition_responses[0].error_message
    assert raw.call(build("SaslHandshake", 0, mechanism="PLAIN")).error_code == Code.UNSUPPORTED_VERSION
    assert not list(log.read("t"))


def with_one_of_everything(kind, version):
    def item(field):
        if field.is_struct_array():
            return with_one_of_everything(field.data_class, version)
        return {"string": "t", "uuid": uuid.UUID(int=1)}.get(field.array_of.type_str, 0)

    arrays = [f for f in kind.fields.values() if f.is_array() and f.for_version_q(version) and f.tag is None]
    acks = {"acks": 1} if "acks" in kind.fields else {}
    return kind(version=version, **acks, **{field.name: [item(field)] for field in arrays})


def test_no_request_that_is_not_served_seems_to_succeed(raw):
    for kind in (k for name, k in CLASSES.items() if name.endswith("Request") and hasattr(k, "API_KEY")):
        for version in range(kind.min_version, kind.max_version + 1):
            if version not in SERVED.get(kind.API_KEY, ()):
                reply = raw.call(with_one_of_everything(kind, version))
                assert set(error_codes(reply.to_dict(json=False))) == {Code.UNSUPPORTED_VERSION}, reply


def test_an_unknown_version_of_api_versions_is_answered_in_version_0(raw):
    raw.socket.sendall(framed(header(Api.ApiVersions, 99) + b"whatever it may hold"))
    reply = ApiVersionsResponse.decode(raw.read_frame(), version=0, header=True)
    assert (reply.header.correlation_id, reply.error_code) == (77, Code.UNSUPPORTED_VERSION)
    assert offered(reply)[Api.ApiVersions] == SERVED[Api.ApiVersions]
    assert raw.describe("t").error_code == 0


def test_a_bad_frame_closes_its_connection_with_a_reason_and_harms_no_other(server, log, raw):
    produce = encode(produce_request("t", batch(b"bad")))
    cases = [
        (framed(b"abc"), "too short"),
        (framed(header(999, 0)), "API key 999"),
        (framed(header(Api.Metadata, 99)), "Metadata v99"),
        (framed(encode(produce_request("t", batch(b"bad"), acks=0, version=9))), "Produce v9"),
        (framed(header(Api.Produce, 2)), "Produce v2; Plait serves v3 to v8"),
        (framed(header(Api.Fetch, 12)), "Fetch v12"),
        (framed(produce[:-1]), "and none for"),
        (framed(produce + b"\0"), "past its end"),
        (framed(header(Api.Metadata, 1) + b"\x7f\xff\xff\xff"), "2147483647 items"),
        (framed(header(Api.Metadata, 1) + b"\0\0\0\1\0\1\xff"), "not UTF-8"),
        (framed(header(Api.Metadata, 1) + b"\0\0\0\1\xff\xfe"), "none for -2"),
        (framed(encode(metadata_request(*["x" * 200] * 6000))), "the limit is 1048576"),
        (framed(encode(produce_request("t", *[None] * (MAX_BATCHES_PER_APPEND + 1)))), "at most 10000"),
        (struct.pack(">i", MAX_FRAME_BYTES + 1), "a frame declares"),
    ]
    for data, reason in cases:
        with RawClient(server.address) as client:
            client.socket.sendall(data)
            assert client.read_frame() is None
        assert reason in server.output().splitlines()[-1]
        assert raw.produce("t", batch(b"good")).error_code == 0
    with RawClient(server.address) as client:  # and one that ends halfway
        client.socket.sendall(framed(produce)[:-1])
        client.socket.shutdown(socket.SHUT_WR)
        assert client.read_frame() is None
    assert [record.value for record in log.read("t")] == [b"good"] * len(cases)
