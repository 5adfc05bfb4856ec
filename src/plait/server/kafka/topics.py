"""Metadata, CreateTopics and DeleteTopics."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from plait.errors import Error, Invalid, OutcomeUnknown, TooLarge, Unavailable
from plait.log import views
from plait.log.catalog import MAX_PARTITIONS
from plait.log.log import Log
from plait.log.state import Topic
from plait.server.kafka.brokers import Brokers
from plait.server.kafka.calls import Caller, Handlers
from plait.server.kafka.topic_settings import retention_of
from plait.wire.kafka import messages as m
from plait.wire.kafka.apis import Api
from plait.wire.kafka.codes import Code, Refusal, code_of, message_of
from plait.wire.kafka.fetch import NO_EPOCH
from plait.wire.topics import check_partition_count, check_topic_name

_DEFAULT = -1  # for a number of partitions or replicas


class Topics:
    def __init__(self, log: Log, brokers: Brokers) -> None:
        self._log = log
        self._state = log.state
        self._brokers = brokers
        self.handlers: Handlers = {
            Api.Metadata: self._metadata_reply,
            Api.CreateTopics: self._create_topics,
            Api.DeleteTopics: self._delete_topics,
        }

    async def _metadata_reply(self, request: m.MetadataRequest, caller: Caller) -> m.MetadataReply:
        topics = await self._describe_all(request)
        controller = self._brokers.this(caller.connection).node_id  # any server can change topics
        return m.MetadataReply(
            self._brokers.all(caller.connection), self._state.cluster_id, controller, topics
        )

    async def _describe_all(self, request: m.MetadataRequest) -> list[m.TopicMetadata]:
        """Views are listed only by name: a pattern would match them too, and get each record twice."""
        if request.topics is None:
            return [self._metadata(topic) for topic in self._state.visible_topics()]
        # A topic is described once, however often and in whichever way it is named.
        asked = dict.fromkeys(map(self._name_or_unknown_id, request.topics))
        return [
            await self._describe(name, create=request.allow_auto_topic_creation)
            if isinstance(name, str)
            else m.TopicMetadata(Code.UNKNOWN_TOPIC_ID, "", name.topic_id)
            for name in asked
        ]

    async def _create_topics(self, request: m.CreateTopicsRequest, _: Caller) -> m.CreateTopicsReply:
        mentions = Counter(new.name for new in request.topics)
        reply = m.CreateTopicsReply([])
        for name, new in {new.name: new for new in request.topics}.items():
            with _result_for(name, reply.topics):
                if mentions[name] > 1:
                    raise Refusal(Code.INVALID_REQUEST, "the request names this topic more than once")
                await self._create(new, validate_only=request.validate_only)
        return reply

    async def _delete_topics(self, request: m.DeleteTopicsRequest, _: Caller) -> m.DeleteTopicsReply:
        reply = m.DeleteTopicsReply([])
        for name in dict.fromkeys(request.topic_names):
            with _result_for(name, reply.responses):
                await self._log.delete_topic(self._state.topic(name).id)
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
            with _invalid_as(Code.INVALID_TOPIC):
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

    async def _create(self, new: m.NewTopic, *, validate_only: bool) -> None:
        with _invalid_as(Code.INVALID_TOPIC):
            check_topic_name(new.name)
        if new.name in self._state.topics:
            raise Refusal(Code.TOPIC_ALREADY_EXISTS, f"topic {new.name!r} already exists")
        if new.assignments:
            raise Refusal(
                Code.INVALID_REPLICA_ASSIGNMENT, "Plait places partitions by itself; give only their number"
            )
        copies = self._brokers.replication_factor
        if new.replication_factor not in (_DEFAULT, *range(1, copies + 1)):  # more than asked does no harm
            raise Refusal(
                Code.INVALID_REPLICATION_FACTOR,
                f"the replication factor of this log is {copies}, and cannot be {new.replication_factor}",
            )
        retention = retention_of(new.configs, copies)
        partitions = 1 if new.num_partitions == _DEFAULT else new.num_partitions
        with _invalid_as(Code.INVALID_PARTITIONS):
            check_partition_count(partitions)
            if not validate_only:
                await self._log.create_topic(new.name, partitions, retention)
            elif len(self._state.partitions) + partitions > MAX_PARTITIONS:
                raise TooLarge(f"the log may have at most {MAX_PARTITIONS} partitions in all")


@contextmanager
def _invalid_as(code: Code) -> Iterator[None]:
    """Kafka has a code for each kind of invalid argument, where Plait has one error."""
    try:
        yield
    except Invalid as error:
        raise Refusal(code, str(error)) from None


@contextmanager
def _result_for(name: str, results: list[m.TopicResult]) -> Iterator[None]:
    try:
        yield
    except (Error, Refusal) as error:
        results.append(m.TopicResult(name, code_of(error), message_of(error)))
    else:
        results.append(m.TopicResult(name))
