"""Spoilt copies of what servers say to each other.

Servers trust each other, so a claim that is false but makes sense is beyond this. No other may meet a bug,
least of all once it is stored, since every start would then meet it again.
"""

import asyncio
import re
from unittest.mock import patch

import pytest
from msgspec import msgpack

from plait.available import exchange, writes
from plait.available import messages as a
from plait.available.causality import Context, run_after, server_name
from plait.available.draft import Draft
from plait.available.replica import Replica, Step
from plait.clocks.vector import VectorTime
from plait.cluster import messages as c
from plait.cluster.joining import ask_once
from plait.errors import Corrupt, Error, Invalid
from plait.log import queries as q
from plait.log.catalog import apply_changes
from plait.log.state import State
from plait.ordering import changes
from plait.ordering.cut import Proposal
from plait.ordering.sequencer import Durable
from plait.transport.link import Link
from plait.wire import native
from plait.wire.batch import are_whole, batches_in
from plait.wire.frames import LENGTH
from plait.wire.messages import TransactionId
from plait.wire.topics import Compaction, Pin, Retention
from plait.wire.users import UserEdit
from tests.batches import altered, batch
from tests.fuzz.mutations import damaged, refused_only_by, rounds, spoilt
from tests.simulation import probes, topics
from tests.simulation.stage import play

KEPT = topics.KEPT[1]
HEADER_BYTES = 14
NOT_OPENED = 1000  # a shard


def calls_to(state):
    """As they stand, they change nothing."""
    topic = state.topics[KEPT]
    key, shard, cut = topic.partitions[0].key, topic.partitions[0].shard, state.head.cut
    stay, seen = q.Stay(shard, key, 0, 3), Context(VectorTime({"run": 1}), {"server": "run"})
    return [
        q.Scan(cut, [shard], q.Selection([topic.number], {key: 0}, True), 0, state.head.tail, 1000),
        q.Fetch(cut, [(stay, 1000)], 1000, committed=True),
        q.FindTime(cut, stay, 5, state.head.tail),
        q.FindStart(cut, stay, q.Bounds(2, 2, 2, 2, 2)),
        q.FindPosition(cut, stay),
        q.Ends(cut, [key]),
        q.Inspect(cut),
        c.Heartbeat(1, news=True),
        c.Replicate(state.servers[state.me].incarnation, NOT_OPENED, 5, [key], memoryview(batch(b"a"))),
        c.Report({state.me: {shard: Durable(0, {topic.number: 0})}}, relayed=False),
        c.Announce(c.Announce.encode(state.boxed_cuts[cut]), [0, 1, 2]),
        c.Propose(Proposal(changes.ReleaseBackup(1), 1), cut),
        c.GetSnapshot(),
        c.DialBack(state.servers[0].address, 1),
        c.GetDurable(),
        c.RebuildBox([1]),
        a.Pull(1, seen, wait=False),
        a.PullMore(1, 1, 1),
        a.GetSeen(),
        a.Push(a.Page(1, 0, 0, a.Delta(Context(), Context(), Context(), False, []))),
    ]


def test_a_cluster_outlasts_spoilt_calls(rng, outcomes):
    async def send(client, server, call):
        frame = native.encode_request(1, call)
        frame = frame[LENGTH.size : HEADER_BYTES] + spoilt(bytes(frame[HEADER_BYTES:]), rng)
        link = Link(server.address, lambda: 60)
        await client.host.connect(*server.address, link)
        link.tell(LENGTH.pack(len(frame)) + frame)
        await asyncio.sleep(0.01)
        outcomes["refused" if link.lost else "taken"] += 1
        link.drop("done")

    async def script(world, cluster, client):
        for _ in range(5):
            await client.append(KEPT, partition=0)
        await client.log.available.counter("kept").add(1)
        state = cluster.state
        server = cluster.server(state.primary_of(state.topics[KEPT].partitions[0]))
        calls = calls_to(server.log.state)
        families = (q.Query, c.PeerCall, a.ExchangeCall)
        assert set(map(type, calls)) == {kind for family in families for kind in family.__subclasses__()}
        for call in calls * rounds(60):
            await send(client, server, call)
        for server in world.servers:  # so that they replay whatever they took
            server.crash()
        await cluster.until_whole()
        assert (await client.append(KEPT, partition=0)).outcome == "stored"
        assert len((await client.read(KEPT)).records) == 6
        assert await client.log.available.counter("kept").get() == 1

    with patch.dict(probes.EXPECTED_LOGS, {"spoilt call": "closing the connection"}):
        play(script)


def test_a_peers_batches_are_split_or_refused_whatever_their_lengths(rng, outcomes):
    def split(data):
        try:
            return [found for _, found in batches_in(memoryview(data))]
        except Corrupt as error:
            assert not are_whole(memoryview(data))
            return error

    good = batch(b"a") + batch(b"b", b"c")
    assert split(good) == [batch(b"a"), batch(b"b", b"c")]
    endless = altered(batch(b"a"), length=-12)
    for data in [endless, good[:-1], good + b"x", *(damaged(good, rng) for _ in range(rounds(500)))]:
        found = split(data)
        outcomes["refused" if isinstance(found, Corrupt) else "taken"] += 1
        assert isinstance(found, Corrupt) or b"".join(found) == data


