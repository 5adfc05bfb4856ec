"""Available objects and flake ids through partitions, crashes, losses of power and clocks that jump."""

import asyncio
import re
from collections import Counter, defaultdict
from contextlib import ExitStack, suppress
from copy import deepcopy
from dataclasses import replace
from itertools import count, product
from unittest.mock import patch

import pytest

from plait.available import flakes, writes
from plait.available.causality import Version, server_of
from plait.available.exchange import Exchange
from plait.available.service import Available
from plait.client.aio import AsyncLog
from plait.client.available.handle import View
from plait.client.available.policies import ConcurrentValues
from plait.client.session import Options
from plait.errors import OutcomeUnknown, Unavailable
from plait.storage.journal import Journal
from tests.simulation import knobs
from tests.simulation.cluster import Cluster
from tests.simulation.cluster_faults import ClusterFaults
from tests.simulation.disk import SimulatedFile
from tests.simulation.etcd import NAME as ETCD
from tests.simulation.history import NEVER, Violation, require
from tests.simulation.scenario import judged
from tests.simulation.waiting import as_client, eventually, insist

SMALL_CONSTANTS = {
    "plait.available.draft.SLICE_KEYS": [1, 3],
    "plait.available.exchange.PAGE_BYTES": [1, 2000],
    "plait.available.reads.PAGE_BYTES": [3000],
    "plait.available.replica.SLICE_KEYS": [1, 3],
    "plait.available.upkeep.MAX_TOMBSTONES": [0, 2],
}
DAY_MS = 86_400_000


class Stage:
    def __init__(self, world):
        self.world = world
        limits = knobs.small_cluster_limits(world.random("limits"))
        self.cluster = Cluster(world, replace(limits, scrub_seconds=1e6), replicas=2)
        self.servers = world.servers
        self.services = {}  # by the token of the directory

    def replica(self, server):
        return self.services[server.log.state.owner]._replica

    async def at(self, servers, script, timeout=10):
        """Run a script with a new client, which reaches just these servers."""
        host = self.world.add_host(f"client-{len(self.world.hosts)}")
        self.confine(host, servers)

        async def run():
            async with AsyncLog(Options(host, [server.address for server in servers], timeout)) as log:
                return await script(log)

        task = host.spawn(run())
        await eventually(task.done, "a client made no progress")
        return task.result()

    def confine(self, host, servers):
        blocked = self.world.network.blocked
        blocked -= {(host.name, server.host.name) for server in servers}
        blocked |= {(host.name, server.host.name) for server in self.servers if server not in servers}

    async def split(self, these, those):
        """etcd is with `those`."""
        pairs = set(product([s.host.name for s in these], [ETCD, *(s.host.name for s in those)]))
        self.world.network.blocked |= pairs | {(b, a) for a, b in pairs}
        await asyncio.sleep(3)

    async def reboot(self, server):
        server.crash(power=True)
        await eventually(lambda: server.log, "a server does not start")

    async def heal(self):
        """Returns when all hold the same, with no more metadata than they must."""
        self.world.network.blocked.clear()

        def contents(replica):
            return replica.seen, {(v.object, v.key, v.dot, v.value) for cell in replica.cells() for v in cell}

        def agree():
            if not all(server.log for server in self.servers):
                return False
            first, *others = (contents(self.replica(server)) for server in self.servers)
            return all(other == first for other in others)

        def are_small():
            members = {server.log.state.owner for server in self.servers}
            for replica in map(self.replica, self.servers):
                counters = [cell for cell in replica.cells() if cell[0].object.startswith("counter:")]
                for runs in (replica.seen.time.counts, *([v.run for v in cell] for cell in counters)):
                    tokens = [int(server_of(run), 16) for run in runs]
                    if replica.tombstones or any(tokens.count(token) > 1 for token in members):
                        return False
            return True

        await eventually(agree, "the replicas do not converge", 30)
        await eventually(lambda: agree() and are_small(), "metadata is not bounded", 30)


