"""nats-py on a JetStream file stream, with one subject for each partition."""

import asyncio
from collections.abc import Iterator, Sequence
from functools import cached_property
from time import perf_counter

import nats
import uvloop
from nats.js import JetStreamContext
from nats.js.api import AckPolicy, ConsumerConfig, StorageType

from benchmarks.clients.base import IN_FLIGHT, SAMPLE_EVERY, Client, Stopwatch, Timing, time_calls
from benchmarks.load import Load

TIMEOUT_SECONDS = 60


class NatsClient(Client):
    def __init__(self, address: str) -> None:
        super().__init__(address)
        self._run = asyncio.Runner(loop_factory=uvloop.new_event_loop).run
        self._connection = self._run(nats.connect(f"nats://{address}"))

    @cached_property
    def _jetstream(self) -> JetStreamContext:
        return self._connection.jetstream(timeout=TIMEOUT_SECONDS, publish_async_max_pending=IN_FLIGHT)

    def create(self, load: Load) -> None:
        subjects = [f"{load.topic}.*"]
        self._run(self._jetstream.add_stream(name=load.topic, subjects=subjects, storage=StorageType.FILE))

    def delete(self, load: Load) -> None:
        self._run(self._jetstream.delete_stream(load.topic))

    def batches(self, load: Load) -> Iterator[Sequence[bytes]]:
        # Pushing with flow control and no acknowledgements is nats-py's fastest way to read.
        arrived: list[bytes] = []
        remaining = load.records
        enough = asyncio.Event()

        async def receive(message: nats.aio.msg.Msg) -> None:
            arrived.append(message.data)
            if len(arrived) >= min(remaining, load.records_per_call):
                enough.set()

        config = ConsumerConfig(ack_policy=AckPolicy.NONE)
        subscription = self._run(
            self._jetstream.subscribe(
                f"{load.topic}.*",
                stream=load.topic,
                cb=receive,
                config=config,
                manual_ack=True,
                flow_control=True,
                idle_heartbeat=5,
            )
        )
        while remaining > 0:
            self._run(asyncio.wait_for(enough.wait(), TIMEOUT_SECONDS))
            enough.clear()
            batch, arrived = arrived, []
            remaining -= len(batch)
            yield batch
        self._run(subscription.unsubscribe())

    def write_bulk(self, load: Load) -> Timing:
        async def append(partition: int, values: list[bytes]) -> None:
            # A stream stores one connection's messages in order, so the last acknowledgement is enough.
            subject, last = f"{load.topic}.{partition}", values.pop()
            for value in values:
                await self._connection.publish(subject, value)
            await self._jetstream.publish(subject, last)

        return time_calls(lambda partition, values: self._run(append(partition, values)), load)

    def write_pipelined(self, load: Load) -> Timing:
        async def write() -> Timing:
            publish, subject = self._jetstream.publish_async, f"{load.topic}.0"
            watch = Stopwatch()
            for number, value in enumerate(load.values()):
                future = await publish(subject, value)  # waits while IN_FLIGHT are unacknowledged
                if not number % SAMPLE_EVERY:
                    sent_at = perf_counter()
                    future.add_done_callback(lambda _, sent_at=sent_at: watch.acknowledged(sent_at))
            await self._jetstream.publish_async_completed()
            return watch.stop()

        return self._run(write())
