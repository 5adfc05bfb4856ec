"""The runtime of machines, shown with a toy one."""

import asyncio
from contextlib import suppress
from unittest.mock import patch

import pytest
from msgspec import Raw

from plait.client.transaction import Verdict, begin
from plait.cluster.joining import Joining, ask_once
from plait.errors import Conflict, Error, Invalid, NotNow, OutcomeUnknown
from plait.log.log import Log
from plait.machines import entries, host, replay, sessions
from plait.storage.limits import Limits
from plait.wire.messages import CallMachine
from plait.wire.topics import INTERNAL_PREFIX
from tests.simulation import etcd, topics, toy
from tests.simulation.client import Client
from tests.simulation.cluster import Cluster
from tests.simulation.stage import play, play_alone
from tests.simulation.test_stalls import cut_off
from tests.simulation.toy import Add, Get, ToyService, toy_of
from tests.simulation.waiting import PATIENT_TIMEOUT_SECONDS, as_client, eventually


@pytest.fixture(autouse=True)
def frequent_snapshots(monkeypatch):
    monkeypatch.setattr(host, "SNAPSHOT_AFTER_BYTES", 1000)
    monkeypatch.setattr(replay, "CHUNK_BYTES", 50)


def partition_of(state):
    return state.topics[INTERNAL_PREFIX + toy.NAME].partitions[0]


def home_of(cluster):
    return cluster.server(cluster.state.primary_of(partition_of(cluster.state)))


async def add_as_another(world, tokens):
    async def script(client):
        for token in tokens:
            await toy_of(client).command(Add(token))

    await as_client(world, script)


async def add_unanswered(client, token):
    """Returns once it is applied, with the client paused. The reply never arrives."""
    answer, done = ToyService.answer, asyncio.Event()

    async def unanswered(service, call, once):
        await answer(service, call, once)
        client.host.process.pause()
        done.set()
        await asyncio.Event().wait()

    async def add():
        return await toy_of(client).command(Add(token))

    with patch.object(ToyService, "answer", unanswered):
        adding = client.host.spawn(add())
        await eventually(done.is_set, "the command is not applied")
    return adding


def play_with_a_lost_reply(meanwhile):
    """Returns what the command of token 1 gave in the end, and the tokens."""
    found = []

    async def script(world, cluster, operator):
        client = client_elsewhere(world)
        await toy_of(operator).command(Add(0))
        adding = await add_unanswered(client, 1)
        await meanwhile(world, cluster)
        for socket in [socket for socket in world.network.sockets if socket.process is client.host.process]:
            socket.reset()
        client.host.process.resume()
        await eventually(adding.done, "the command has no outcome")
        found.extend([adding.exception() or adding.result(), await toy_of(operator).ask(Get())])

    play(script)
    return found


def client_elsewhere(world):
    return Client(world, world.add_host("elsewhere"), PATIENT_TIMEOUT_SECONDS)


async def snapshot_and_fail_over(world, cluster):
    end = partition_of(home_of(cluster).log.state).end.offset
    await add_as_another(world, range(2, 40))
    assert partition_of(cluster.state).start_offset >= end
    home = home_of(cluster)
    home.down_until = world.now + 5
    home.crash(power=True)


async def one_more_command(world, cluster):
    await add_as_another(world, range(2, 3))


@pytest.mark.parametrize(("meanwhile", "count"), [(one_more_command, 3), (snapshot_and_fail_over, 40)])
def test_a_command_whose_reply_is_lost_takes_effect_once(meanwhile, count):
    assert play_with_a_lost_reply(meanwhile) == [1, list(range(count))]


@pytest.mark.parametrize("then", [one_more_command, snapshot_and_fail_over])
def test_a_retry_after_its_session_has_expired_has_an_unknown_outcome_and_no_effect(then, monkeypatch):
    async def meanwhile(world, cluster):
        await asyncio.sleep(2)
        await then(world, cluster)

    monkeypatch.setattr(sessions, "SESSION_IDLE_MS", 1000)
    outcome, tokens = play_with_a_lost_reply(meanwhile)
    assert isinstance(outcome, OutcomeUnknown) and "no longer remembers" in str(outcome)
    assert tokens.count(1) == 1


def test_a_client_whose_session_has_expired_goes_on_with_new_commands(monkeypatch):
    async def script(world, cluster, client):
        await toy_of(client).command(Add(0))
        await asyncio.sleep(2)
        await add_as_another(world, [1])
        assert await toy_of(client).command(Add(2)) == 2

    monkeypatch.setattr(sessions, "SESSION_IDLE_MS", 1000)
    play(script)


