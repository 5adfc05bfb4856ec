"""A valid request of each kind, in each version."""

from typing import NamedTuple

from plait.wire.kafka.schemas import build_request
from tests.clients import raw


class Scene(NamedTuple):
    """`name` is that of a spare topic, a group and a transactional id. Topic "t" exists too."""

    name: str = "x"
    member: str = ""
    generation: int = -1
    producer: int = 1


def build(kind, version, **fields):
    return build_request(kind, version, fields)


def sample_request(kind, version, scene=Scene()):  # noqa: B008
    name = scene.name
    ready = {
        "Produce": lambda: raw.produce_request("t", raw.batch(b"a"), version=version),
        "Fetch": lambda: raw.fetch_request("t", 0, version=version),
        "ListOffsets": lambda: raw.offsets_request("t", 0, version=version),
        "Metadata": lambda: raw.metadata_request("t", version=version),
        "CreateTopics": lambda: raw.create_request(
            f"{name}-new", settings={"retention.ms": "-1", "cleanup.policy": "compact"}, version=version
        ),
        "OffsetForLeaderEpoch": lambda: raw.epoch_request("t", 0, version=version),
    }
    if kind in ready:
        return ready[kind]()
    member = {"group_id": name, "member_id": scene.member, "generation_id": scene.generation}
    writer = {"transactional_id": name, "producer_id": scene.producer, "producer_epoch": 0}
    offsets = [{"name": "t", "partitions": [{"partition_index": 0, "committed_metadata": "m"}]}]
    topic = {"resource_type": 2, "resource_name": name}
    settings = [{"name": "cleanup.policy", "value": "compact"}, {"name": "retention.ms", "value": "5"}]
    fields = {
        "ApiVersions": {},
        "SaslHandshake": {"mechanism": "SCRAM-SHA-256"},
        "SaslAuthenticate": {"auth_bytes": b"n,,n=u,r=nonce"},
        "FindCoordinator": {"key": name, "coordinator_keys": [name]},
        "JoinGroup": {
            "group_id": name,
            "member_id": scene.member,
            "session_timeout_ms": 60_000,
            "rebalance_timeout_ms": 60_000,
            "protocol_type": "test",
            "protocols": [{"name": "p", "metadata": b"m"}],
        },
        "SyncGroup": member | {"assignments": [{"member_id": scene.member, "assignment": b"a"}]},
        "Heartbeat": member,
        "LeaveGroup": {"group_id": name, "member_id": scene.member, "members": [{"member_id": scene.member}]},
        "OffsetCommit": {"group_id": name, "topics": offsets},
        "OffsetFetch": {
            "group_id": name,
            "topics": [{"name": "t", "partition_indexes": [0]}],
            "groups": [{"group_id": name}],
        },
        "OffsetDelete": {"group_id": name, "topics": [{"name": "t", "partitions": [{"partition_index": 0}]}]},
        "ListGroups": {"states_filter": ["Empty"], "types_filter": ["classic"]},
        "DescribeGroups": {"groups": [name]},
        "DeleteGroups": {"groups_names": [name]},
        "InitProducerId": {"transactional_id": name, "transaction_timeout_ms": 60_000},
        "AddPartitionsToTxn": {
            f"v3_and_below_{field}": value
            for field, value in (writer | {"topics": [{"name": "t", "partitions": [0]}]}).items()
        },
        "AddOffsetsToTxn": writer | {"group_id": name},
        "TxnOffsetCommit": writer | {"group_id": name, "topics": offsets},
        "EndTxn": writer | {"committed": True},
        "ListTransactions": {"state_filters": ["Ongoing"], "producer_id_filters": [scene.producer]},
        "DescribeTransactions": {"transactional_ids": [name]},
        "DeleteTopics": {"topic_names": [name], "topics": [{"name": name}]},
        "CreatePartitions": {"topics": [{"name": name, "count": 2}]},
        "DeleteRecords": {"topics": [{"name": name, "partitions": [{"partition_index": 0, "offset": -1}]}]},
        "DescribeConfigs": {
            "resources": [
                topic | {"configuration_keys": ["retention.ms"]},
                {"resource_type": 4, "resource_name": "0", "configuration_keys": None},
            ],
            "include_synonyms": True,
        },
        "AlterConfigs": {"resources": [topic | {"configs": settings}]},
        "IncrementalAlterConfigs": {"resources": [topic | {"configs": settings}]},
        "DescribeCluster": {},
        "DescribeLogDirs": {"topics": [{"topic": "t", "partitions": [0]}]},
        "ListPartitionReassignments": {"topics": [{"name": "t", "partition_indexes": [0]}]},
        "DescribeAcls": {},
    }
    return build(kind, version, **fields[kind])


def set_scene(client, log, kind, name):
    """Bring about what the sample of this kind needs, if it is to succeed."""
    log.create_topic(name)
    scene = Scene(name)
    if kind in ("JoinGroup", "SyncGroup", "Heartbeat", "LeaveGroup"):
        joined = client.call(sample_request("JoinGroup", 1, scene))
        scene = scene._replace(member=joined.member_id, generation=joined.generation_id)
        if kind != "SyncGroup":
            client.call(sample_request("SyncGroup", 1, scene))
    elif "Group" in kind or kind in ("OffsetFetch", "OffsetDelete"):
        client.call(sample_request("OffsetCommit", 2, scene))
    elif "Txn" in kind or "Transactions" in kind:
        scene = scene._replace(producer=client.call(sample_request("InitProducerId", 0, scene)).producer_id)
        client.call(sample_request("AddOffsetsToTxn", 0, scene))
    return scene