def play(script, seed=0, servers=3):
    with ExitStack() as stack, judged(seed) as world:
        stage, begin = Stage(world), Available.__init__

        def noted(service, store, state, *args, **options):
            stage.services[state.owner] = service
            begin(service, store, state, *args, **options)

        async def main():
            await stage.cluster.start(servers)
            await script(stage)

        knobs.shrink_constants(world.random("available"), stack, SMALL_CONSTANTS)
        stack.enter_context(patch("plait.available.files.MIN_GARBAGE_BYTES", 2000))
        stack.enter_context(patch("tests.simulation.server.MAX_OPEN_FILES", 12))
        stack.enter_context(patch.object(Available, "__init__", noted))
        for module in ("settings", "peers", "member"):
            stack.enter_context(
                patch(f"plait.cluster.{module}.HEARTBEAT_SECONDS", knobs.SLOW_HEARTBEAT_SECONDS)
            )
        world.run(main())


def writing(name):
    async def script(log):
        await log.available.counter("hits").add(1)
        await log.available.set("tags").add(name)
        return [await log.ids("orders").next() for _ in range(300)]

    return script


async def totals(log):
    return await log.available.counter("hits").get(), await log.available.set("tags").members()


def test_both_sides_work_without_etcd_and_through_restarts():
    async def script(stage):
        a, b, c = stage.servers
        ids = await stage.at([a], writing("before"))
        await stage.heal()
        await stage.split([a], [b, c])
        stage.world.etcd.has_quorum = False
        for round, server in product(range(3), (a, b)):
            ids += await stage.at([server], writing(f"{server.address} {round}"))
            server.host.skews_ms.append(-round * DAY_MS)
            await stage.reboot(server)
        await stage.at([a], lambda log: log.available.set("tags").discard("before"))
        assert [(await stage.at([server], totals))[0] for server in (a, b)] == [4, 4]
        stage.world.etcd.has_quorum = True
        await stage.heal()
        hits, tags = await stage.at([c], totals)
        assert (hits, len(tags), "before" in tags, len(set(ids))) == (7, 6, False, 7 * 300)

    play(script)


def test_an_add_beats_a_concurrent_discard_and_each_policy_has_its_winner():
    def putting(value):
        async def script(log):
            for merge in ("keep_all", "latest", "put_if_absent", "larger_side"):
                await log.available.map(merge, merge=merge).put("k", value)

        return script

    async def winners(log):
        with pytest.raises(ConcurrentValues) as conflict:
            await log.available.map("keep_all").get("k")
        maps = [log.available.map(merge, merge=merge) for merge in ("latest", "put_if_absent", "larger_side")]
        maps.append(log.available.map("keep_all", merge="+".join))
        return conflict.value.values, *[await map.get("k") for map in maps]

    async def script(stage):
        a, b, c, d = stage.servers
        await stage.at([a], writing("x"))
        await stage.heal()
        await stage.split([a], [b, c, d])
        await stage.split([d], [b, c])
        for server, value in ((a, "first"), (b, "larger"), (d, "last")):
            await stage.at([server], putting(value))
        await stage.at([a], writing("x"))
        await stage.at([b], lambda log: log.available.set("tags").discard("x"))
        await stage.heal()
        everything = ["first", "larger", "last"]
        assert await stage.at([c], winners) == (everything, "last", "first", "larger", "+".join(everything))
        assert await stage.at([c], totals) == (2, {"x"})

    play(script, servers=4)


def test_latest_follows_cause_and_not_a_slow_clock():
    async def script(stage):
        a, b, c = stage.servers
        b.host.skews_ms.append(-DAY_MS)
        await stage.split([a], [b, c])

        async def moving(log):
            await log.available.map("m", merge="latest").put("k", "cause")
            stage.confine(log._options.runtime, [b])
            await asyncio.sleep(1)  # so that the dead connection is found before the put is sent
            await log.available.map("m", merge="latest").put("k", "effect")

        await stage.at([a], moving)
        await stage.heal()
        assert await stage.at([c], lambda log: log.available.map("m", merge="latest").get("k")) == "effect"

    play(script)


