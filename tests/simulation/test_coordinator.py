"""Scripts for groups and transactions."""

import asyncio

import pytest

from plait.cli.status import _print as print_status
from plait.errors import Unavailable
from plait.log.log import Log
from plait.log.transactions import partitions_of
from plait.wire.groups import COORDINATOR
from plait.wire.topics import INTERNAL_PREFIX
from tests.clients.raw import CLASSES, metadata_request
from tests.simulation import topics
from tests.simulation.client import Client
from tests.simulation.kafka_client import Refused
from tests.simulation.pipeline import PipelineWork, Transformer
from tests.simulation.stage import play, play_alone
from tests.simulation.waiting import eventually

WIDE = topics.KEPT[1]


@pytest.mark.parametrize("seed", range(3))
def test_an_undecided_record_holds_readers_up_through_every_server(seed, monkeypatch):
    async def script(world, cluster, client):
        async def end_when_told(log, *arguments, **options):
            ending.set()
            await eventually(told.is_set, "the script does not go on")
            return await end(log, *arguments, **options)

        async def append_everywhere():
            for partition in range(topics.PARTITIONS[WIDE]):
                await client.append(WIDE, partition=partition)

        end, ending, told = Log.end, asyncio.Event(), asyncio.Event()
        monkeypatch.setattr(Log, "end", end_when_told)
        await append_everywhere()
        first = await client.tail()
        writes = client.begin_together([(WIDE, None, p) for p in range(topics.PARTITIONS[WIDE])])
        committing = asyncio.create_task(client.commit(writes))
        await eventually(ending.is_set, "the transaction does not get to its end")
        await append_everywhere()
        readers = [Client(world, client.host, 2, [server.address]) for server in world.servers]
        asked = [reader.log.record_at(first + n) for reader in readers for n in range(len(writes))]
        outcomes = await asyncio.gather(*asked, return_exceptions=True)
        assert all(isinstance(outcome, Unavailable) for outcome in outcomes), outcomes
        told.set()
        await committing
        assert len((await client.read(WIDE)).records) == 3 * len(writes)

    play(script, servers=4, seed=seed)


@pytest.mark.parametrize("copies", [1, 3])
@pytest.mark.parametrize("moves", [False, True])
def test_late_copies_of_a_commit_do_not_end_the_next_transaction(moves, copies):
    async def script(world, cluster, client):
        def home():
            state = cluster.state
            return state.primary_of(state.topics[INTERNAL_PREFIX + COORDINATOR].partitions[0])

        worker = Transformer(PipelineWork(world, calm=True), client, client.host, "x", hostile=False)
        await worker.init()
        writes, first = await worker.produce([b"committed"]), home()
        for _ in range(copies):  # each is given up, and sent again on a new connection
            await worker._kafka._exchange(address := cluster.server(first).address, metadata_request(WIDE))
            worker._kafka._connections[address].transport.stall(20)
            assert await worker._kafka._exchange(address, commit_of(worker)) is None
        await worker.end(writes, commit=True)
        await worker.produce([b"aborted"])
        for number in (first, 1 - first) if moves else ():  # away and back, so it forgets all but its log
            await client.log.undrain_server(1 - number)
            await client.log.drain_server(number)
            await eventually(lambda n=number: home() == 1 - n, "the coordinator stays")
        await asyncio.sleep(20)
        await worker.end([], commit=False)
        assert len((await client.read()).records) == 1
        assert world.seen["late call refused"] >= copies

    def commit_of(worker):
        return CLASSES["EndTxnRequest"](version=2, committed=True, **worker._identity())

    play(script, servers=2, replicas=1)


def test_a_transaction_takes_its_partitions_in_several_cuts_and_up_to_a_limit(monkeypatch):
    async def script(world, server, client):
        worker = Transformer(PipelineWork(world, calm=True), client, client.host, "x", hostile=False)
        await worker.init()
        for _ in range(2):  # the first gives its share of the limit back
            await add(worker, WIDE)
            [found] = server.log.state.transactions.values()
            assert partitions_of(server.log.state, found) == {WIDE: list(range(topics.PARTITIONS[WIDE]))}
            with pytest.raises(Refused):
                await add(worker, topics.TRIMMED)
            await worker.end([], commit=False)

    async def add(worker, topic):
        fields = worker._identity() | {"topics": [(topic, list(range(topics.PARTITIONS[topic])))]}
        await worker._kafka.coordinate(
            "AddPartitionsToTxn", **{f"v3_and_below_{name}": value for name, value in fields.items()}
        )

    monkeypatch.setattr("plait.machines.coordinator.transactions.PARTITIONS_PER_CHANGE", 1)
    monkeypatch.setattr("plait.log.transactions.MAX_ADDED_PARTITIONS", topics.PARTITIONS[WIDE])
    play_alone(script)


def test_the_status_names_a_transaction_that_stays_open(capsys):
    async def script(world, cluster, client):
        worker = Transformer(PipelineWork(world, calm=True), client, client.host, "a\nb", hostile=False)
        await worker.init()
        writes = await worker.produce([b"x"])
        assert not (await client.log.status()).long_transactions
        await asyncio.sleep(12)
        for server in world.servers:
            print_status(await Client(world, client.host, 2, [server.address]).log.status())
            said = capsys.readouterr().out.splitlines()
            [line] = [line for line in said if line.startswith("transaction: 'a\\nb' has been open for 1")]
            assert f"readers of {writes[0].topic} wait" in line
        await worker.end(writes, commit=True)
        assert not (await client.log.status()).long_transactions

    play(script, servers=2)
