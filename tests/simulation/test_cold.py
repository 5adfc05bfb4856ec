"""Scripts for cold data in situations that random seeds seldom reach."""

import asyncio
from itertools import permutations

import pytest

from plait.errors import Conflict, Unavailable
from plait.log.archive import Wanted
from plait.storage.cold.folder import Folder, first_folder, keep_key, left_key, read_claim
from tests.simulation import cold, etcd, topics
from tests.simulation.bucket import BucketConnection
from tests.simulation.disk import SimulatedDisk
from tests.simulation.operations import Operations
from tests.simulation.server import Trap
from tests.simulation.stage import play, play_alone
from tests.simulation.test_compaction import LIMITS, Table, run_on
from tests.simulation.waiting import eventually, insist

KEPT = topics.KEPT[0]


def on_drive(server, content):
    return any(content in inode.cache for inode in server.drive.files.values())


def in_bucket(world, content):
    return [key for key, data in world.bucket.data.items() if content in data]


async def append_and_move(world, client, count=40):
    """Returns values that are on no drive any more."""
    values = [(await client.append(KEPT)).value for _ in range(count)][: count // 2]
    await eventually(
        lambda: not any(on_drive(server, value) for server in world.servers for value in values),
        "old records stay on disk",
    )
    return values


async def require_whole(client):
    assert (await client.read(KEPT, position=0)).outcome == "complete"


@pytest.mark.parametrize("stage", [play_alone, play])
def test_a_silent_bucket_holds_up_neither_appends_nor_hot_reads_nor_the_freeing_of_space(stage):
    async def script(world, _, client):
        await append_and_move(world, client)
        for server in world.servers:  # so that nothing is in memory
            await server.restart()
            await client.append(KEPT)
        await asyncio.sleep(5)
        world.bucket.is_silent = True
        tail = await client.tail()
        reading = asyncio.create_task(require_whole(client))
        await asyncio.sleep(7)  # each copy is waited for once
        for count in range(1, 10):
            began = world.now
            await client.append(KEPT)
            assert len((await client.read(KEPT, position=tail)).records) == count
            assert world.now - began < 0.5
            await asyncio.sleep(0.7)
        doomed = await client.append(topics.TRIMMED)
        await client.remove(topics.TRIMMED)
        await eventually(
            lambda: not any(on_drive(s, doomed.value) for s in world.servers),
            "removed records stay on disk",
            10,
        )
        status = await client.log.status()
        assert status.writable and {problem.layer for problem in status.problems} == {"bucket"}
        assert not reading.done()
        world.bucket.is_silent = False
        await reading

    stage(script, cold_after_ms=0)


def test_a_machine_starts_from_cold_segments_while_the_bucket_is_out_of_reach():
    async def script(world, server, client):
        await client.log.map("table").put("key", "value")
        await append_and_move(world, client)
        [holder] = [name for name, inode in server.drive.files.items() if b"table" in inode.cache]
        assert holder.endswith(".cold")
        world.bucket.refuses = True
        await server.restart()
        assert await client.log.map("table").get("key") == "value"
        with pytest.raises(Unavailable, match="old records cannot be read now") as raised:
            await anext(client.log.read(KEPT))
        assert raised.value.layer == "bucket"

    play_alone(script, cold_after_ms=0)


def test_what_a_crash_leaves_in_the_bucket_is_deleted():
    async def script(world, server, client):
        world.bucket.latency_seconds = 0.3
        for _ in range(30):
            await client.append(KEPT)
        await eventually(lambda: in_bucket(world, b"<record") and stubs(server, ".cold.tmp"), "no upload")
        server.traps.append(Trap(("rename",), 0, "power loss"))
        await eventually(lambda: cold.orphans(world), "the crash left nothing")
        await cold.require_tidy_bucket(world)
        await require_whole(client)

    play_alone(script, cold_after_ms=0)


@pytest.mark.parametrize("failures", [1, 2])
def test_a_stub_that_was_given_up_and_could_not_be_removed_does_not_keep_its_parts(failures):
    async def script(world, server, client):
        world.bucket.latency_seconds = 0.3
        for _ in range(30):
            await client.append(KEPT)
        await eventually(lambda: in_bucket(world, b"<record") and stubs(server, ".cold.tmp"), "no upload")
        [unfinished] = stubs(server, ".cold.tmp")
        server.traps += [Trap(("remove",), 0, "error") for _ in range(failures)]
        world.bucket.refuses = True
        await eventually(lambda: not server.traps, "the stub is not given up")
        world.bucket.refuses = False
        await eventually(lambda: unfinished not in server.drive.files, "the stub stays")
        await cold.require_tidy_bucket(world)
        await require_whole(client)
        assert world.seen["stop on a disk error"] == failures - 1

    play_alone(script, cold_after_ms=0)


def test_a_read_that_fails_leaves_its_room_in_a_fetch_to_the_other_partitions():
    async def script(world, server, client):
        await append_and_move(world, client)
        world.bucket.refuses = True
        await server.restart()  # so that nothing is in memory
        value = (await client.append(topics.TRIMMED, partition=0)).value
        firsts = [server.log.state.topics[name].partitions[0] for name in (KEPT, topics.TRIMMED)]
        wanted = [Wanted(partition, 0, 1, 1) for partition in firsts]
        old, young = await run_on(server, server.log.archive.fetch(wanted, 1))
        assert isinstance(old, Unavailable) and value in b"".join(young)

    play_alone(script, cold_after_ms=0)


@pytest.mark.parametrize("seed", range(3))
def test_writes_and_deletions_with_unknown_outcomes_lose_nothing_and_leave_nothing(seed):
    async def script(world, server, client):
        world.bucket.doubt_chance = 0.1
        for _ in range(150):
            await client.append(KEPT)
            await client.append(topics.AGED)
            await asyncio.sleep(0.3)
        world.bucket.doubt_chance = 0
        assert world.seen["bucket write whose answer was lost"]
        assert world.seen["bucket write after its caller gave up"]
        assert not (await cold.status_once_the_bucket_is_back(world, client)).problems and stubs(server)
        await cold.require_tidy_bucket(world)
        await server.restart()
        await require_whole(client)

    play_alone(script, cold_after_ms=0, seed=seed)


def stubs(server, suffix=".cold"):
    return [name for name in server.drive.files if name.endswith(suffix)]


@pytest.mark.parametrize("at", [0, 40, -40, -1])
def test_a_single_server_mends_a_damaged_stub_from_the_bucket(at):
    async def script(world, server, client):
        await append_and_move(world, client)
        server.damaged = True
        damaged = stubs(server)
        for inode in map(server.drive.files.get, damaged):
            inode.write(at % len(inode.cache), bytes([inode.cache[at] ^ 1]))
            inode.sync()
        await server.restart()
        await eventually(lambda: not set(damaged) & set(stubs(server)), "a stub is not mended")
        await require_whole(client)
        assert not (await client.log.status()).problems

    play_alone(script, cold_after_ms=0)


@pytest.mark.parametrize("harm", ["lost", "altered"])
def test_a_cluster_mends_a_part_from_the_other_copy(harm):
    async def script(world, cluster, client):
        value = (await append_and_move(world, client))[0]
        await eventually(lambda: len(in_bucket(world, value)) == 2 and not cold.orphans(world), "no rest")
        key = in_bucket(world, value)[0]
        [owner] = [server for server in world.servers if key.split("/")[-2] in "".join(stubs(server))]
        owner.damaged = True
        data = world.bucket.data.pop(key)
        if harm == "altered":
            world.bucket.data[key] = data.replace(value, value.upper())
        await owner.restart()
        await cluster.until_whole()
        if harm == "altered":  # only a read can find that out
            partition = owner.log.state.topics[KEPT].partitions[0]
            [batches] = await run_on(owner, owner.log.archive.fetch([Wanted(partition, 0, 1, 1)], 1))
            assert value in bytes(batches[0])
        await eventually(lambda: owner.has_stored(value), "a part is not mended")
        await require_whole(client)

    play(script, cold_after_ms=0)


@pytest.mark.parametrize("leave", [Operations.drain_and_remove, Operations.lose_server])
def test_the_cold_data_of_a_server_that_leaves_is_copied_and_its_folder_deleted(leave):
    async def script(world, cluster, client):
        values = await append_and_move(world, client)
        operations = Operations(world, cluster, client)
        for _ in range(2):  # so that one of the holders goes
            await eventually(cluster.is_at_full_strength, "a shard stays short")
            await leave(operations)
        await eventually(
            lambda: all(server.has_stored(value) for server in world.servers for value in values),
            "a record is short of copies",
        )
        await cold.require_tidy_bucket(world)
        assert len({key.split("/")[1] for key in world.bucket.data}) == len(world.servers) == 2
        assert world.seen["cold annex"]
        await require_whole(client)

    play(script, servers=4, cold_after_ms=0, copy_after_seconds=0.3)


def test_parts_from_before_a_start_outlast_the_grace_which_restarts_do_not_put_off():
    async def script(world, cluster, client):
        value = (await client.append(topics.TRIMMED)).value
        await append_and_move(world, client)
        for server in world.servers:
            await server.restart()
        began, held = world.now, set(in_bucket(world, value))
        await client.remove(topics.TRIMMED)
        await asyncio.sleep(25)
        for server in world.servers:
            await server.restart()
        await asyncio.sleep(began + 35 - world.now)
        assert held and held <= world.bucket.data.keys()
        await eventually(lambda: not in_bucket(world, value), "removed records stay in the bucket", 15)

    play(script, servers=2, cold_after_ms=0, cold_grace_seconds=40)


async def a_holder(world, cluster, client):
    """A server with cold data that another has too, and its folder."""
    await append_and_move(world, client)
    await eventually(cluster.is_at_full_strength, "a shard stays short")
    server = next(server for server in world.servers if stubs(server))
    return server, first_folder(server.log.state.owner)


def test_the_folder_of_a_removed_server_is_outbid_and_outlasts_the_grace():
    async def script(world, cluster, client):
        server, folder = await a_holder(world, cluster, client)
        world.retire(server)
        await asyncio.sleep(1)
        held = world.bucket.under(folder)
        await Operations(world, cluster, client).remove(server)
        await asyncio.sleep(20)
        assert held.items() < world.bucket.under(folder).items()
        # In the cluster of which this may be a snapshot, that server is still there, and must leave.
        claim = read_claim(disk := SimulatedDisk(server.drive))
        twin = Folder(BucketConnection(world.bucket, "twin"), disk, server.host, 0, claim)
        assert twin.name == folder and twin._is_contested(await twin.claims())
        await eventually(lambda: not world.bucket.under(folder), "the folder stays", 40)

    play(script, cold_after_ms=0, cold_grace_seconds=30)


@pytest.mark.parametrize(
    ("change", "mark_of"),
    [({"whereabouts": "elsewhere"}, keep_key), ({"identity": 2}, left_key)],
    ids=["snapshot", "copied files"],
)
def test_a_cluster_that_may_be_a_copy_leaves_the_folder_of_a_removed_server_until_it_is_told(change, mark_of):
    async def script(world, cluster, client):
        server, folder = await a_holder(world, cluster, client)
        world.retire(server)
        world.has_twin = True
        marks = [mark_of(first_folder(copy.log.state.owner)) for copy in world.servers]
        for copy in world.servers:
            vars(copy.drive).update(change)
            await copy.restart()
        await cluster.start(1)  # nothing on its own disk tells it of the copy
        await asyncio.sleep(5)
        held = world.bucket.under(folder)
        await Operations(world, cluster, client).remove(server)
        await asyncio.sleep(30)
        assert held and held == world.bucket.under(folder) and world.seen["folder left"]
        await BucketConnection(world.bucket, "operator").delete(marks)
        await eventually(lambda: not world.bucket.under(folder), "the folder stays", 40)

    play(script, cold_after_ms=0, cold_grace_seconds=1, cold_survey_seconds=5)


@pytest.mark.parametrize("removed", [True, False])
def test_a_server_that_gets_notice_takes_a_new_folder_only_if_it_is_still_in_its_cluster(removed):
    async def script(world, cluster, client):
        server, folder = await a_holder(world, cluster, client)
        others = [etcd.NAME, *(other.host.name for other in world.servers if other is not server)]
        world.network.blocked |= {pair for name in others for pair in permutations((name, server.host.name))}
        if removed:
            number, server.dismissed = server.log.state.me, True
            await insist(lambda: client.log.remove_server(number), Conflict)
        else:
            world.has_twin = True
            twin = Folder(
                BucketConnection(world.bucket, "twin"), SimulatedDisk(server.drive), server.host, 0, None
            )
            await twin.give_notice(folder, server.host.now_ms() + 60_000)
        await asyncio.sleep(20)
        assert server.log and not world.seen["folder given up"]
        if removed:
            world.retire(server)
            await cold.require_tidy_bucket(world)
        else:
            world.network.blocked.clear()
            await eventually(
                lambda: any(key.startswith(f"{folder}-") for key in world.bucket.data), "it stays"
            )
        await require_whole(client)

    play(script, cold_after_ms=0, cold_grace_seconds=30, cold_survey_seconds=2)


def test_compaction_removes_cold_records_from_every_copy():
    async def script(world, cluster, client):
        table = await Table(world, cluster, client).create()
        await table.put(b"forget me", *(b"key %d" % number for number in range(200)))
        await eventually(lambda: len(in_bucket(world, b"forget me")) >= 2, "old records stay on disk")
        await table.delete(b"forget me")
        await table.put(*(b"key %d" % number for number in range(300)))
        await eventually(lambda: not in_bucket(world, b"forget me"), "a removed key stays in the bucket")
        await eventually(lambda: not any(on_drive(s, b"forget me") for s in world.servers), "or on disk")
        assert {record.key: record.value async for record in client.log.read("table")} == table.model

    play(script, cold_after_ms=0, **LIMITS)