def test_min_servers_stops_the_smaller_side_even_just_after_a_restart():
    def adding(log):
        return log.available.counter("hits", min_servers=2).add()

    async def script(stage):
        a, b, c = stage.servers
        assert await stage.at([a], adding) == 1
        await stage.split([a], [b, c])
        for _ in range(2):
            with pytest.raises(Unavailable, match="needs 2 servers"):
                await stage.at([a], adding, timeout=5)
            await stage.reboot(a)
        assert await stage.at([a, b], adding) == 2

    play(script)


def test_a_client_that_changes_sides_never_reads_an_older_state():
    async def script(stage):
        a, b, c = stage.servers
        await stage.split([a], [b, c])

        async def moving(log):
            hits, tags = log.available.counter("hits"), log.available.set("tags")
            await writing("x")(log)
            stage.confine(log._options.runtime, [b])
            assert (await hits.get(), await hits.add(10)) == (1, 11)
            await tags.add("y")
            for call in (tags.members, lambda: tags.discard("x")):
                with pytest.raises(Unavailable, match="accept_older"):
                    await call()
            assert await log.available.set("another").members() == set()
            await tags.accept_older()
            assert await tags.members() == {"y"}

        await stage.at([a], moving)

    play(script)


@pytest.mark.parametrize("restarts", [False, True])
def test_a_server_that_is_removed_while_cut_off_hands_over(restarts):
    async def script(stage):
        a, b, c = stage.servers
        number, a.dismissed = a.log.state.me, True
        await stage.split([a], [b, c])
        for name in range(8):
            await stage.at([a], writing(name))
        await stage.at([b, c], lambda log: insist(lambda: log.remove_server(number)))
        if restarts:
            await stage.reboot(a)
        stage.world.network.blocked.clear()
        await eventually(lambda: a.down_until == NEVER, "the removed server goes on")
        stage.world.retire(a)
        await stage.heal()
        assert await stage.at([c], totals) == (8, set(range(8)))

    play(script)


def test_a_drained_server_sends_its_writers_elsewhere():
    async def script(stage):
        a, b, c = stage.servers

        async def draining(log):
            await writing("before")(log)
            await log.drain_server(a.log.state.me)
            await asyncio.sleep(1)
            await writing("after")(log)
            stage.world.retire(a)

        with patch("plait.available.exchange.PULL_PAUSE_SECONDS", 0.5):
            await stage.at([a, b, c], draining)
        await asyncio.sleep(3)
        assert await stage.at([b], totals) == (2, {"before", "after"})

    play(script)


def test_a_server_that_stops_leaves_its_writes_with_another():
    async def script(stage):
        a, b, _ = stage.servers

        async def last_words(log):
            await log.available.counter("hits").add()
            await asyncio.sleep(0.1)
            await writing("last")(log)
            a.down_until = NEVER
            a.stop()

        with patch("plait.available.exchange.PULL_PAUSE_SECONDS", 1.5):
            await stage.at([a], last_words)
            await eventually(lambda: not a.log, "the server goes on")
        await asyncio.sleep(3)
        assert await stage.at([b], totals) == (2, {"last"})

    play(script)


@pytest.mark.parametrize("wiped", [False, True])
def test_a_restored_or_wiped_copy_reuses_no_dot_and_revives_nothing(wiped):
    async def script(stage):
        a, b, c = stage.servers
        await stage.at([a], writing("gone"))
        await stage.heal()
        copy = {n: deepcopy(inode) for n, inode in a.drive.files.items() if n.startswith("available-")}
        for name in range(3):
            await stage.at([a], writing(name))
        await stage.at([b], lambda log: log.available.set("tags").discard("gone"))
        await stage.heal()
        await stage.split([b, c], [a])
        a.crash()
        a.drive.change_names({name: None for name in a.drive.files if name.startswith("available-")})
        a.drive.change_names({} if wiped else copy)
        await eventually(lambda: a.log, "a server does not start")
        await stage.at([a], writing("after"))
        await eventually(stage.services[a.log.state.owner]._has_joined, "the server with etcd stays out")
        await asyncio.sleep(3)
        await stage.heal()
        assert await stage.at([a], totals) == (5, {0, 1, 2, "after"})

    play(script)


