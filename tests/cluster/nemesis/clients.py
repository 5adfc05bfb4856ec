"""Plait's clients at work, each call recorded."""

import asyncio
from collections.abc import Sequence
from functools import partial
from itertools import count
from random import Random
from time import monotonic

import plait
from plait.client.aio import AsyncLog
from plait.client.delivery import Delivery
from plait.client.records import Record
from plait.client.session import Options, parse_servers
from plait.runtime.system import SystemRuntime
from plait.transport.channel import Channel
from tests.cluster.nemesis.history import Append, History, Read, Seen, Tail

TOPICS = {"wide": 8, "narrow": 2}  # with their partitions
KEYS = [b"key%d" % n for n in range(24)]
READ_BACK_RECORDS = 50


class Through(AsyncLog):
    """Reads and asks through one server only. An ordinary client would leave one that is in trouble."""

    def __init__(self, address: str, timeout: float) -> None:
        options = Options(SystemRuntime(), parse_servers(address), timeout)
        super().__init__(options)
        self._only = Channel(options.runtime, options.addresses, timeout)

    async def close(self, *, interrupted: bool = False) -> None:
        await self._only.close()
        await super().close(interrupted=interrupted)

    def _channel(self) -> Channel:
        return self._only


async def write(
    history: History,
    name: str,
    addresses: Sequence[str],
    random: Random,
    stop: asyncio.Event,
    timeout: float,
    window: int,
    pace: float,
) -> None:
    """Keeps up to `window` records in flight."""
    room = asyncio.Semaphore(window)

    def settle(append: Append, delivery: Delivery) -> None:
        append.ended = monotonic()
        room.release()
        try:
            position = delivery.result()
        except plait.Unavailable:
            append.outcome = "refused"
        except plait.OutcomeUnknown:
            pass
        except Exception as error:
            history.failures.append(f"{append} raised {error!r}")
        else:
            append.outcome, append.position = "acknowledged", int(position)
            append.place = position.partition, position.offset

    async with plait.aconnect(addresses, timeout=timeout, connect_timeout=60) as log:
        for number in count():
            await room.acquire()
            if stop.is_set():
                return
            value = f"{name} {number}".encode()
            append = Append(name, random.choice(list(TOPICS)), random.choice(KEYS), value, monotonic())
            history.appends.append(append)
            delivery = await log.send(append.topic, value, key=append.key)
            delivery.add_done_callback(partial(settle, append))
            if random.random() < 0.5:  # the others share batches
                await asyncio.sleep(random.uniform(0, 0.05) / pace)


async def read(history: History, log: AsyncLog, name: str, start: int) -> Read:
    call = Read(name, start, monotonic(), 0, [], finished=False)
    try:
        async for record in log.read(*history.topics, start=start):
            call.records.append(_seen(record))
        call.finished = True
    except plait.Unavailable:
        pass
    except plait.Error as error:
        history.failures.append(f"{name} raised {error!r}")
    call.ended = monotonic()
    return call


async def probe(history: History, address: str, random: Random, pace: float) -> None:
    """Asks one server for the tail and for the newest records, wherever that server stands."""
    log, name, known = Through(address, timeout=1), f"the reader through {address}", 0
    try:
        while True:
            await asyncio.sleep(random.uniform(0, 0.2) / pace)
            if random.random() < 0.5:
                history.reads.append(await read(history, log, name, max(0, known - READ_BACK_RECORDS)))
                continue
            began = monotonic()
            try:
                known = await log.tail()
            except plait.Unavailable:
                continue
            history.tails.append(Tail(name, began, monotonic(), known))
    finally:
        await log.close()


async def subscribe(history: History, name: str, address: str, reached: dict[str, int]) -> None:
    """Each batch is a read that must begin where the last one ended."""
    reached[name] = 0
    async with plait.aconnect(address, connect_timeout=60) as log:
        try:
            async for batch in log.subscribe_batches(*history.topics):
                now, records = monotonic(), list(map(_seen, batch))
                history.reads.append(Read(name, reached[name], now, now, records, finished=False))
                reached[name] = records[-1].position + 1
        except plait.Error as error:
            history.failures.append(f"{name} raised {error!r}")


def _seen(record: Record) -> Seen:
    return Seen(record.position, record.topic, record.partition, record.offset, record.key, record.value)
