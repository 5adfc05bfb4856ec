import asyncio

import pytest

from plait.errors import Unavailable
from tests.keyvalues_contract import KeyValuesContract
from tests.simulation.etcd import MAX_LATENESS_SECONDS, EtcdConnection
from tests.simulation.world import World


class TestSimulatedEtcd(KeyValuesContract):
    @pytest.fixture
    def run(self):
        world = World(0)
        return lambda scenario: world.run(scenario(EtcdConnection(world.etcd, "a server")))


def test_a_write_that_failed_may_have_been_made_or_be_made_later():
    async def main():
        store, made, failed = EtcdConnection(world.etcd, "a server"), set(), set()
        for key in (b"%d" % number for number in range(20)):
            try:
                await store.swap(key, None, {key: b""})
            except Unavailable:
                (made if key in world.etcd.data else failed).add(key)
        await asyncio.sleep(MAX_LATENESS_SECONDS + 1)
        assert made
        assert failed & world.etcd.data.keys()

    world = World(0)
    world.etcd.doubt_chance = 1
    world.run(main())
