"""The front for Plait's own calls."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from plait.errors import Error, Invalid
from plait.log.log import Log, Outcome
from plait.log.state import Shard, Topic
from plait.log.watchers import EVERYTHING
from plait.server.connection import Connection
from plait.wire import messages as m
from plait.wire import native
from plait.wire.topics import check_topic_name

MAX_WAIT_MS = 60_000
PAGE_ROOM_BYTES = 4 << 20  # a page, and its copy in the reply


class NativeFront:
    def __init__(self, log: Log, address: Callable[[], str]) -> None:
        self._log = log
        self._state = log.state
        self._address = address

    def handle(self, connection: Connection, version: int, correlation: int, frame: memoryview) -> None:
        def reply(answer: object) -> None:
            connection.send((native.encode_reply(correlation, answer),))

        try:
            request = native.decode_request(version, frame)
            if isinstance(request, m.Append):
                connection.append(frame, request.batches, lambda outcomes: reply(self._appended(outcomes)))
            else:
                connection.call(frame, partial(self._serve, connection, request, reply), exclusive=False)
        except Error as refusal:
            reply(refusal)

    def _appended(self, outcomes: list[Outcome]) -> m.Appended:
        results: list[m.Stored | m.Failure] = [
            m.Failure.of(outcome)
            if isinstance(outcome, Error)
            else m.Stored(outcome.position, outcome.offset, outcome.shard)
            for outcome in outcomes
        ]
        return m.Appended(results, self._state.head.tail, self._state.layout)

    async def _serve(
        self, connection: Connection, request: m.Request[Any], reply: Callable[[object], None]
    ) -> None:
        ordered = self._log.ordered
        try:
            match request:
                case m.Read():
                    if await self._wait_for_news(request):
                        async with connection.room_to_reply(PAGE_ROOM_BYTES):
                            reply(await ordered.page(request.topics, request.cursor))
                    else:
                        reply(ordered.caught_up(request.cursor))
                case m.RecordAt():
                    async with connection.room_to_reply(PAGE_ROOM_BYTES):
                        reply(await ordered.record_at(request.position))
                case _:
                    reply(await self._answer(request))
        except Error as refusal:
            reply(refusal)

    async def _wait_for_news(self, request: m.Read) -> bool:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + min(request.wait_ms, MAX_WAIT_MS) / 1000
        while not self._log.ordered.has_news(request.topics, request.cursor):
            if (seconds := deadline - loop.time()) <= 0:
                return False
            await self._log.watchers.wait(request.topics or (EVERYTHING,), seconds)
        return True

    async def _answer(self, request: m.Request[Any]) -> object:
        log, state = self._log, self._state
        match request:
            case m.Seek():
                return await self._seek(request)
            case m.Tail():
                return state.head.tail
            case m.DescribeTopics(name=str(name)):
                check_topic_name(name)
                topic = await log.ensure_topic(name) if request.create else state.topic(name)
                return m.Topics([_topic_info(topic)], state.head.tail, state.layout)
            case m.DescribeTopics():
                topics = [_topic_info(state.topics[name]) for name in sorted(state.topics)]
                return m.Topics(topics, state.head.tail, state.layout)
            case m.CreateTopic():
                return _topic_info(
                    await log.create_topic(request.name, request.partitions, request.retention, request.id)
                )
            case m.ConfigureTopic():
                return _topic_info(await log.configure_topic(request.name, request.retention, request.layout))
            case m.DeleteTopic():
                await log.delete_topic(request.id)
            case m.Trim():
                await log.trim(request.name, request.before)
            case m.ListShards():
                return [self._shard_info(shard) for shard in state.shards.values()]
            case m.AddShard():
                return self._shard_info(await log.add_shard(request.token))
            case m.FinalizeShard():
                return self._shard_info(await log.finalize_shard(request.id))
            case m.GetStatus():
                return await self._status()
            case _:
                raise Invalid(f"this server does not serve {type(request).__name__}")
        return None

    async def _seek(self, request: m.Seek) -> m.Cursor:
        state = self._state
        for name in request.topics:
            check_topic_name(name)
            if not request.follow:  # a subscription may wait for its topic; a read of none is a mistake
                state.topic(name)
        end = None if request.follow else state.head.tail
        as_of = state.head.cut
        position = request.position or 0
        if request.time_ms is not None:
            position = await self._log.ordered.position_at_time(request.topics, request.time_ms)
        elif request.position is not None and not request.skip_removed:
            as_of = 0
        return m.Cursor(state.cluster_id, position, end, as_of)

    def _shard_info(self, shard: Shard) -> m.ShardInfo:
        is_open = shard.final_cut is None
        return m.ShardInfo(
            shard.id, "open" if is_open else "finalized", self._address(), [], shard.partitions, shard.length
        )

    async def _status(self) -> m.Status:
        log, state = self._log, self._state
        stored_bytes, free_bytes = await log.space()
        obstacle = log.obstacle()
        return m.Status(
            writable=obstacle is None,
            problems=([obstacle] if obstacle else []) + log.damage(),
            servers=[self._address()],
            sequencer=self._address(),
            cut=state.head.cut,
            tail=state.head.tail,
            unordered_records=log.unordered_records(),
            open_shards=len(state.open_shards()),
            topics=len(state.topics),
            partitions=len(state.partitions),
            stored_bytes=stored_bytes,
            free_bytes=free_bytes,
        )


def _topic_info(topic: Topic) -> m.TopicInfo:
    partitions = [
        m.PartitionInfo(index, p.home, p.start_offset, p.end_offset, p.end_bytes - p.start_bytes)
        for index, p in enumerate(topic.partitions)
    ]
    return m.TopicInfo(topic.name, topic.id, partitions, topic.retention)
