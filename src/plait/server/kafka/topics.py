"""Metadata, CreateTopics, CreatePartitions and DeleteTopics."""

from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from plait.errors import Error, OutcomeUnknown, TooLarge, Unavailable
from plait.log import views
from plait.log.log import Log
from plait.log.state import Topic
from plait.server.access import kafka as access
from plait.server.access.permit import Need, Permit
from plait.server.kafka.brokers import Brokers
from plait.server.kafka.calls import Caller, Handlers
from plait.server.kafka.configs import changeable, described
from plait.server.kafka.topic_settings import checked, retention_of
from plait.wire.kafka import messages as m
from plait.wire.kafka import operations
from plait.wire.kafka.apis import Api
from plait.wire.kafka.codes import Code, Refusal, code_of, invalid_as, noting_failure
from plait.wire.kafka.fetch import NO_EPOCH
from plait.wire.topics import check_partition_count, check_topic_name

_DEFAULT = -1  # for a number of partitions or replicas
_FIRST_WITH_NULL_NAMES = 12

_Asked = TypeVar("_Asked", m.NewTopic, m.Growth)


class Topics:
    def __init__(self, log: Log, brokers: Brokers) -> None:
        self._log = log
        self._state = log.state
        self._brokers = brokers
        self.handlers: Handlers = {
            Api.Metadata: self._metadata_reply,
            Api.CreateTopics: self._create_topics,
            Api.CreatePartitions: self._create_partitions,
            Api.DeleteTopics: self._delete_topics,
        }

    async def _metadata_reply(self, request: m.MetadataRequest, caller: Caller) -> m.MetadataReply:
        topics = await self._describe_all(request, permit := caller.permit)
        controller = self._brokers.this(caller.connection).node_id  # any server can change topics
        for topic in topics if caller.version < _FIRST_WITH_NULL_NAMES else ():
            topic.name = topic.name or ""
        for topic in topics if request.include_topic_authorized_operations else ():
            if topic.name and not topic.error_code:
                possible = operations.ON_VIEW if views.is_view(topic.name) else operations.ON_TOPIC
                topic.authorized_operations = access.allowed(permit, possible, "topic", topic.name)
        allowed = None
        if request.include_cluster_authorized_operations:
            allowed = access.allowed(permit, operations.ON_CLUSTER, "cluster")
        return m.MetadataReply(
            self._brokers.all(caller.connection), self._state.cluster_id, controller, topics, allowed
        )

    async def _describe_all(self, request: m.MetadataRequest, permit: Permit) -> list[m.TopicMetadata]:
        """Views are listed only by name: a pattern would match them too, and get each record twice."""
        if request.topics is None:
            return [
                self._metadata(t) for t in self._state.visible_topics() if permit.may_see("topic", t.name)
            ]
        described: dict[str | m.NamedTopic, m.TopicMetadata] = {}  # once, however often and in whichever way
        for named in request.topics:
            name = self._name_or_unknown_id(named)
            if not isinstance(name, str):
                described[name] = m.TopicMetadata(Code.UNKNOWN_TOPIC_ID, None, name.topic_id)
            elif not permit.may_see("topic", name):
                described[named] = m.TopicMetadata(
                    Code.TOPIC_AUTHORIZATION_FAILED, named.name, named.topic_id
                )
            elif name not in described:
                create = request.allow_auto_topic_creation and permit.may(Need("write", "topic", name))
                described[name] = await self._describe(name, create=create)
        return list(described.values())

    async def _create_topics(self, request: m.CreateTopicsRequest, _: Caller) -> m.CreateTopicsReply:
        create = partial(self._create, validate_only=request.validate_only)
        return m.CreateTopicsReply(await _for_each(request.topics, create))

    async def _create_partitions(
        self, request: m.CreatePartitionsRequest, _: Caller
    ) -> m.CreatePartitionsReply:
        grow = partial(self._grow, validate_only=request.validate_only)
        return m.CreatePartitionsReply(await _for_each(request.topics, grow))

    async def _delete_topics(self, request: m.DeleteTopicsRequest, _: Caller) -> m.DeleteTopicsReply:
        reply = m.DeleteTopicsReply([])
        for named in dict.fromkeys([*map(m.NamedTopic, request.topic_names), *request.topics]):
            reply.responses.append(result := m.TopicResult(named.name, named.topic_id))
            with noting_failure(result):
                if named.name and named.topic_id != m.NO_TOPIC_ID:
                    raise Refusal(Code.INVALID_REQUEST, "give a topic's name or its id, not both")
                if not isinstance(name := self._name_or_unknown_id(named), str):
                    raise Refusal(Code.UNKNOWN_TOPIC_ID, "there is no topic with this id")
                topic = changeable(self._state, name)
                result.name, result.topic_id = name, f"{topic.id:032x}"
                await self._log.delete_topic(topic.id)
        return reply

    def _name_or_unknown_id(self, named: m.NamedTopic) -> str | m.NamedTopic:
        if named.name or named.topic_id == m.NO_TOPIC_ID:
            return named.name or ""
        topic = self._state.find(topic_id := int(named.topic_id, 16))
        return topic.name if topic else views.name_of(self._state, topic_id) or named

    async def _describe(self, name: str, *, create: bool) -> m.TopicMetadata:
        if view := views.find(self._state, name):
            leader = self._brokers.leader_of(view)
            partition = m.PartitionMetadata(0, leader, NO_EPOCH, [leader], [leader])
            return m.TopicMetadata(Code.NONE, name, f"{view.id:032x}", [partition])
        if views.is_view(name):
            return m.TopicMetadata(Code.UNKNOWN_TOPIC_OR_PARTITION, name)
        try:
            with invalid_as(Code.INVALID_TOPIC):
                check_topic_name(name)
            return self._metadata(await self._log.ensure_topic(name) if create else self._state.topic(name))
        except (Unavailable, OutcomeUnknown):
            return m.TopicMetadata(Code.LEADER_NOT_AVAILABLE, name)  # the one that clients retry here
        except TooLarge:
            return m.TopicMetadata(Code.INVALID_PARTITIONS, name)
        except (Error, Refusal) as error:
            return m.TopicMetadata(code_of(error), name)

    def _metadata(self, topic: Topic) -> m.TopicMetadata:
        partitions = []
        for index, partition in enumerate(topic.partitions):
            replicas = self._brokers.replicas(partition)
            leader, code = (replicas[0], Code.NONE) if replicas else (-1, Code.LEADER_NOT_AVAILABLE)
            partitions.append(
                m.PartitionMetadata(index, leader, partition.leader_epoch, replicas, replicas, (), code)
            )
        return m.TopicMetadata(Code.NONE, topic.name, f"{topic.id:032x}", partitions)

    async def _create(self, new: m.NewTopic, result: m.TopicResult, *, validate_only: bool) -> None:
        with invalid_as(Code.INVALID_TOPIC):
            check_topic_name(new.name)
        if new.name in self._state.topics:
            raise Refusal(Code.TOPIC_ALREADY_EXISTS, f"topic {new.name!r} already exists")
        copies = self._brokers.replication_factor
        if new.replication_factor not in (_DEFAULT, *range(1, copies + 1)):  # more than asked does no harm
            raise Refusal(
                Code.INVALID_REPLICATION_FACTOR,
                f"the replication factor of this log is {copies}, and cannot be {new.replication_factor}",
            )
        settings = checked(((setting.name, setting.value) for setting in new.configs), copies)
        count = self._partitions_of(new)
        with invalid_as(Code.INVALID_PARTITIONS):
            check_partition_count(count)
            self._log.check_room(count)
            if not validate_only:
                topic = await self._log.create_topic(
                    new.name, count, retention_of(settings), settings=settings
                )
                result.topic_id = f"{topic.id:032x}"
        result.num_partitions, result.replication_factor, result.configs = count, copies, described(settings)

    async def _grow(self, growth: m.Growth, _: m.TopicResult, *, validate_only: bool) -> None:
        topic = changeable(self._state, growth.name)
        if growth.count == len(topic.partitions):
            raise Refusal(Code.INVALID_PARTITIONS, f"the topic already has {growth.count} partition(s)")
        with invalid_as(Code.INVALID_PARTITIONS):
            self._log.check_growth(topic, growth.count)
            if growth.assignments:
                self._check_assignments(growth.assignments, growth.count - len(topic.partitions))
            if not validate_only:
                await self._log.grow_topic(topic, growth.count)

    def _partitions_of(self, new: m.NewTopic) -> int:
        if not new.assignments:
            return 1 if new.num_partitions == _DEFAULT else new.num_partitions
        if (new.num_partitions, new.replication_factor) != (_DEFAULT, _DEFAULT):
            raise Refusal(Code.INVALID_REQUEST, "give assignments, or numbers of partitions and replicas")
        count = len(new.assignments)
        if {given.partition_index for given in new.assignments} != set(range(count)):
            raise Refusal(Code.INVALID_REPLICA_ASSIGNMENT, "partitions must be numbered 0, 1, 2 and so on")
        self._check_assignments(new.assignments, count)
        return count

    def _check_assignments(self, assignments: list[m.Assignment], count: int) -> None:
        """Plait places partitions by itself, so they hold only where every server has every partition."""
        code, brokers = Code.INVALID_REPLICA_ASSIGNMENT, self._brokers.ids()
        if len(brokers) > self._brokers.replication_factor:
            raise Refusal(code, "Plait places partitions by itself; give only their number")
        if len(assignments) != count:
            raise Refusal(code, f"there are {len(assignments)} assignment(s) for {count} new partition(s)")
        for named in (given.broker_ids for given in assignments):
            if not named or len(brokers.intersection(named)) < len(named):
                raise Refusal(code, f"each partition needs different brokers out of {sorted(brokers)}")


async def _for_each(
    asked: list[_Asked], serve: Callable[[_Asked, m.TopicResult], Awaitable[None]]
) -> list[m.TopicResult]:
    mentions = Counter(one.name for one in asked)
    results = []
    for name, one in {one.name: one for one in asked}.items():
        results.append(result := m.TopicResult(name))
        with noting_failure(result):
            if mentions[name] > 1:
                raise Refusal(Code.INVALID_REQUEST, "the request names this topic more than once")
            await serve(one, result)
    return results