@pytest.mark.parametrize("from_etcd_too", [False, True])
def test_a_deposed_home_refuses_a_fresh_read(from_etcd_too):
    async def script(world, cluster, client):
        await toy_of(client).command(Add(0))
        old = home_of(cluster)
        old.host.process.pause()
        others = [server.host.name for server in world.servers if server is not old]
        for other in others + [etcd.NAME] * from_etcd_too:
            cut_off(world, old.host.name, other)
        await toy_of(client).command(Add(1))
        get = CallMachine(toy.NAME, Raw(entries.encode(Get())), None)
        asking = asyncio.create_task(ask_once(client.host, str(old.address), get, None, 20))
        await asyncio.sleep(0.1)
        old.host.process.resume()
        with pytest.raises(NotNow, match=r"moved|another server|etcd"):
            await asking
        assert await toy_of(client).ask(Get()) == [0, 1]

    play(script)


def test_a_command_that_raises_does_not_poison_replay(monkeypatch):
    async def script(world, server, client):
        machine = toy_of(client)
        await machine.command(Add(0))
        with pytest.raises(Invalid, match="not this one"):
            await machine.command(Add(toy.REFUSED))
        with pytest.raises(Error, match="ZeroDivisionError"):
            await machine.command(Add(toy.BUGGY))
        await machine.command(Add(1))
        server.crash(power=True)
        assert await machine.command(Add(2)) == 2
        assert await machine.ask(Get()) == [0, 1, 2]
        assert len(bugs) == 2  # once live, and once in the replay

    bugs = []
    monkeypatch.setattr(replay.logger, "exception", bugs.append)
    play_alone(script)


@pytest.mark.parametrize("snapshots", [False, True])
def test_a_verdict_whose_marker_was_cut_off_finishes_by_itself(snapshots):
    async def never(*_, **__):
        await asyncio.Event().wait()

    async def commit(client):
        machine = toy_of(client)
        writes = client.begin_together([(topic, None, None) for topic in topics.KEPT])
        await client.commit(
            writes, Verdict(machine, lambda transaction: Add(0, transaction), lambda place: None)
        )

    async def script(world, cluster, operator):
        client = client_elsewhere(world)
        with patch.object(Log, "end", never):
            client.host.spawn(commit(client))
            while not await toy_of(operator).ask(Get()):
                pass
            client.host.crash()
            if snapshots:
                await snapshot_and_fail_over(world, cluster)
            else:
                home_of(cluster).crash(power=True)
        assert cluster.state.transactions
        assert len((await operator.read(*topics.KEPT)).records) == 2

    play(script)


def test_replay_after_a_restart_is_bounded_by_the_snapshot():
    async def script(world, server, client):
        machine = toy_of(client)
        for commands in (100, 500):
            for _ in range(commands):
                with pytest.raises(Invalid):  # so the history grows, and the state does not
                    await machine.command(Add(toy.REFUSED))
            server.crash()
            with patch.object(entries, "from_batch", side_effect=entries.from_batch) as read:
                await machine.ask(Get())
            assert 0 < read.call_count < 25

    play_alone(script)


def test_a_client_follows_a_machine_from_a_single_server_into_a_cluster():
    async def script(world, server, client):
        machine = toy_of(client)
        await machine.command(Add(0))
        cluster = Cluster(world, Limits(), replicas=1)
        cluster.enlist(server)
        await server.restart()
        assert await machine.command(Add(1)) == 1  # so it connects while it can learn of no other server
        await eventually(lambda: cluster.is_up(server), "it does not found its cluster")
        await cluster.start(1)
        await as_client(world, lambda operator: operator.log.drain_server(0))
        await eventually(lambda: cluster.state.primary_of(partition_of(cluster.state)) == 1, "it stays")
        assert await machine.command(Add(2)) == 2

    play_alone(script)


def test_a_server_that_is_founding_a_cluster_takes_no_verdict_with_its_batch():
    async def script(world, server, client):
        machine, prepare, ready = toy_of(client), Joining.prepare, host.Host.ready
        cluster = Cluster(world, Limits(), replicas=1)

        async def join_late(*arguments):
            await asyncio.sleep(0.3)
            return await prepare(*arguments)

        async def load_until_joined(its_host):
            await eventually(lambda: cluster.is_up(server), "it does not found its cluster")
            await ready(its_host)

        async def refuse_again():
            raise Conflict("the partition's next offset is 1, not 7")

        await client.log.append("t", "first")
        await machine.command(Add(0))
        writer, transaction = await begin(session := client.log._live(), machine, 60)
        piece, _ = session.outbox.inbox.lone_slice("t", "second", None, None, None, None, None, False)
        piece.writer = writer
        batch = session.outbox.producer.only_batch(piece)
        batch.expect_offset = 7  # so it is refused
        machine._channel = session.servers.any  # as if its lookup had come before the restart
        cluster.enlist(server)
        with (
            patch.object(Joining, "prepare", join_late),
            patch.object(host.Host, "ready", load_until_joined),
        ):
            await server.restart()
            with suppress(OutcomeUnknown):
                assert await machine.command_with(batch, Add(1, transaction), refuse_again) is None
        await eventually(lambda: cluster.is_up(server), "it does not found its cluster")
        assert await machine.ask(Get()) == [0]

    play_alone(script)
