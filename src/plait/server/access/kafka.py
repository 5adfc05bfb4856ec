"""What each of Kafka's calls needs. One that is not listed is for administrators.

Produce, Fetch, Metadata and the listings are answered in part instead, so their handlers ask the permit.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from plait.log.state import State
from plait.server.access.permit import TO_ADMINISTER, TO_WATCH, Forbidden, Need, Permit
from plait.wire.batch import HEADER_BYTES, TRANSACTIONAL, read_header
from plait.wire.kafka.apis import Api
from plait.wire.kafka.codes import Code
from plait.wire.kafka.messages import TOPIC_RESOURCE
from plait.wire.kafka.operations import Operation
from plait.wire.kafka.produce import ProduceRequest
from plait.wire.users import Action, Kind

_FREE = frozenset(
    {
        Api.Metadata,
        Api.FindCoordinator,
        Api.DescribeCluster,
        Api.DescribeAcls,
        Api.ListGroups,
        Api.ListTransactions,
    }
)
_CODES = {
    "topic": Code.TOPIC_AUTHORIZATION_FAILED,
    "group": Code.GROUP_AUTHORIZATION_FAILED,
    "transaction": Code.TRANSACTIONAL_ID_AUTHORIZATION_FAILED,
}


def check(permit: Permit, state: State, api: Api, request: Any) -> None:
    if not (permit.unlimited or api in _FREE):
        permit.check(_needs(state, api, request))


def check_transactional_id(permit: Permit, request: ProduceRequest) -> None:
    """It is the batches that say whether they belong to a transaction. The log checks their topics."""
    if permit.unlimited:
        return
    headers = (read_header(batch.data) for batch in request.batches if len(batch.data) >= HEADER_BYTES)
    if any(header.attributes & TRANSACTIONAL for header in headers):
        if request.transactional_id is None:
            raise Forbidden("the request has transactional batches, but no transactional id", "transaction")
        permit.check([Need("write", "transaction", request.transactional_id)])


def code_of(refusal: Forbidden) -> Code:
    return _CODES.get(refusal.kind, Code.CLUSTER_AUTHORIZATION_FAILED)


def allowed(permit: Permit, possible: frozenset[int], kind: Kind, name: str = "") -> frozenset[int]:
    """Those of Kafka's operations that this user may do to a thing."""

    def need(operation: int) -> Need:
        if operation in (Operation.DESCRIBE, Operation.DESCRIBE_CONFIGS, Operation.IDEMPOTENT_WRITE):
            return Need("see", kind, name)
        if operation == Operation.READ:  # in a group, that is to join it
            return Need("write" if kind == "group" else "read", kind, name)
        return Need("write" if operation in (Operation.WRITE, Operation.CREATE) else "manage", kind, name)

    return frozenset(operation for operation in possible if permit.may(need(operation)))


def _needs(state: State, api: Api, request: Any) -> Iterator[Need]:
    match api:
        case Api.ListOffsets:
            yield from (Need("see", "topic", topic.name) for topic in request.topics)
        case Api.OffsetForLeaderEpoch:
            yield from (Need("see", "topic", topic.topic) for topic in request.topics)
        case Api.CreateTopics:
            yield from _on_topics("write", request.topics)
        case Api.CreatePartitions | Api.DeleteRecords:
            yield from _on_topics("manage", request.topics)
        case Api.DeleteTopics:
            yield from (Need("manage", "topic", name) for name in request.topic_names)
            for named in request.topics:
                topic = state.find(int(named.topic_id, 16))
                yield Need("manage", "topic", named.name or (topic.name if topic else "*"))
        case Api.DescribeConfigs:
            yield from (Need("see", "topic", name) for name in _topics_among(request.resources))
        case Api.AlterConfigs | Api.IncrementalAlterConfigs:  # nothing else can be altered
            yield from (Need("manage", "topic", name) for name in _topics_among(request.resources))
        case Api.JoinGroup | Api.SyncGroup | Api.Heartbeat | Api.LeaveGroup:
            yield Need("write", "group", request.group_id)
        case Api.OffsetCommit | Api.OffsetDelete | Api.TxnOffsetCommit:
            if api is Api.TxnOffsetCommit:
                yield Need("write", "transaction", request.transactional_id)
            yield Need("write", "group", request.group_id)
            yield from _on_topics("read", request.topics)
        case Api.OffsetFetch:
            yield Need("read", "group", request.group_id)
        case Api.DescribeGroups:
            yield from (Need("read", "group", name) for name in request.groups)
        case Api.DeleteGroups:
            yield from (Need("manage", "group", name) for name in request.groups_names)
        case Api.AddOffsetsToTxn:
            yield Need("write", "transaction", request.transactional_id)
            yield Need("write", "group", request.group_id)
        case Api.InitProducerId | Api.EndTxn:
            if request.transactional_id is not None:
                yield Need("write", "transaction", request.transactional_id)
        case Api.AddPartitionsToTxn:
            yield Need("write", "transaction", request.v3_and_below_transactional_id)
            yield from _on_topics("write", request.v3_and_below_topics)
        case Api.DescribeTransactions:
            yield from (Need("read", "transaction", name) for name in request.transactional_ids)
        case Api.DescribeLogDirs | Api.ListPartitionReassignments:
            yield TO_WATCH
        case _:
            yield TO_ADMINISTER


def _on_topics(action: Action, topics: Iterable[Any]) -> Iterator[Need]:
    return (Need(action, "topic", topic.name) for topic in topics)


def _topics_among(resources: Iterable[Any]) -> Iterator[str]:
    return (one.resource_name for one in resources if one.resource_type == TOPIC_RESOURCE)
