"""A Kafka consumer that is behind has its next reply read ahead, and cannot tell but by the time."""

import asyncio

import pytest

from plait.log.archive import Archive
from plait.server.kafka import read_ahead
from plait.wire.batch import TRANSACTIONAL
from plait.wire.kafka.codes import Code
from tests.clients import raw
from tests.simulation import topics
from tests.simulation.kafka_client import KafkaClient
from tests.simulation.stage import play_alone
from tests.simulation.test_compaction import run_on

TOPIC = topics.TRIMMED


class Consumer:
    """It gets one batch with each reply. `reads` counts the server's reads for fetches."""

    def __init__(self, world, server, client, monkeypatch):
        async def counted(*arguments, **options):
            self.reads += 1
            await asyncio.sleep(self.read_seconds)
            return await fetch(*arguments, **options)

        self._address, self.kafka = server.address, KafkaClient(world, client.host)
        self.reads, self.read_seconds, fetch = 0, 0, Archive.fetch
        monkeypatch.setattr(Archive, "fetch", counted)

    async def fetch(self, offset, **fields):
        request = raw.fetch_request(TOPIC, offset, partition_max_bytes=1, **fields)
        found = (await self.kafka._exchange(self._address, request)).responses[0].partitions[0]
        await asyncio.sleep(0.1)
        return Code(found.error_code) or raw.values_in(found.records)


async def fill(client, count):
    return [(await client.append(TOPIC, partition=0)).value for _ in range(count)]


@pytest.mark.parametrize("room", [True, False])
def test_a_consumer_that_goes_on_is_read_ahead_for_while_there_is_room(monkeypatch, room):
    async def script(world, server, client):
        values, consumer = await fill(client, 40), Consumer(world, server, client, monkeypatch)
        for offset in range(30):  # more in all than there is room for
            assert await consumer.fetch(offset) == [values[offset]]
            assert consumer.reads == offset + 1 + (room and offset > 0)
        await asyncio.sleep(read_ahead.KEEP_SECONDS)
        assert await consumer.fetch(30) == [values[30]]
        assert consumer.reads == 31 + room  # what it left for too long was dropped, and it is slow

    monkeypatch.setattr(read_ahead, "TOTAL_BYTES", 2000 if room else 1)
    play_alone(script)


def test_a_slow_read_is_not_made_twice(monkeypatch):
    async def script(world, server, client):
        values, consumer = await fill(client, 6), Consumer(world, server, client, monkeypatch)
        consumer.read_seconds = 2 * read_ahead.KEEP_SECONDS
        assert [await consumer.fetch(offset) for offset in range(6)] == [[value] for value in values]
        assert consumer.reads == 6

    play_alone(script)


def test_what_was_read_ahead_is_given_only_to_the_request_that_it_fits(monkeypatch):
    async def script(world, server, client):
        async def get_going(**fields):
            for offset in 0, 1:
                assert await consumer.fetch(offset, **fields) == [values[offset]]

        values, consumer = await fill(client, 2), Consumer(world, server, client, monkeypatch)
        world.history.dense = False
        transaction = await run_on(server, server.log.begin(7, 0, 600_000, None))
        aborted = raw.altered(raw.batch(b"no", producer=7, epoch=0, sequence=0), attributes=TRANSACTIONAL)
        await consumer.kafka.produce((TOPIC, 0), aborted, "x")
        await run_on(server, server.log.end(transaction, commit=False))
        values += [b"no", *await fill(client, 3)]

        await get_going()
        assert await consumer.fetch(4) == [values[4]]
        await get_going()
        assert await consumer.fetch(2, isolation_level=1) == []
        await get_going()
        await client.remove(TOPIC, await client.tail())
        assert await consumer.fetch(2) == Code.OFFSET_OUT_OF_RANGE

    play_alone(script)


def test_damage_that_is_met_ahead_is_reported_in_its_turn(monkeypatch):
    async def script(world, server, client):
        values, consumer = await fill(client, 4), Consumer(world, server, client, monkeypatch)
        server.damaged = True
        [inode] = [inode for inode in server.drive.files.values() if values[2] in inode.cache]
        inode.cache[inode.cache.index(values[2])] ^= 1
        found = [await consumer.fetch(offset) for offset in range(4)]
        assert found == [[values[0]], [values[1]], Code.CORRUPT_MESSAGE, [values[3]]]

    play_alone(script)