def join(number):
    return changes.Join(10 + number, 0, 1, f"host:{number}", "zone", 1, 2)


HISTORY = [
    *map(join, range(4)),
    *map(changes.MarkUp, range(4)),
    changes.AddShard(1, (0, 1)),
    changes.AddShard(2, (1, 2)),
    changes.CreateTopic("t", 1, 2, Retention(compaction=Compaction()), Pin(zone="zone")),
    changes.FinalizeShard(0),
    changes.BeginTransaction(1, 0, 1000, None),
]
CHANGES = [
    changes.AddShard(3, (2, 3)),
    changes.FinalizeShard(1),
    changes.AddCopy(0, 2),
    changes.CreateTopic("new", 2, 2, Retention(1, 1, Compaction()), Pin(servers=(1,)), {"a": "b"}),
    changes.ConfigureTopic(1, {"ms": 1}, 0, Pin(servers=(1,)), Compaction(), {"a": "b"}),
    changes.GrowTopic(1, 3),
    changes.DeleteTopic(1),
    changes.TrimTopic(1, [changes.NewStart(1, 1, 1, 1)]),
    changes.HoldTopic(1, "name", 0),
    changes.HandOver([changes.Handed(0, 0, changes.Progress(offset=1))]),
    changes.BeginTransaction(2, 0, 1000, 0),
    changes.AddPartitions(3, 0, 1000, 0, name="name", partitions=[("t", 1)]),
    changes.EndTransaction(TransactionId(1, 0, 0), commit=False),
    changes.Swept(1, 0, {0: changes.Sweep(1, 1)}, 1),
    changes.Unswept(1),
    changes.EditUser(UserEdit(name="name", after=0, version=1, verifiers={}, grants=())),
    changes.HoldBackup(1, 0, tables=True),
    changes.ReleaseBackup(1),
    join(4),
    changes.MarkDown(1),
    changes.MarkUp(1),
    changes.SetRole(3, "draining"),
    changes.TakeOver(1),
    changes.Prune(1),
    changes.Recovered(),
]


@pytest.mark.parametrize("change", CHANGES, ids=lambda change: type(change).__name__)
def test_any_change_that_can_be_proposed_can_be_applied(change, rng, outcomes):
    """It is judged only once it is in a cut, which no server can then pass by."""
    state = State("log", 10)
    assert not any(isinstance(result, Error) for result in apply_changes(state, HISTORY))
    before, packed = state.checkpoint(), msgpack.encode(c.Propose(Proposal(change), 0))
    assert not isinstance(apply_changes(state, [change])[0], Error)
    for _ in range(rounds(100)):
        with refused_only_by(Invalid, data := spoilt(packed, rng), outcomes):
            proposed, state = native.decode_call(data, c.PeerCall).proposal.change, State.restore(before)
            apply_changes(state, [proposed, changes.AddShard(9, (2, 0)), changes.MarkDown(2)])
            state = State.restore(state.checkpoint())
            for shard in state.shards.values():
                assert state.holders(shard)
            assert all(re.fullmatch(r"(?s).+:\d+\s*", server.address) for server in state.members())


def test_the_table_has_each_change():
    assert set(map(type, CHANGES)) == set(changes.Change.__args__)


class Server:
    """Its available objects, without the disk."""

    def __init__(self, token):
        self.replica, self._run = Replica(), run_after(server_name(token), 1, 1)
        self.commit(write_all)

    def commit(self, plan, *arguments):
        list(plan(draft := Draft(self.replica, lambda _: self._run), *arguments) or ())
        if step := draft.step():
            list(self.replica.apply(msgpack.decode(msgpack.encode(step), type=Step)))

    def merge(self, delta):
        list(exchange.check(delta))
        self.commit(Draft.merge, delta)


def write_all(draft):
    counter, members, entries = (a.Target(kind, kind) for kind in ("counter", "set", "map"))
    writes.add(draft, counter, 1)
    writes.insert(draft, members, [b"a", b"b"])
    writes.remove(draft, members, [b"a"], None)
    writes.put(draft, a.Put(entries, b"k", b"v", None, None), 1, 1)


def test_a_replica_stays_in_order_whatever_delta_it_takes(rng, outcomes):
    other = Server(1)
    packed = msgpack.encode(a.Push(a.Page(1, 0, 4, other.replica.delta(Context()))))
    other.commit(write_all)
    for _ in range(rounds(2000)):
        replica = (server := Server(2)).replica
        with refused_only_by((Invalid, Corrupt), data := spoilt(packed, rng), outcomes):
            server.merge(native.decode_call(data, a.ExchangeCall).page.delta)
            server.merge(other.replica.delta(replica.seen))
            server.commit(write_all)
            for first, *_ in replica.cells():
                server.commit(Draft.set, first.object, first.key, ())
            assert not (replica.bytes or replica.versions or replica.tombstones or replica._by_run)


def test_a_server_refuses_a_delta_that_contradicts_itself():
    async def script(world, cluster, client):
        delta = Server(1).replica.delta(Context())
        delta.versions[1].number = delta.versions[0].number
        with pytest.raises(Corrupt, match="contradict"):
            push = a.Push(a.Page(1, 0, len(delta.versions), delta))
            await ask_once(client.host, str(world.servers[0].address), push, None, 5)
        assert await client.log.available.counter("counter").get() == 0

    play(script)