def test_a_full_disk_refuses_writes_and_serves_reads():
    async def script(stage):
        a = stage.servers[0]
        await stage.at([a], writing("x"))
        await stage.heal()
        a.drive.fill(0)
        with pytest.raises(Unavailable, match="disk is full"):
            await stage.at([a], lambda log: log.available.set("tags").add_many(range(1000)), timeout=3)
        assert await stage.at([a], totals) == (1, {"x"})
        a.drive.free()
        await stage.at([a], writing("y"))
        await stage.reboot(a)
        assert await stage.at([a], totals) == (2, {"x", "y"})

    play(script)


def test_a_restart_moves_only_what_has_changed():
    async def script(stage):
        a, b, _ = stage.servers
        await stage.at([a], lambda log: log.available.set("tags").add_many(range(300)))
        await stage.heal()
        moved, merge = [], Exchange._merge
        with patch.object(Exchange, "_merge", lambda self, d: moved.extend(d.versions) or merge(self, d)):
            for server in (a, b, a):
                await stage.reboot(server)
                await stage.at([server], lambda log: log.available.set("tags").add("new"))
                await stage.heal()
        assert 3 <= len(moved) <= 20

    play(script)


# Seeded runs

ADDS_PER_COUNTER = (
    30  # each has a base-4 digit of its own, so a value shows which were counted, and how often
)


class Books:
    """What the clients asked, and were told."""

    def __init__(self):
        self.tickets = count()
        self.outcomes = {}  # by kind and ticket: "done", "refused" or "unknown"
        self.inserts = Counter()  # on the servers, by member
        self.ids = set()

    async def attempt(self, kind, ticket, call):
        self.outcomes[kind, ticket] = "unknown"
        try:
            await call
            self.outcomes[kind, ticket] = "done"
        except Unavailable:
            self.outcomes[kind, ticket] = "refused"

    def tickets_of(self, kind, *outcomes):
        return {ticket for (k, ticket), outcome in self.outcomes.items() if k == kind and outcome in outcomes}

    def check(self, kind, found, excused=frozenset()):
        require(self.tickets_of(kind, "done") - excused <= found, f"an acknowledged {kind} was lost")
        require(found <= self.tickets_of(kind, "done", "unknown"), f"a refused {kind} was made")


def counted(page, value):
    digits = [value >> 2 * place & 3 for place in range(ADDS_PER_COUNTER)]
    require(max(digits) <= 1, "an add was counted twice")
    return {page * ADDS_PER_COUNTER + place for place, digit in enumerate(digits) if digit}


class Worker:
    def __init__(self, stage, books, number):
        self.host = stage.world.add_host(f"worker-{number}")
        self._addresses = [server.address for server in stage.servers]
        self._addresses = self._addresses[number % 3 :] + self._addresses[: number % 3]
        self._books = books
        self.working = True

    def start(self):
        self.task = self.host.spawn(self._work())

    async def _work(self):
        random = self.host.random
        self._known = defaultdict(set)
        self._page = 0
        async with AsyncLog(Options(self.host, self._addresses, 3, connect_timeout=100)) as self._log:
            while self.working:
                steps = (self._count, self._count, self._tag, self._untag, self._shop, self._take_ids)
                with suppress(Unavailable, OutcomeUnknown):
                    await random.choice(steps)(self._log.available, self._books)
                await asyncio.sleep(random.expovariate(8))

    def _saw(self, what, found, excused=frozenset()):
        require(self._known[what] - excused <= found, f"a client's read of {what} went back")
        self._known[what] = found

    async def _count(self, available, books):
        ticket = sum(kind == "add" for kind, _ in books.outcomes)
        page, place = divmod(ticket, ADDS_PER_COUNTER)
        counter = available.counter(f"hits {page}")
        await books.attempt("add", ticket, counter.add(4**place))
        self._saw(counter.name, counted(page, await counter.get()))

    async def _tag(self, available, books):
        await books.attempt("insert", ticket := next(books.tickets), available.set("tags").add(ticket))
        members = await available.set("tags").members()
        self._saw("tags", members, books.tickets_of("discard", "done", "unknown"))

    async def _untag(self, available, books):
        if known := sorted(self._known["tags"] - books.tickets_of("discard", "done", "unknown")):
            ticket = self.host.random.choice(known)
            await books.attempt("discard", ticket, available.set("tags").discard(ticket))

    async def _shop(self, available, books):
        carts, key = available.map("carts", type=set[int]), self.host.random.randrange(3)
        cart = set().union(*await carts.get_all(key))
        self._saw(f"cart {key}", cart)
        await books.attempt("put", ticket := next(books.tickets), carts.put(key, cart | {ticket}))

    async def _take_ids(self, available, books):
        for _ in range(self.host.random.choice([1, 100])):
            id = await self._log.ids("orders").next()
            require(id not in books.ids and 0 <= id < 1 << 63, "an id was given twice")
            books.ids.add(id)


