"""Settings, growth, DeleteRecords and what tools ask about the cluster, through real admin clients."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from datetime import timedelta

import kafka
import pytest
from confluent_kafka import KafkaException, TopicPartition
from confluent_kafka.admin import (
    AdminClient,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    NewPartitions,
    NewTopic,
)

from plait.wire.kafka.codes import Code
from plait.wire.topics import Compaction, Retention
from tests.clients.drivers import Confluent, move_partitions
from tests.clients.raw import RawClient, batch, create_request
from tests.clients.samples import build, sample_request, set_scene
from tests.cluster.clusters import Cluster, fill


class Admin:
    """confluent-kafka's, one topic at a time."""

    def __init__(self, address):
        self.client = AdminClient({"bootstrap.servers": address})

    def close(self):
        del self.client  # or else it goes on trying to reconnect

    def create(self, name, settings):
        self.client.create_topics([NewTopic(name, 1, config=settings)])[name].result()

    def describe(self, name, kind="topic"):
        return only(self.client.describe_configs([ConfigResource(kind, name)]))

    def given(self, name):
        return {key: entry.value for key, entry in self.describe(name).items() if not entry.is_default}

    def amend(self, name, setting, value, operation="SET", **options):
        entry = ConfigEntry(setting, value, incremental_operation=AlterConfigOpType[operation])
        resource = ConfigResource("topic", name, incremental_configs=[entry])
        only(self.client.incremental_alter_configs([resource], **options))

    def grow(self, name, count, **options):
        only(self.client.create_partitions([NewPartitions(name, count)], **options))

    def trim(self, name, offset, partition=0):
        return only(self.client.delete_records([TopicPartition(name, partition, offset)])).low_watermark


def only(futures):
    [future] = futures.values()
    return future.result()


def code_from(call, *arguments, **options):
    with pytest.raises(KafkaException) as failure:
        call(*arguments, **options)
    return failure.value.args[0].code()


@pytest.fixture
def admin(server):
    with closing(Admin(server.address)) as admin:
        yield admin


def test_settings_take_effect_and_come_back_as_given_after_a_restart(server, log, admin):
    streams = {"message.timestamp.type": "CreateTime", "segment.bytes": "52428800"}
    tuning = {
        "delete.retention.ms": "1",
        "min.compaction.lag.ms": "2",
        "max.compaction.lag.ms": "3",
        "min.cleanable.dirty.ratio": "0.25",
    }
    cases = [
        (streams | {"cleanup.policy": "delete", "retention.ms": "-1"}, Retention()),
        ({"cleanup.policy": "compact,delete", "retention.ms": "9"}, Retention(9, None, Compaction())),
        ({"cleanup.policy": "delete,compact", "retention.bytes": "9"}, Retention(None, 9, Compaction())),
        ({"cleanup.policy": "compact", "retention.ms": "9"}, Retention(None, None, Compaction())),
        (tuning | {"cleanup.policy": "compact"}, Retention(None, None, Compaction(1, 2, 3, 0.25))),
        (tuning, Retention()),
    ]
    for number, (settings, _) in enumerate(cases):
        admin.create(f"t{number}", settings)
    server.kill()
    admin.client = Admin(server.start().address).client  # with no connection that has been lost
    for number, (settings, retention) in enumerate(cases):
        assert (admin.given(f"t{number}"), log.describe_topic(f"t{number}").retention) == (
            settings,
            retention,
        )
    assert admin.describe("t0")["retention.bytes"].value == "-1"
    assert admin.given("t3.ordered") == admin.given("t3")


def test_settings_are_amended_and_replaced(log, admin):
    admin.create("t", {"cleanup.policy": "compact", "retention.ms": "9000"})
    admin.amend("t", "cleanup.policy", "delete", "APPEND", validate_only=True)
    assert log.describe_topic("t").retention.ms is None
    admin.amend("t", "cleanup.policy", "delete", "APPEND")
    assert log.describe_topic("t").retention == Retention(9000, None, Compaction())
    admin.amend("t", "cleanup.policy", "compact", "SUBTRACT")
    assert log.describe_topic("t").retention == Retention(9000)
    for bad in [("cleanup.policy", "delete", "SUBTRACT"), ("retention.ms", "5", "APPEND"), ("colour", "red")]:
        assert code_from(admin.amend, "t", *bad) == Code.INVALID_CONFIG
    assert code_from(admin.amend, "missing", "retention.ms", "5") == Code.UNKNOWN_TOPIC_OR_PARTITION
    admin.amend("t", "retention.ms", None, "DELETE")
    assert (admin.given("t"), log.describe_topic("t").retention) == (
        {"cleanup.policy": "delete"},
        Retention(),
    )
    with pytest.deprecated_call():
        only(admin.client.alter_configs([ConfigResource("topic", "t", {"retention.bytes": "7"})]))
    assert (admin.given("t"), log.describe_topic("t").retention) == (
        {"retention.bytes": "7"},
        Retention(None, 7),
    )


def test_settings_stay_true_when_plaits_own_client_changes_a_topic(log, admin):
    admin.create("t", {"cleanup.policy": "compact", "retention.bytes": "5", "segment.ms": "1"})
    for change, policy, more in [
        ({"compact": Compaction(7)}, "compact", {"retention.bytes": "5", "delete.retention.ms": "7"}),
        (
            {"retention": timedelta(seconds=1)},
            "compact,delete",
            {"retention.ms": "1000", "delete.retention.ms": "7"},
        ),
        ({"retention": None, "compact": False}, "delete", {}),
    ]:
        log.configure_topic("t", **change)
        assert (
            admin.given("t") == {"cleanup.policy": policy, "retention.bytes": "-1", "segment.ms": "1"} | more
        )
    kept = log.create_topic("own", retention_bytes=9, compact=Compaction(min_lag_ms=4)).retention
    admin.amend("own", "segment.ms", "1")
    assert log.describe_topic("own").retention == kept


