"""The simulated parts are as hostile as they claim to be."""

import asyncio
from contextlib import closing
from random import Random

import pytest

from tests.simulation.disk import SimulatedDisk
from tests.simulation.drive import Drive, Inode
from tests.simulation.world import World


@pytest.fixture
def world():
    world = World(0)
    with closing(world.scheduler):
        yield world
        assert not world.scheduler.unhandled()


class Peer(asyncio.Protocol):
    def __init__(self):
        self.received, self.writing, self.lost = b"", True, False

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        self.received += data

    def pause_writing(self):
        self.writing = False

    def resume_writing(self):
        self.writing = True

    def connection_lost(self, error):
        self.lost = True


@pytest.fixture
def pair(world):
    a, b = Peer(), Peer()
    world.add_host("b").spawn(world.hosts[0].listen("b", 1, lambda: b))
    world.add_host("a").spawn(world.hosts[1].connect("b", 1, a))
    world.run(asyncio.sleep(1))
    return a, b


def test_a_pause_holds_timers_and_a_crash_runs_no_cleanup(world):
    host, events = world.add_host("a"), []

    async def tick():
        try:
            while True:
                await asyncio.sleep(1)
                events.append(round(world.now))
        finally:
            events.append("cleanup")

    host.spawn(tick())
    for step, seconds in ((host.process.resume, 1.5), (host.process.pause, 3.5), (host.process.resume, 0.5)):
        step()
        world.run(asyncio.sleep(seconds))
    host.crash()
    world.run(asyncio.sleep(9))
    assert events == [1, 5]


@pytest.mark.parametrize("awaited", [False, True])
def test_an_error_is_unhandled_unless_a_crash_kept_its_waiter_from_it(awaited):
    """As when a removed server is switched off just as it finds out."""

    async def fail():
        host.process.call_soon(host.crash)
        raise ValueError

    async def run():
        task = asyncio.create_task(fail())
        await (task if awaited else asyncio.Event().wait())

    world = World(0)
    with closing(world.scheduler):
        host = world.add_host("a")
        host.spawn(run())
        world.run(asyncio.sleep(1))
        assert bool(world.scheduler.unhandled()) != awaited


def test_a_reader_that_pauses_holds_up_the_writer(world, pair):
    a, b = pair
    data = Random(0).randbytes(3 * world.network.window_bytes)
    b.transport.pause_reading()
    a.transport.write(data)
    world.run(asyncio.sleep(5))
    assert (a.writing, b.received) == (False, b"")
    b.transport.resume_reading()
    world.run(asyncio.sleep(5))
    assert (a.writing, b.received) == (True, data)


def test_a_partition_has_a_direction_and_its_bytes_outlive_their_sender(world, pair):
    a, b = pair
    world.network.blocked.add(("a", "b"))
    a.transport.write(b"late")
    b.transport.write(b"prompt")
    world.run(asyncio.sleep(5))
    a.transport.abort()
    assert (a.received, b.received) == (b"prompt", b"")
    world.network.blocked.clear()
    world.run(asyncio.sleep(5))
    assert (b.received, b.lost) == (b"late", True)


def test_a_loss_of_power_keeps_any_subset_of_unsynced_sectors():
    def survivor(seed):
        inode = Inode(sector_bytes=2)
        inode.write(0, b"....")
        inode.sync()
        inode.write(0, b"aabb")
        inode.lose_power(Random(seed))
        return bytes(inode.cache)

    assert set(map(survivor, range(100))) == {b"....", b"aa..", b"..bb", b"aabb"}


def test_after_a_failed_sync_a_second_one_saves_nothing():
    def survivor(seed):
        inode = Inode(sector_bytes=2)
        inode.write(0, b"aa")
        inode.fail_sync(Random(seed))
        inode.sync()
        assert inode.cache == b"aa"
        inode.lose_power(Random(seed))
        return bytes(inode.cache)

    assert set(map(survivor, range(100))) == {b"", b"aa"}


def test_a_loss_of_power_keeps_any_subset_of_unsynced_names():
    def survivors(seed):
        disk = SimulatedDisk(Drive(Random(seed)))
        disk.create("a")
        disk.create("x")
        disk.sync_names()
        disk.rename("a", "b")
        disk.remove("x")
        disk.create("y")
        disk.drive.lose_power()
        return "".join(sorted(disk.names()))

    assert set(map(survivors, range(300))) == {a + x + y for a in "ab" for x in ("", "x") for y in ("", "y")}
