"""InitProducerId, and the calls that begin and end a transaction."""

from random import Random

from plait.errors import Error
from plait.log import views
from plait.log.log import Log
from plait.machines.coordinator.commands import Writer
from plait.machines.hosts import Hosts
from plait.server.kafka.calls import Caller, Handlers, coordinator
from plait.wire.batch import NO_PRODUCER
from plait.wire.kafka import group_messages as m
from plait.wire.kafka.apis import Api
from plait.wire.kafka.codes import Code, coordinator_code_of

# Earlier versions know PRODUCER_FENCED by an older code.
_FIRST_FENCED, _FIRST_FENCED_IN_INIT = 2, 4
_NO_EPOCH = -1


class Transactions:
    def __init__(self, log: Log, hosts: Hosts, random: Random) -> None:
        self._log = log
        self._hosts = hosts
        self._random = random
        self.handlers: Handlers = {
            Api.InitProducerId: self._init,
            Api.AddPartitionsToTxn: self._add_partitions,
            Api.AddOffsetsToTxn: self._add_offsets,
            Api.EndTxn: self._end,
        }

    async def _init(self, request: m.InitProducerIdRequest, caller: Caller) -> m.InitProducerIdReply:
        if request.transactional_id is None:
            return m.InitProducerIdReply(Code.NONE, self._random.getrandbits(63), 0)
        if (request.producer_id == NO_PRODUCER) != (request.producer_epoch == _NO_EPOCH):
            return m.InitProducerIdReply(Code.INVALID_REQUEST)
        asker = Writer(request.transactional_id, request.producer_id, request.producer_epoch)
        try:
            service = await coordinator(self._hosts)
            writer = await service.transactions.init(asker, request.transaction_timeout_ms)
        except Error as error:
            return m.InitProducerIdReply(_code(error, caller.version >= _FIRST_FENCED_IN_INIT))
        return m.InitProducerIdReply(Code.NONE, writer.producer, writer.epoch)

    async def _add_partitions(
        self, request: m.AddPartitionsToTxnRequest, caller: Caller
    ) -> m.AddPartitionsToTxnReply:
        writer = Writer(
            request.v3_and_below_transactional_id,
            request.v3_and_below_producer_id,
            request.v3_and_below_producer_epoch,
        )
        topics = request.v3_and_below_topics
        code, refused = Code.OPERATION_NOT_ATTEMPTED, self._unwritable(topics)
        try:
            if refused:  # this server may not have heard of a new topic yet
                await self._log.order.fresh()
                refused = self._unwritable(topics)
            if not refused:
                places = [(topic.name, index) for topic in topics for index in topic.partitions]
                await (await coordinator(self._hosts)).transactions.begin(writer, caller.connection, places)
                code = Code.NONE
        except Error as error:
            code, refused = _code(error, caller.version >= _FIRST_FENCED), {}
        return m.AddPartitionsToTxnReply(
            [
                m.AddedTopic(
                    t.name, [m.AddedPartition(i, refused.get((t.name, i), code)) for i in t.partitions]
                )
                for t in topics
            ]
        )

    async def _add_offsets(self, request: m.AddOffsetsToTxnRequest, caller: Caller) -> m.CodeReply:
        writer = Writer(request.transactional_id, request.producer_id, request.producer_epoch)
        try:
            await (await coordinator(self._hosts)).transactions.begin(writer, caller.connection)
        except Error as error:
            return m.CodeReply(_code(error, caller.version >= _FIRST_FENCED))
        return m.CodeReply()

    async def _end(self, request: m.EndTxnRequest, caller: Caller) -> m.CodeReply:
        writer = Writer(request.transactional_id, request.producer_id, request.producer_epoch)
        try:
            await (await coordinator(self._hosts)).transactions.end(
                writer, caller.connection, commit=request.committed
            )
        except Error as error:
            return m.CodeReply(_code(error, caller.version >= _FIRST_FENCED))
        return m.CodeReply()

    def _unwritable(self, topics: list[m.AddedPartitions]) -> dict[tuple[str, int], Code]:
        return {
            (topic.name, index): Code.UNKNOWN_TOPIC_OR_PARTITION
            for topic in topics
            for index in topic.partitions
            if not 0 <= index < views.identify(self._log.state, topic.name)[1]
        }


def _code(error: Error, knows_fenced: bool) -> Code:
    code = coordinator_code_of(error)
    return Code.INVALID_PRODUCER_EPOCH if code is Code.PRODUCER_FENCED and not knows_fenced else code
