"""Scripts for situations that random seeds seldom reach."""

import asyncio
from dataclasses import replace
from unittest.mock import patch

import pytest

from plait.server import connection
from tests.simulation import knobs, topics
from tests.simulation.scenario import judged
from tests.simulation.single_scenario import RECLAIM_SECONDS
from tests.simulation.stage import play_alone
from tests.simulation.waiting import as_client, eventually
from tests.simulation.workloads import create_topics


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("removal", ["trim", "delete"])
def test_a_log_that_filled_its_disk_recovers_when_data_is_removed(seed, removal):
    async def script(client):
        await create_topics(client)
        while (await client.append(topics.TRIMMED)).outcome == "stored":
            pass
        server.crash(power=True)
        assert (await client.read()).outcome == "complete"
        await client.remove(topics.TRIMMED, await client.tail() if removal == "trim" else None)
        await eventually(lambda: server.drive.used_bytes() < 20_000, "no space came back", RECLAIM_SECONDS)
        assert (await client.append(topics.KEPT[0])).outcome == "stored"

    with judged(seed) as world:
        server = world.add_server(
            replace(knobs.small_limits(world.random("limits")), disk_reserve_bytes=1 << 20)
        )
        server.drive.capacity_bytes = 80_000
        world.run(as_client(world, script))


@pytest.mark.parametrize("room", [0, 20, 300, 3000])
def test_a_new_server_on_a_full_disk_begins_its_log_once_there_is_room(room):
    async def script(client):
        await eventually(
            lambda: world.seen["refusal to begin a log on a full disk"] or server.log, "no start"
        )
        assert room or not server.log
        server.drive.free()
        await create_topics(client)
        assert (await client.append(topics.KEPT[0])).outcome == "stored"

    with judged(0) as world:
        server = world.add_server(knobs.small_limits(world.random("limits")))
        server.drive.fill(room)
        world.run(as_client(world, script))


def test_a_late_copy_of_a_change_does_not_undo_a_newer_one():
    async def script(client):
        await create_topics(client)
        await client.append(topics.KEPT[0])
        [socket] = [
            socket for socket in world.network.sockets if socket.process is asyncio.get_running_loop()
        ]
        socket.stall(20)  # so the client sends this again over a new connection
        await client.log.configure_topic(topics.KEPT[0], retention_bytes=1 << 30)
        await client.log.configure_topic(topics.KEPT[0], retention_bytes=None)
        await asyncio.sleep(20)
        assert (await client.log.describe_topic(topics.KEPT[0])).retention.bytes is None

    with judged(0) as world:
        world.add_server(knobs.small_limits(world.random("limits")))
        world.run(as_client(world, script))


def test_a_connection_that_waits_for_reply_memory_does_not_wait_for_its_own():
    async def fill(client):
        await create_topics(client)
        await client.append(topics.KEPT[0])

    async def script(client):
        # Reads queue for the memory while the other replies fill and drain the write buffer.
        for _ in range(10):
            calls = [call for _ in range(3) for call in (client.record_at(0), client.log.topics())]
            await asyncio.gather(*calls)

    async def main():
        await as_client(world, fill)
        await asyncio.gather(*(as_client(world, script) for _ in range(3)))

    with judged(0) as world, patch.object(connection, "OUTBOUND_BYTES", 1):
        world.network.window_bytes = 512
        world.add_server(knobs.small_limits(world.random("limits")))
        world.run(main())


def test_a_condition_that_failed_after_a_lost_attempt_is_no_conflict_while_that_may_yet_be_stored():
    async def script(world, server, client):
        await client.append(topics.KEPT[0])
        [socket] = [s for s in world.network.sockets if s.process is client.host.process]
        socket.stall(15)
        early = await client.append(topics.KEPT[0], expect_offset=2)
        assert early.error == "OutcomeUnknown" and "next offset is 1, not 2" in early.reason
        await client.append(topics.KEPT[0])
        await asyncio.sleep(15)
        assert (await client.read()).records[2].value == early.value

    play_alone(script)
