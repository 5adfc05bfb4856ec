"""Batches that lie in a journal segment without being in its index must leave the disk too."""

import asyncio

import pytest

from plait.ordering.box import Box
from plait.wire.batch import TRANSACTIONAL
from tests.clients import raw
from tests.simulation import topics
from tests.simulation.kafka_client import KafkaClient, Refused
from tests.simulation.reclaiming import require_gone
from tests.simulation.stage import play, play_alone
from tests.simulation.waiting import eventually

KEPT = topics.KEPT[0]
THIRD = b"<record 2"


def files_with(content, server):
    return sum(content in inode.cache for inode in server.drive.files.values())


@pytest.mark.parametrize("restarts", [False, True])
def test_a_batch_that_is_refused_once_it_is_written_leaves_the_disk(restarts):
    async def script(world, server, client):
        await client.append(KEPT)
        late = raw.altered(raw.batch(b"too late", producer=1, epoch=0, sequence=0), attributes=TRANSACTIONAL)
        with pytest.raises(Refused):
            await KafkaClient(world, client.host).produce((KEPT, 0), late, "x")
        assert files_with(b"too late", server)
        if restarts:
            server.crash()
        await eventually(lambda: not files_with(b"too late", server), "it stays on disk", 10)
        assert len((await client.read()).records) == 1

    play_alone(script)


def test_retention_does_not_take_the_offsets_of_a_refused_batch_for_old_records():
    async def script(world, server, client):
        late = raw.altered(raw.batch(b"too late", producer=1, epoch=0, sequence=0), attributes=TRANSACTIONAL)
        with pytest.raises(Refused):
            await KafkaClient(world, client.host).produce((topics.AGED, 0), late, "x")
        partition = server.log.state.topics[topics.AGED].partitions[0]
        await asyncio.sleep(topics.AGE_SECONDS * 0.9)
        assert (partition.start_offset, partition.end.offset) == (0, 1)  # a consumer at 0 is not reset
        await eventually(lambda: partition.start_offset == 1, "the offset is kept for ever", 10)

    play_alone(script)


@pytest.mark.parametrize("removal", ["trim", "deletion"])
def test_the_copy_that_a_roll_leaves_behind_goes_with_its_record(removal, monkeypatch):
    async def script(world, cluster, client):
        first = world.servers[0]
        monkeypatch.setattr("plait.log.rewrite.SMALL_RUN_BYTES", 0)  # or it would join a neighbour's rewrite
        await client.append(topics.TRIMMED, partition=0)
        await asyncio.sleep(1)
        first.host.process.call_soon(first.log._local.scribe.roll)
        await asyncio.sleep(1)
        await client.append(KEPT)
        with monkeypatch.context() as patch:  # no cut is made while the batch is written
            patch.setattr(Box, "commit", slowly)
            appending = asyncio.create_task(client.append(topics.TRIMMED, partition=0))
            await eventually(lambda: all(files_with(THIRD, s) for s in world.servers), "it is not written")
            first.host.process.call_soon(first.log._local.scribe.roll)
            await appending
        await asyncio.sleep(5)
        assert files_with(THIRD, first) == 2  # nothing is rewritten for its sake while the record is kept
        await client.remove(topics.TRIMMED, await client.tail() if removal == "trim" else None)
        await require_gone(world, [topics.TRIMMED])

    async def slowly(*arguments):
        await asyncio.sleep(0.6)
        return await commit(*arguments)

    commit = Box.commit
    play(script, servers=2, segment_bytes=1 << 20, segment_batches=1000, sort_after_seconds=1000)