def simulate(seed, kinds=(), seconds=6):
    books, insert = Books(), writes.insert

    def noted_insert(draft, target, keys):
        books.inserts.update(keys)
        return insert(draft, target, keys)

    async def audit(client):
        available = client.log.available
        pages = range(len(books.tickets_of("add", "done", "refused", "unknown")) // ADDS_PER_COUNTER + 1)
        books.check(
            "add", set().union(*[counted(n, await available.counter(f"hits {n}").get()) for n in pages])
        )
        tags = available.set("tags")
        members = await tags.members()
        books.check("insert", members, books.tickets_of("discard", "done", "unknown"))
        for ticket in books.tickets_of("discard", "done") & members:
            require(books.inserts[tags._encode(ticket)] > 1, "a discarded member came back")
        carts = await available.map("carts", merge=lambda carts: set().union(*carts), type=set[int]).items()
        books.check("put", set().union(*dict(carts).values()))

    async def script(stage):
        world = stage.world
        workers = [Worker(stage, books, number) for number in range(4)]
        for worker in workers:
            worker.start()
        faults = ClusterFaults(world, workers)
        chosen = [getattr(faults, kind) for kind in kinds] or [
            *faults.some(),
            faults.split,
            faults.lose_power,
        ]
        world.network.unreliable = True
        await faults.inject(chosen, world.now + seconds)
        for worker in workers:
            worker.working = False
        await eventually(lambda: all(worker.task.done() for worker in workers), "a client hangs")
        for worker in workers:
            worker.task.result()
        await stage.heal()
        await as_client(world, audit)

    with patch.object(writes, "insert", noted_insert):
        play(script, seed)
    return books


@pytest.mark.parametrize("seed", range(6))
def test_a_seed_keeps_the_promises(seed):
    assert "done" in simulate(seed).outcomes.values()


def no_sync():
    append = Journal.append

    def unsynced(journal, *args):
        with patch.object(SimulatedFile, "sync") if "available" in str(journal._disk) else ExitStack():
            append(journal, *args)

    return patch.object(Journal, "append", unsynced)


def adds_sent_again():
    return patch("plait.client.available.courier._is_repeatable", lambda operation: True)


def no_memory_in_clients():
    note = View.note
    return patch.object(View, "note", lambda view, answer: (note(view, answer), view.reset())[0])


def no_reservation_of_ids():
    """With clocks that are before 2020, and so stand still."""
    return patch.multiple(
        flakes, RESERVED_MS=0, EPOCH_MS=1 << 62, Version=lambda *fields: Version(*fields[:4], b"")
    )


def no_retirement():
    return patch.object(Available, "_has_joined", lambda service: False)


BUGS = [
    (no_sync, ["lose_power"], "was lost|went back|given twice|damage.*among the files available"),
    (adds_sent_again, ["reset", "crash", "stall", "trap"], "counted twice"),
    (no_memory_in_clients, ["split", "crash"], "went back"),
    (no_reservation_of_ids, ["crash"], "given twice"),
    (no_retirement, ["crash"], "not bounded"),
]


@pytest.mark.parametrize(("bug", "faults", "symptom"), BUGS, ids=[bug.__name__ for bug, *_ in BUGS])
def test_a_planted_bug_is_caught(bug, faults, symptom):
    with bug():
        for seed in range(40):
            try:
                simulate(seed, faults)
            except Violation as violation:
                if re.search(symptom, str(violation), re.DOTALL):
                    return
    pytest.fail("no seed noticed")