def test_max_message_bytes_binds_kafkas_producers(log, raw):
    data = batch(bytes(100))
    raw.call(create_request("small", settings={"max.message.bytes": str(len(data))}))
    assert raw.produce("small", data).error_code == 0
    assert raw.produce("small", batch(bytes(101))).error_code == Code.MESSAGE_TOO_LARGE
    assert len(log.append_many("small", [b"a"] * 1000)) == 1000


def test_a_topic_only_grows(log, admin):
    log.create_topic("t", 2)
    admin.grow("t", 9, validate_only=True)
    admin.grow("t", 3)
    assert {code_from(admin.grow, "t", count) for count in (2, 3, 10_001)} == {Code.INVALID_PARTITIONS}
    assert code_from(admin.grow, "t.ordered", 2) == Code.TOPIC_AUTHORIZATION_FAILED
    assert log.append("t", "x", partition=2).offset == 0
    assert len(log.describe_topic("t").partitions) == 3


def test_records_are_deleted_up_to_any_offset(log, admin):
    log.append_many("t", [b"%d" % number for number in range(10)])
    move_partitions(log, "t")
    log.append_many("t", [b"%d" % number for number in range(10, 20)])
    for offset, start in [(0, 0), (3, 3), (2, 3), (10, 10), (15, 15), (-1, 20), (20, 20)]:
        assert admin.trim("t", offset) == start
        assert [int(record.value) for record in log.read("t")] == list(range(start, 20))
    assert code_from(admin.trim, "t", 21) == Code.OFFSET_OUT_OF_RANGE
    log.create_topic("table", compact=True)
    assert code_from(admin.trim, "table", 0) == Code.POLICY_VIOLATION


def test_kafka_python_looks_around(server, log, raw):
    log.append("t", bytes(1000))
    scene = set_scene(raw, log, "EndTxn", "writer")
    with closing(kafka.KafkaAdminClient(bootstrap_servers=server.address)) as admin:
        [broker] = admin.describe_cluster()["brokers"]
        assert f"{broker['host']}:{broker['port']}" == server.address
        topic = kafka.admin.ConfigResource("topic", "t", {"retention.ms": "86400000"})
        admin.alter_configs([topic])
        assert admin.describe_configs([topic])["topic"]["t"]["retention.ms"]["value"] == "86400000"
        admin.create_partitions({"t": 2})
        [folder] = admin.describe_log_dirs({"t": [0]})[0]["log_dirs"]
        [size] = [p["partition_size"] for topic in folder["topics"] for p in topic["partitions"]]
        assert size == log.describe_topic("t").partitions[0].bytes
        assert not admin.list_partition_reassignments()
    for ended, state in enumerate(["Ongoing", "CompleteCommit"]):
        [found] = raw.call(sample_request("DescribeTransactions", 0, scene)).transaction_states
        assert (found.transaction_state, found.producer_id) == (state, scene.producer)
        assert len(raw.call(sample_request("ListTransactions", 0, scene)).transaction_states) == 1 - ended
        raw.call(sample_request("EndTxn", 0, scene))


def test_on_a_cluster(tmp_path):
    with Cluster(tmp_path) as cluster, ExitStack() as stack:
        clients = [stack.enter_context(RawClient(server.address)) for server in cluster.grow(3)]
        log = stack.enter_context(cluster.connect())
        admin = stack.enter_context(closing(Admin(cluster.servers[0].address)))
        fill(log, "t")
        nodes = admin.client.describe_cluster().result().nodes
        assert {f"{node.host}:{node.port}" for node in nodes} == {
            server.address for server in cluster.servers
        }
        copies = log.status().replicas
        assert admin.describe(str(nodes[1].id), "broker")["default.replication.factor"].value == str(copies)

        folders = [client.call(build("DescribeLogDirs", 4, topics=None)).results[0] for client in clients]
        sizes = [p.partition_size for folder in folders for topic in folder.topics for p in topic.partitions]
        assert sum(sizes) == copies * sum(p.bytes for p in log.describe_topic("t").partitions)

        assert [admin.trim("t", index + 1, index) for index in range(6)] == [1, 2, 3, 4, 5, 6]
        assert [p.start_offset for p in log.describe_topic("t").partitions] == [1, 2, 3, 4, 5, 6]

        admin.grow("t", 9)
        producer = Confluent(cluster.servers[1].address).producer()
        producer.produce("t", b"new", partition=8)
        assert producer.flush(30) == 0
        assert [record.value for record in log.read("t") if record.partition == 8] == [b"new"]

        def count_up(client, name):
            for value in map(str, range(1, 11)):
                edit = {"resource_type": 2, "resource_name": "t", "configs": [{"name": name, "value": value}]}
                [result] = client.call(build("IncrementalAlterConfigs", 1, resources=[edit])).responses
                assert (result.error_code, admin.given("t")[name]) == (0, value)  # no other change undid it

        with ThreadPoolExecutor() as pool:
            list(pool.map(count_up, clients, ["segment.ms", "flush.ms", "delete.retention.ms"]))
