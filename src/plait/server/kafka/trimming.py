"""DeleteRecords."""

from plait.errors import Error
from plait.log.log import Log
from plait.log.state import Partition
from plait.log.views import View
from plait.server.kafka.brokers import Brokers, is_fresh
from plait.server.kafka.calls import Caller, Handlers
from plait.server.kafka.topic_settings import POLICY, settings_of
from plait.wire.kafka import admin_messages as m
from plait.wire.kafka.apis import Api
from plait.wire.kafka.codes import Code, read_code_of
from plait.wire.kafka.fetch import NO_EPOCH

_TO_THE_END = -1
_ASK_AGAIN = Code.NOT_LEADER_OR_FOLLOWER


class Trimming:
    def __init__(self, log: Log, brokers: Brokers) -> None:
        self._log = log
        self._brokers = brokers
        self.handlers: Handlers = {Api.DeleteRecords: self._delete_records}

    async def _delete_records(self, request: m.DeleteRecordsRequest, _: Caller) -> m.DeleteRecordsReply:
        fresh = await is_fresh(self._log)
        asked: dict[str, dict[int, int]] = {}
        for topic in request.topics:
            asked.setdefault(topic.name, {}).update((p.partition_index, p.offset) for p in topic.partitions)
        return m.DeleteRecordsReply(
            [m.TrimmedTopic(name, await self._trim(name, offsets, fresh)) for name, offsets in asked.items()]
        )

    async def _trim(self, name: str, offsets: dict[int, int], fresh: bool) -> list[m.TrimmedPartition]:
        """One cut trims all of a topic's partitions."""
        topic = self._log.state.find(name)
        may_delete = topic is not None and settings_of(topic).get(POLICY) != "compact"
        results, starts = [], {}
        for index, offset in offsets.items():
            found = self._brokers.led_here(name, index, NO_EPOCH) if fresh else _ASK_AGAIN
            start = _new_start(found, offset, may_delete=may_delete)
            if isinstance(start, Code):
                results.append(m.TrimmedPartition(index, start))
            else:
                starts[index] = start
        if topic is None or not starts:
            return results
        failure = _ASK_AGAIN  # for one that has moved meanwhile
        try:
            await self._log.trim_to_offsets(topic, starts)
        except Error as error:
            failure = read_code_of(error)
        for index, wanted in starts.items():
            start = topic.partitions[index].start_offset
            done = start >= wanted
            results.append(m.TrimmedPartition(index, Code.NONE if done else failure, start if done else -1))
        return results


def _new_start(found: Partition | View | Code, offset: int, *, may_delete: bool) -> int | Code:
    if isinstance(found, Code):
        return found
    if isinstance(found, View):
        return Code.TOPIC_AUTHORIZATION_FAILED
    if not may_delete:
        return Code.POLICY_VIOLATION
    if offset == _TO_THE_END:
        return found.end.offset
    return offset if 0 <= offset <= found.end.offset else Code.OFFSET_OUT_OF_RANGE
