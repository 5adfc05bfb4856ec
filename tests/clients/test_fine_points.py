"""Details of Kafka's replies on which librdkafka's and kafka-python's own suites insist."""

from confluent_kafka import KafkaError, Producer, TopicCollection
from confluent_kafka.admin import AclOperation, AdminClient, ConfigResource
from kafka.protocol import admin

from plait.wire.kafka.codes import Code
from tests.clients.raw import RawClient, altered, batch, create_request
from tests.clients.samples import build
from tests.cluster.clusters import Cluster

COMPACT = {"cleanup.policy": "compact"}


def assigned(raw, name, *assignments):
    return raw.call(create_request(name, -1, -1, assignments)).topics[0]


def grown(raw, name, count, *assignments):
    topic = (name, count, [(brokers,) for brokers in assignments])
    return raw.call(admin.CreatePartitionsRequest(version=3, topics=[topic])).results[0].error_code


def test_a_producer_learns_which_records_had_no_key(raw, server):
    raw.call(create_request("table", settings=COMPACT))
    producer = Producer({"bootstrap.servers": server.address, "linger.ms": 60_000, "compression.type": "lz4"})
    producer.list_topics("table")  # or else the records may not share a batch
    codes = []
    for key in ("a", None, "b", None):
        producer.produce("table", bytes(100), key, 0, on_delivery=lambda error, _: codes.append(error.code()))
    assert producer.flush(30) == 0
    assert codes == [KafkaError._INVALID_DIFFERENT_RECORD, KafkaError.INVALID_RECORD] * 2


def test_records_are_named_only_where_that_is_possible(raw):
    raw.call(create_request("table", settings=COMPACT))
    assert [error.batch_index for error in raw.produce("table", batch(b"a", b"b")).record_errors] == [0, 1]
    assert raw.produce("table", batch(b"a"), version=7).error_code == Code.INVALID_RECORD
    malformed = raw.produce("table", altered(batch(b"a"), attributes=0x20))
    assert (malformed.error_code, malformed.record_errors) == (Code.INVALID_RECORD, [])


def test_authorized_operations_are_told_when_asked_for(raw, server):
    client = AdminClient({"bootstrap.servers": server.address})

    def allowed(future):
        return {operation.name for operation in future.result().authorized_operations}

    topics = client.describe_topics(TopicCollection(["t", "t.ordered"]), include_authorized_operations=True)
    assert allowed(topics["t.ordered"]) == {"READ", "DESCRIBE", "DESCRIBE_CONFIGS"}
    assert allowed(topics["t"]) - allowed(topics["t.ordered"]) == {
        *("WRITE", "CREATE", "DELETE", "ALTER", "ALTER_CONFIGS")
    }
    groups = client.describe_consumer_groups(["g"], include_authorized_operations=True)
    assert allowed(groups["g"]) == {"READ", "DESCRIBE", "DELETE"}

    cluster = allowed(client.describe_cluster(include_authorized_operations=True))
    assert len(cluster) == 7 and "IDEMPOTENT_WRITE" in cluster
    reply = raw.call(admin.DescribeClusterRequest(version=1, include_cluster_authorized_operations=True))
    assert {AclOperation(number).name for number in reply.authorized_operations} == cluster
    assert raw.describe("t").authorized_operations is None


def test_only_brokers_are_described(raw):
    codes = [raw.call(build("DescribeCluster", 1, endpoint_type=kind)).error_code for kind in (1, 2, 3)]
    assert codes == [Code.NONE, Code.MISMATCHED_ENDPOINT_TYPE, Code.UNSUPPORTED_ENDPOINT_TYPE]


def test_offsets_are_deleted_of_a_topic_that_is_named_twice(log, raw):
    log.create_topic("two", 2)
    topics = [{"name": "two", "partitions": [{"partition_index": index}]} for index in range(2)]
    raw.call(build("OffsetCommit", 8, group_id="g", topics=topics))
    assert len(raw.call(build("OffsetFetch", 7, group_id="g", topics=None)).topics[0].partitions) == 2
    assert len(raw.call(build("OffsetDelete", 0, group_id="g", topics=topics)).topics[0].partitions) == 2
    assert raw.call(build("OffsetFetch", 7, group_id="g", topics=None)).topics == []


def test_a_broker_tells_its_listener(server):
    client = AdminClient({"bootstrap.servers": server.address})
    (settings,) = client.describe_configs([ConfigResource("broker", "0")]).values()
    assert settings.result()["advertised.listeners"].value == f"PLAINTEXT://{server.address}"


def test_assignments_are_accepted_where_they_hold_anyway(raw):
    assert assigned(raw, "new", (1, [0]), (0, [0])).error_code == Code.NONE
    assert grown(raw, "new", 3, [0]) == Code.NONE

    for wrong in ([(1, [0])], [(0, [0]), (0, [0])], [(0, [])], [(0, [1])], [(0, [0, 0])]):
        assert assigned(raw, "other", *wrong).error_code == Code.INVALID_REPLICA_ASSIGNMENT
    assert grown(raw, "new", 5, [0]) == grown(raw, "new", 4, [1]) == Code.INVALID_REPLICA_ASSIGNMENT
    assert len(raw.describe("new").partitions) == 3


def test_assignments_are_refused_where_they_might_not_hold(tmp_path):
    with Cluster(tmp_path, "--replicas", "1") as cluster:
        first, _ = cluster.grow(2)
        with RawClient(first.address) as raw:
            refused = assigned(raw, "new", (0, [cluster.id_of(first)]))
    assert refused.error_code == Code.INVALID_REPLICA_ASSIGNMENT and "by itself" in refused.error_message
