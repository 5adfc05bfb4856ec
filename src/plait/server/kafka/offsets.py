"""ListOffsets and OffsetForLeaderEpoch: where in a partition a consumer should go on."""

from collections import Counter

from plait.errors import Error
from plait.log.log import Log, end_of_epoch
from plait.log.queries import Timed
from plait.log.state import Partition
from plait.log.transactions import stable_offset
from plait.log.views import View
from plait.server.kafka.brokers import Brokers, is_fresh
from plait.server.kafka.calls import Caller, Handlers
from plait.wire.kafka import messages as m
from plait.wire.kafka.apis import Api
from plait.wire.kafka.codes import Code, read_code_of

_LATEST, _EARLIEST, _MAX_TIMESTAMP = -1, -2, -3
_STALE = Code.NOT_LEADER_OR_FOLLOWER  # an end that is out of date would make a consumer replay records


class Offsets:
    """A request may name a partition only once, so that it cannot ask for one search many times over."""

    def __init__(self, log: Log, brokers: Brokers) -> None:
        self._log = log
        self._brokers = brokers
        self.handlers: Handlers = {
            Api.ListOffsets: self._list,
            Api.OffsetForLeaderEpoch: self._ends_of_epochs,
        }

    async def _list(self, request: m.ListOffsetsRequest, caller: Caller) -> m.ListOffsetsReply:
        fresh = await is_fresh(self._log)
        asked = Counter((t.name, query.partition_index) for t in request.topics for query in t.partitions)
        reply = m.ListOffsetsReply([])
        for topic in request.topics:
            answers = [
                await self._offset(topic.name, query, fresh, caller, committed=bool(request.isolation_level))
                if asked[topic.name, query.partition_index] == 1
                else m.ListedOffset(query.partition_index, Code.INVALID_REQUEST)
                for query in topic.partitions
            ]
            reply.topics.append(m.ListedOffsets(topic.name, answers))
        return reply

    async def _ends_of_epochs(
        self, request: m.OffsetForLeaderEpochRequest, _: Caller
    ) -> m.OffsetForLeaderEpochReply:
        fresh = await is_fresh(self._log)
        asked = Counter((t.topic, query.partition) for t in request.topics for query in t.partitions)
        reply = m.OffsetForLeaderEpochReply([])
        for topic in request.topics:
            answers = [
                self._end_of_epoch(topic.topic, query, fresh)
                if asked[topic.topic, query.partition] == 1
                else m.EpochEnd(query.partition, Code.INVALID_REQUEST)
                for query in topic.partitions
            ]
            reply.topics.append(m.EpochEnds(topic.topic, answers))
        return reply

    async def _offset(
        self, name: str, query: m.OffsetQuery, fresh: bool, caller: Caller, *, committed: bool
    ) -> m.ListedOffset:
        index, time_ms = query.partition_index, query.timestamp
        partition = self._brokers.led_here(name, index, query.current_leader_epoch) if fresh else _STALE
        if isinstance(partition, Code):
            return m.ListedOffset(index, partition)
        if isinstance(partition, View):
            return await self._offset_in_view(partition, time_ms, caller)
        end = stable_offset(self._log.state, partition) if committed else partition.end.offset
        if time_ms == _LATEST:
            return m.ListedOffset(index, offset=end, leader_epoch=partition.leader_epoch)
        if time_ms == _EARLIEST:  # its epoch is optional, and would cost a read
            return m.ListedOffset(index, offset=partition.start_offset)
        if time_ms < _MAX_TIMESTAMP:
            return m.ListedOffset(index, Code.UNSUPPORTED_VERSION)
        try:
            if time_ms == _MAX_TIMESTAMP:
                record = await self._first_at_highest_time(partition)
            else:
                record = await self._log.archive.first_at_time(partition, time_ms)
        except Error as error:
            return m.ListedOffset(index, read_code_of(error))
        if record is None or (committed and record.offset >= end):
            return m.ListedOffset(index)
        return m.ListedOffset(index, Code.NONE, record.offset, record.timestamp, record.leader_epoch)

    async def _offset_in_view(self, view: View, time_ms: int, caller: Caller) -> m.ListedOffset:
        if time_ms in (_EARLIEST, _LATEST):
            return m.ListedOffset(0, offset=view.start if time_ms == _EARLIEST else view.end)
        if time_ms < 0:
            return m.ListedOffset(0, Code.UNSUPPORTED_VERSION)
        try:
            found = await caller.permit.reader(self._log.ordered).first_at_time(view.topics, time_ms)
        except Error as error:
            return m.ListedOffset(0, read_code_of(error))
        return (
            m.ListedOffset(0, Code.NONE, max(found.position, view.start), found.timestamp)
            if found
            else m.ListedOffset(0)
        )

    async def _first_at_highest_time(self, partition: Partition) -> Timed | None:
        """The first probe finds it, unless the partition's peak was in a record that has been removed."""
        best = None
        low = 0
        probe = high = partition.end.peak_timestamp
        while low <= high:
            if record := await self._log.archive.first_at_time(partition, probe):
                best, low = record, record.timestamp + 1
            else:
                high = probe - 1
            probe = (low + high) // 2
        return best

    def _end_of_epoch(self, name: str, query: m.EpochQuery, fresh: bool) -> m.EpochEnd:
        index, epoch = query.partition, query.leader_epoch
        partition = self._brokers.led_here(name, index, query.current_leader_epoch) if fresh else _STALE
        if isinstance(partition, Code):
            return m.EpochEnd(index, partition)
        if isinstance(partition, View) or not 0 <= epoch <= partition.leader_epoch:
            return m.EpochEnd(index)
        return m.EpochEnd(index, Code.NONE, epoch, end_of_epoch(partition, epoch))
