"""redis-py with hiredis, on Redis Streams: one stream for each partition."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial

import redis
import redis.asyncio
import uvloop

from benchmarks.clients.base import Client, Timing, time_calls, time_each, time_tasks
from benchmarks.load import Load


class RedisClient(Client):
    @cached_property
    def _redis(self) -> redis.Redis:
        # A connection of its own saves a trip through the pool on every command.
        return redis.Redis.from_url(self._url, single_connection_client=True)

    @property
    def _url(self) -> str:
        return f"redis://{self.address}?protocol=2"

    def create(self, load: Load) -> None:
        self._redis.ping()  # the first XADD makes the stream

    def delete(self, load: Load) -> None:
        self._redis.delete(*_streams(load))

    def batches(self, load: Load) -> Iterator[Sequence[bytes]]:
        # Raw replies: redis-py would otherwise build a dict for every entry.
        self._redis.set_response_callback("XRANGE", lambda reply, **_: reply)
        for stream in _streams(load):
            after = b"-"
            while entries := self._redis.xrange(stream, after, count=load.records_per_call):
                after = b"(" + entries[-1][0]
                yield [fields[1] for _, fields in entries]

    def write_bulk(self, load: Load) -> Timing:
        streams = _streams(load)

        def append(partition: int, values: list[bytes]) -> None:
            pipeline = self._redis.pipeline(transaction=False)
            for value in values:
                pipeline.execute_command("XADD", streams[partition], b"*", b"v", value)
            pipeline.execute()

        return time_calls(append, load)

    def write_singly(self, load: Load) -> Timing:
        return time_each(partial(self._redis.execute_command, *_xadd(load)), load.values())

    def write_singly_async(self, load: Load) -> Timing:
        async def write() -> Timing:
            async with redis.asyncio.Redis.from_url(self._url, single_connection_client=True) as client:
                return await time_tasks(partial(client.execute_command, *_xadd(load)), load, tasks=1)

        return uvloop.run(write())


def _streams(load: Load) -> list[bytes]:
    return [f"{load.topic}:{partition}".encode() for partition in range(load.partitions)]


def _xadd(load: Load) -> tuple[str | bytes, ...]:
    return "XADD", _streams(load)[0], b"*", b"v"
