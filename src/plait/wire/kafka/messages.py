"""Kafka's other calls, with the fields that Plait uses, under the names that kafka-python gives them.

A default in a request stands for the versions that lack the field. Topic ids are 32 hexadecimal digits.
"""

from collections.abc import Sequence
from typing import ClassVar

from msgspec import Struct

from plait.wire.kafka.operations import Operations

NO_TOPIC_ID = "0" * 32
TOPIC_RESOURCE, BROKER_RESOURCE = 2, 4  # what settings may belong to


class Request(Struct):
    """Each is named as in Kafka's schemas."""


class Reply(Struct, gc=False):
    """A reply or a part of one. A reply may leave out fields; a part has all those of the served versions."""

    tags: ClassVar[None] = None  # kafka-python's encoder looks for these
    unknown_tags: ClassVar[None] = None


# ApiVersions


class ApiVersionsRequest(Request):
    pass


class ApiRange(Reply):
    api_key: int
    min_version: int
    max_version: int


class ApiVersionsReply(Reply):
    error_code: int
    api_keys: list[ApiRange]


# SaslHandshake and SaslAuthenticate


class SaslHandshakeRequest(Request):
    mechanism: str


class SaslHandshakeReply(Reply):
    error_code: int
    mechanisms: list[str]


class SaslAuthenticateRequest(Request):
    auth_bytes: bytes


class SaslAuthenticateReply(Reply):
    auth_bytes: bytes
    error_code: int = 0
    error_message: str | None = None


# Metadata


class NamedTopic(Struct, frozen=True):
    name: str | None
    topic_id: str = NO_TOPIC_ID


class MetadataRequest(Request):
    topics: list[NamedTopic] | None  # None is all
    allow_auto_topic_creation: bool = True
    include_cluster_authorized_operations: bool = False
    include_topic_authorized_operations: bool = False


class Broker(Reply):
    node_id: int
    host: str
    port: int
    rack: None = None


class PartitionMetadata(Reply):
    partition_index: int
    leader_id: int
    leader_epoch: int
    replica_nodes: Sequence[int]
    isr_nodes: Sequence[int]
    offline_replicas: Sequence[int] = ()
    error_code: int = 0


class TopicMetadata(Reply):
    error_code: int
    name: str | None
    topic_id: str = NO_TOPIC_ID
    partitions: list[PartitionMetadata] = []
    is_internal: bool = False
    authorized_operations: Operations = None


class MetadataReply(Reply):
    brokers: list[Broker]
    cluster_id: str
    controller_id: int
    topics: list[TopicMetadata]
    authorized_operations: Operations = None


# ListOffsets


class OffsetQuery(Struct):
    partition_index: int
    timestamp: int
    current_leader_epoch: int = -1


class OffsetQueries(Struct):
    name: str
    partitions: list[OffsetQuery]


class ListOffsetsRequest(Request):
    topics: list[OffsetQueries]
    isolation_level: int = 0


class ListedOffset(Reply):
    partition_index: int
    error_code: int = 0
    offset: int = -1
    timestamp: int = -1
    leader_epoch: int = -1


class ListedOffsets(Reply):
    name: str
    partitions: list[ListedOffset]


class ListOffsetsReply(Reply):
    topics: list[ListedOffsets]


# OffsetForLeaderEpoch


class EpochQuery(Struct):
    partition: int
    current_leader_epoch: int
    leader_epoch: int


class EpochQueries(Struct):
    topic: str
    partitions: list[EpochQuery]


class OffsetForLeaderEpochRequest(Request):
    topics: list[EpochQueries]


class EpochEnd(Reply):
    partition: int
    error_code: int = 0
    leader_epoch: int = -1
    end_offset: int = -1


class EpochEnds(Reply):
    topic: str
    partitions: list[EpochEnd]


class OffsetForLeaderEpochReply(Reply):
    topics: list[EpochEnds]


# CreateTopics, CreatePartitions and DeleteTopics


class Assignment(Struct):
    broker_ids: list[int]
    partition_index: int = -1  # given only for a new topic


class Setting(Struct):
    name: str
    value: str | None


class Synonym(Reply):
    name: str
    value: str
    source: int


class DescribedSetting(Reply):
    name: str
    value: str
    config_type: int
    config_source: int
    is_default: bool
    read_only: bool
    synonyms: Sequence[Synonym] = ()
    is_sensitive: bool = False
    documentation: None = None


class NewTopic(Struct):
    name: str
    num_partitions: int
    replication_factor: int
    assignments: list[Assignment]
    configs: list[Setting]


class CreateTopicsRequest(Request):
    topics: list[NewTopic]
    validate_only: bool = False


class Growth(Struct):
    name: str
    count: int
    assignments: list[Assignment] | None


class CreatePartitionsRequest(Request):
    topics: list[Growth]
    validate_only: bool


class DeleteTopicsRequest(Request):
    topic_names: list[str] = []
    topics: list[NamedTopic] = []


class TopicResult(Reply):
    name: str | None
    topic_id: str = NO_TOPIC_ID
    error_code: int = 0
    error_message: str | None = None
    num_partitions: int = -1
    replication_factor: int = -1
    configs: list[DescribedSetting] | None = None
    topic_config_error_code: int = 0


class CreateTopicsReply(Reply):
    topics: list[TopicResult]


class CreatePartitionsReply(Reply):
    results: list[TopicResult]


class DeleteTopicsReply(Reply):
    responses: list[TopicResult]
