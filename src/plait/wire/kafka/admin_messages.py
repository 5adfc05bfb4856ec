"""Kafka's calls for administrators, in the manner of `messages`."""

from msgspec import Struct

from plait.wire.kafka.messages import DescribedSetting, Reply, Request, Setting
from plait.wire.kafka.operations import Operations


class PlainReply(Reply):
    error_code: int = 0
    error_message: str | None = None


# DescribeConfigs, AlterConfigs and IncrementalAlterConfigs


class Resource(Struct):
    resource_type: int
    resource_name: str


class Enquiry(Resource):
    configuration_keys: list[str] | None  # none is all


class DescribeConfigsRequest(Request):
    resources: list[Enquiry]
    include_synonyms: bool = False


class Replacement(Resource):
    configs: list[Setting]


class AlterConfigsRequest(Request):
    resources: list[Replacement]
    validate_only: bool


class Edit(Setting):
    config_operation: int


class Amendment(Resource):
    configs: list[Edit]


class IncrementalAlterConfigsRequest(Request):
    resources: list[Amendment]
    validate_only: bool


class ResourceResult(Reply):
    resource_type: int
    resource_name: str
    error_code: int = 0
    error_message: str | None = None
    configs: list[DescribedSetting] = []


class DescribeConfigsReply(Reply):
    results: list[ResourceResult]


class AlterConfigsReply(Reply):
    responses: list[ResourceResult]


# DeleteRecords


class PartitionStart(Struct):
    partition_index: int
    offset: int


class TopicStarts(Struct):
    name: str
    partitions: list[PartitionStart]


class DeleteRecordsRequest(Request):
    topics: list[TopicStarts]


class TrimmedPartition(Reply):
    partition_index: int
    error_code: int
    low_watermark: int = -1


class TrimmedTopic(Reply):
    name: str
    partitions: list[TrimmedPartition]


class DeleteRecordsReply(Reply):
    topics: list[TrimmedTopic]


# DescribeCluster, DescribeLogDirs, ListPartitionReassignments and DescribeAcls


class DescribeClusterRequest(Request):
    include_cluster_authorized_operations: bool
    endpoint_type: int = 1


class ClusterBroker(Reply):
    broker_id: int
    host: str
    port: int
    rack: None = None
    is_fenced: bool = False


class DescribeClusterReply(PlainReply):
    cluster_id: str = ""
    controller_id: int = -1
    brokers: list[ClusterBroker] = []
    authorized_operations: Operations = None


class NamedPartitions(Struct):
    topic: str
    partitions: list[int]


class DescribeLogDirsRequest(Request):
    topics: list[NamedPartitions] | None  # None is all


class PartitionSize(Reply):
    partition_index: int
    partition_size: int
    offset_lag: int = 0
    is_future_key: bool = False


class TopicSizes(Reply):
    name: str
    partitions: list[PartitionSize]


class LogDir(Reply):
    log_dir: str
    topics: list[TopicSizes]
    total_bytes: int
    usable_bytes: int
    error_code: int = 0


class DescribeLogDirsReply(Reply):
    results: list[LogDir]


class ListPartitionReassignmentsRequest(Request):
    pass


class DescribeAclsRequest(Request):
    pass


# ListTransactions and DescribeTransactions


class ListTransactionsRequest(Request):
    state_filters: list[str]
    producer_id_filters: list[int]


class DescribeTransactionsRequest(Request):
    transactional_ids: list[str]


class TransactionTopic(Reply):
    topic: str
    partitions: list[int]


class TransactionState(Reply):
    transactional_id: str
    error_code: int
    transaction_state: str = ""
    transaction_timeout_ms: int = 0
    producer_id: int = -1
    producer_epoch: int = -1
    transaction_start_time_ms: int = -1
    topics: list[TransactionTopic] = []


class ListTransactionsReply(Reply):
    error_code: int = 0
    unknown_state_filters: list[str] = []
    transaction_states: list[TransactionState] = []


class DescribeTransactionsReply(Reply):
    transaction_states: list[TransactionState]
