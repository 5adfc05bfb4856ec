"""Kafka's calls to a coordinator, in the manner of `messages`."""

from msgspec import Struct

from plait.wire.kafka.messages import Reply, Request
from plait.wire.kafka.operations import Operations


class CodeReply(Reply):
    error_code: int = 0


class PartitionCode(Reply):
    partition_index: int
    error_code: int


class TopicCodes(Reply):
    name: str
    partitions: list[PartitionCode]


class CodesReply(Reply):
    topics: list[TopicCodes]


# FindCoordinator


class FindCoordinatorRequest(Request):
    key_type: int = 0
    coordinator_keys: list[str] | None = None


class Coordinator(Reply):
    key: str
    node_id: int = -1
    host: str = ""
    port: int = -1
    error_code: int = 0
    error_message: str | None = None


class FindCoordinatorReply(Reply):
    node_id: int
    host: str
    port: int
    error_code: int
    error_message: str | None
    coordinators: list[Coordinator]


# JoinGroup, SyncGroup, Heartbeat and LeaveGroup


class Protocol(Struct):
    name: str
    metadata: bytes


class JoinGroupRequest(Request):
    group_id: str
    session_timeout_ms: int
    member_id: str
    protocol_type: str
    protocols: list[Protocol]
    rebalance_timeout_ms: int | None = None
    group_instance_id: str | None = None


class JoinedMember(Reply):
    member_id: str
    group_instance_id: str | None
    metadata: bytes


class JoinGroupReply(Reply):
    error_code: int
    member_id: str
    generation_id: int = -1
    protocol_type: str | None = None
    protocol_name: str = ""
    leader: str = ""
    skip_assignment: bool = False
    members: list[JoinedMember] = []


class Assignment(Struct):
    member_id: str
    assignment: bytes


class SyncGroupRequest(Request):
    group_id: str
    generation_id: int
    member_id: str
    assignments: list[Assignment]
    protocol_type: str | None = None
    protocol_name: str | None = None
    group_instance_id: str | None = None


class SyncGroupReply(Reply):
    error_code: int
    assignment: bytes = b""
    protocol_type: str | None = None
    protocol_name: str | None = None


class HeartbeatRequest(Request):
    group_id: str
    generation_id: int
    member_id: str
    group_instance_id: str | None = None


class Leaver(Struct):
    member_id: str
    group_instance_id: str | None = None


class LeaveGroupRequest(Request):
    group_id: str
    member_id: str | None = None
    members: list[Leaver] = []


class Left(Reply):
    member_id: str
    group_instance_id: str | None
    error_code: int


class LeaveGroupReply(Reply):
    error_code: int
    members: list[Left] = []


# OffsetCommit, TxnOffsetCommit, OffsetFetch and OffsetDelete


class NewOffset(Struct):
    partition_index: int
    committed_offset: int
    committed_metadata: str | None
    committed_leader_epoch: int = -1


class NewOffsets(Struct):
    name: str
    partitions: list[NewOffset]


class OffsetCommitRequest(Request):
    group_id: str
    topics: list[NewOffsets]
    generation_id_or_member_epoch: int = -1
    member_id: str = ""
    group_instance_id: str | None = None


class TxnOffsetCommitRequest(Request):
    transactional_id: str
    group_id: str
    producer_id: int
    producer_epoch: int
    topics: list[NewOffsets]
    generation_id: int = -1
    member_id: str = ""
    group_instance_id: str | None = None


class TopicPartitions(Struct):
    name: str
    partition_indexes: list[int]


class OffsetFetchRequest(Request):
    group_id: str
    topics: list[TopicPartitions] | None  # None is all that have a committed offset
    require_stable: bool = False


class CommittedOffset(Reply):
    partition_index: int
    committed_offset: int = -1
    committed_leader_epoch: int = -1
    metadata: str = ""
    error_code: int = 0


class CommittedOffsets(Reply):
    name: str
    partitions: list[CommittedOffset]


class OffsetFetchReply(Reply):
    topics: list[CommittedOffsets]
    error_code: int = 0


class PartitionIndex(Struct):
    partition_index: int


class DeletedOffsets(Struct):
    name: str
    partitions: list[PartitionIndex]


class OffsetDeleteRequest(Request):
    group_id: str
    topics: list[DeletedOffsets]


class OffsetDeleteReply(Reply):
    error_code: int
    topics: list[TopicCodes] = []


# ListGroups, DescribeGroups and DeleteGroups


class ListGroupsRequest(Request):
    states_filter: list[str] = []
    types_filter: list[str] = []


class ListedGroup(Reply):
    group_id: str
    protocol_type: str
    group_state: str
    group_type: str = "classic"


class ListGroupsReply(Reply):
    error_code: int = 0
    groups: list[ListedGroup] = []


class DescribeGroupsRequest(Request):
    groups: list[str]
    include_authorized_operations: bool = False


class DescribedMember(Reply):
    member_id: str
    group_instance_id: str | None
    client_id: str
    client_host: str
    member_metadata: bytes
    member_assignment: bytes


class DescribedGroup(Reply):
    group_id: str
    error_code: int = 0
    group_state: str = "Dead"
    protocol_type: str = ""
    protocol_data: str = ""
    members: list[DescribedMember] = []
    authorized_operations: Operations = None


class DescribeGroupsReply(Reply):
    groups: list[DescribedGroup]


class DeleteGroupsRequest(Request):
    groups_names: list[str]


class DeletedGroup(Reply):
    group_id: str
    error_code: int


class DeleteGroupsReply(Reply):
    results: list[DeletedGroup]


# InitProducerId, AddPartitionsToTxn, AddOffsetsToTxn and EndTxn


class InitProducerIdRequest(Request):
    transactional_id: str | None
    transaction_timeout_ms: int
    producer_id: int = -1
    producer_epoch: int = -1


class InitProducerIdReply(Reply):
    error_code: int = 0
    producer_id: int = -1
    producer_epoch: int = -1


class AddedPartitions(Struct):
    name: str
    partitions: list[int]


class AddPartitionsToTxnRequest(Request):
    v3_and_below_transactional_id: str
    v3_and_below_producer_id: int
    v3_and_below_producer_epoch: int
    v3_and_below_topics: list[AddedPartitions]


class AddedPartition(Reply):
    partition_index: int
    partition_error_code: int


class AddedTopic(Reply):
    name: str
    results_by_partition: list[AddedPartition]


class AddPartitionsToTxnReply(Reply):
    results_by_topic_v3_and_below: list[AddedTopic]


class AddOffsetsToTxnRequest(Request):
    transactional_id: str
    group_id: str
    producer_id: int
    producer_epoch: int


class EndTxnRequest(Request):
    transactional_id: str
    producer_id: int
    producer_epoch: int
    committed: bool
