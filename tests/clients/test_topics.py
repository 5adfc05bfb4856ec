"""Metadata, CreateTopics and DeleteTopics, request by request."""

import uuid

from kafka.protocol.admin import DeleteTopicsRequest
from kafka.protocol.metadata import MetadataRequest

from plait.wire.kafka.codes import Code
from plait.wire.topics import Retention
from tests.clients.raw import RawClient, create_request, metadata_request
from tests.servers import Server

BAD_NAMES = ["", "..", "../t", "a b", "é", "x" * 250, "__consumer_offsets"]


def names(log):
    return [topic.name for topic in log.topics()]


def test_metadata_creates_a_topic_only_if_it_may(log, raw):
    assert raw.describe("new").error_code == Code.UNKNOWN_TOPIC_OR_PARTITION
    for name in BAD_NAMES:
        assert raw.describe(name, create=True).error_code == Code.INVALID_TOPIC
    assert raw.describe("new.ordered", create=True).error_code == Code.UNKNOWN_TOPIC_OR_PARTITION
    assert names(log) == ["t"]
    assert len(raw.describe("new", create=True).partitions) == 1
    assert names(log) == ["new", "t"]


def test_metadata_for_all_topics_for_none_and_by_id(log, raw):
    def listed(version, topics):
        reply = raw.call(MetadataRequest(version=version, topics=topics))
        return [(topic.name, topic.error_code) for topic in reply.topics]

    assert listed(0, []) == listed(1, None) == listed(12, None) == [("t", 0)]
    assert listed(1, []) == []
    known = raw.describe("t").topic_id
    assert listed(12, [(known, None), (None, "t"), (None, "t")]) == [("t", 0)]
    for version, name in (11, ""), (12, None):
        assert listed(version, [(uuid.UUID(int=5), None)]) == [(name, Code.UNKNOWN_TOPIC_ID)]
    log.delete_topic("t")
    assert raw.describe("t", create=True).topic_id != known


def test_the_broker_is_at_the_address_reached_or_the_one_advertised(server, raw, tmp_path_factory):
    [broker] = raw.call(metadata_request()).brokers
    assert f"{broker.host}:{broker.port}" == server.address
    advertising = Server(tmp_path_factory.mktemp("other"), "--advertise", "localhost:1234")
    with advertising, RawClient(advertising.address) as client:
        [broker] = client.call(metadata_request()).brokers
    assert (broker.host, broker.port) == ("localhost", 1234)


def test_create_topics_honours_retention_and_can_only_validate(log, raw):
    settings = {
        "retention.ms": "5000",
        "retention.bytes": "-1",
        "cleanup.policy": "delete",
        "segment.ms": "1",
    }
    assert raw.call(create_request("new", 3, settings=settings, validate_only=True)).topics[0].error_code == 0
    assert names(log) == ["t"]
    assert raw.call(create_request("new", 3, settings=settings)).topics[0].error_code == 0
    topic = log.describe_topic("new")
    assert (len(topic.partitions), topic.retention) == (3, Retention(5000, None))
    raw.call(create_request("defaults", -1, -1))
    topic = log.describe_topic("defaults")
    assert (len(topic.partitions), topic.retention) == (1, Retention())


def test_create_topics_refuses_what_it_cannot_honour(log, raw):
    cases = [
        *(({"name": name}, Code.INVALID_TOPIC, "name") for name in [*BAD_NAMES, "t.ordered"]),
        ({"name": "t"}, Code.TOPIC_ALREADY_EXISTS, "already exists"),
        ({"partitions": 0}, Code.INVALID_PARTITIONS, "at least 1"),
        ({"partitions": 1 << 30}, Code.INVALID_PARTITIONS, "at most"),
        ({"replicas": 3}, Code.INVALID_REPLICATION_FACTOR, "cannot be 3"),
        ({"assignments": [(0, [0])]}, Code.INVALID_REQUEST, "give assignments, or numbers"),
        *(
            ({"settings": settings}, Code.INVALID_CONFIG, reason)
            for settings, reason in [
                ({"cleanup.policy": "compact,shred"}, "only cleanup.policy=compact or delete"),
                (
                    {"cleanup.policy": "compact", "min.compaction.lag.ms": "9", "max.compaction.lag.ms": "8"},
                    "lag",
                ),
                ({"min.cleanable.dirty.ratio": "nan"}, "from 0 to 1"),
                ({"message.timestamp.type": "LogAppendTime"}, "only message.timestamp.type=CreateTime"),
                ({"message.timestamp.after.max.ms": "1000"}, "only"),
                ({"max.message.bytes": "10000000"}, "to 8388608"),
                ({"min.insync.replicas": "2"}, "cannot be 2"),
                ({"preallocate": "perhaps"}, "true or false"),
                ({"message.format.version": "9" * 201}, "at most 200"),
            ]
        ),
        ({"settings": {"retention.ms": "soon"}}, Code.INVALID_CONFIG, "whole number"),
        ({"settings": {"retention.ms": "9" * 19}}, Code.INVALID_CONFIG, "whole number"),
        ({"settings": {"retention.ms": None}}, Code.INVALID_CONFIG, "no value"),
        ({"settings": {"colour": "red"}}, Code.INVALID_CONFIG, "no topic setting 'colour'"),
    ]
    for fields, code, reason in cases:
        for validate_only in True, False:
            [result] = raw.call(
                create_request(**{"name": "new", **fields}, validate_only=validate_only)
            ).topics
            assert (result.error_code, reason in result.error_message) == (code, True), fields
    twice = create_request("new")
    twice.topics *= 2
    assert [result.error_code for result in raw.call(twice).topics] == [Code.INVALID_REQUEST]
    assert names(log) == ["t"]


def test_delete_topics(log, raw):
    results = raw.call(DeleteTopicsRequest(version=5, topic_names=["t", "missing"])).responses
    assert [(r.name, r.error_code) for r in results] == [
        ("t", 0),
        ("missing", Code.UNKNOWN_TOPIC_OR_PARTITION),
    ]
    [made] = raw.call(create_request("new", 2, version=7)).topics
    assert (made.topic_id, made.num_partitions) == (raw.describe("new").topic_id, 2)
    for expected in ("new", 0), (None, Code.UNKNOWN_TOPIC_ID):
        [result] = raw.call(DeleteTopicsRequest(version=6, topics=[(None, made.topic_id)])).responses
        assert (result.name, result.error_code) == expected
    assert names(log) == []
