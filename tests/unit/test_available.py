"""Available objects and flake ids on one real server: their calls, their limits and their files."""

import asyncio
import os
import threading
import time
from unittest.mock import patch

import msgspec
import pytest

import plait
from plait.available import flakes
from plait.available import messages as m
from plait.client.available.courier import Courier
from plait.client.available.maps import AsyncAvailableMap
from plait.clocks.hybrid import HybridTime
from plait.log.verify import verify
from plait.runtime.disk import LocalDisk


class Item(msgspec.Struct, frozen=True):
    name: str
    count: int


@pytest.fixture
def log(plait_log):
    return plait_log


@pytest.fixture
def other(log):
    with plait.connect(log.address) as client:
        yield client


def test_a_counter_counts(log, other):
    hits = log.available.counter("hits")
    assert (hits.get(), hits.add(), hits.add(5), hits.add(-10)) == (0, 1, 6, -4)
    assert other.available.counter("hits").add(4) == hits.get() == 0
    hits.add(3)
    hits.clear()
    assert (hits.get(), log.available.list()) == (0, [])


def test_a_counter_refuses_to_overflow(log):
    hits = log.available.counter("hits")
    hits.add(2**63 - 1)
    for amount in (1, 2**63, -(2**64)):
        with pytest.raises(plait.Invalid, match="overflow"):
            hits.add(amount)
    with pytest.raises(TypeError, match="float"):
        hits.add(1.5)
    assert hits.add(-(2**63)) == -1


def test_a_set_holds_members(log):
    tags = log.available.set("tags")
    tags.add_many(["a", 1, ("x", 2), b"raw", None, "a"])
    tags.discard(1)
    tags.discard("never there")
    assert tags.members() == {"a", ("x", 2), b"raw", None}
    assert "a" in tags and 1 not in tags
    items = log.available.set("items", type=Item)
    items.add(Item("pen", 2))
    assert items.members() == {Item("pen", 2)}


def test_large_objects_come_in_pages(log):
    numbers, blobs = log.available.set("numbers"), log.available.map("blobs")
    numbers.add_many(range(12_000))
    numbers.discard_many(range(0, 12_000, 2))
    assert numbers.members() == set(range(1, 12_000, 2))
    numbers.clear()
    values = {n: bytes([n]) * 250_000 for n in range(20)}
    for key, value in values.items():
        blobs.put(key, value)
    assert (dict(blobs.items()), numbers.members()) == (values, set())

    async def read_at_once():
        async with plait.aconnect(log.address) as client:
            return await asyncio.gather(*map(client.available.map("blobs").get, list(values) * 2))

    with patch.object(Courier, "_deliver", autospec=True, side_effect=Courier._deliver) as requests:
        assert asyncio.run(read_at_once()) == list(values.values()) * 2
    assert requests.call_count >= 4  # 10 MB, in replies of about 2 MiB


def test_values_that_a_failed_read_did_not_give_are_not_replaced(log, other):
    mine, theirs = log.available.map("m"), other.available.map("m")
    for key in ("conflict", "a", "z", "text"):
        theirs.put(key, "theirs")
    mine.put("conflict", "mine")
    with pytest.raises(plait.ConcurrentValues):
        mine.items()
    with pytest.raises(plait.WrongType):
        log.available.map("m", type=int).get("text")
    for key in ("conflict", "a", "z", "text"):
        mine.put(key, "new")
    both = ["theirs", "new"]
    assert dict(theirs.all_items()) == {"conflict": ["new"], "a": both, "z": both, "text": both}


def test_a_put_during_a_listing_is_replaced_by_the_next(log):
    pages, mine = AsyncAvailableMap._pages, log.available.map("m")

    async def then_put(handle):
        async for page in pages(handle):
            yield page
        await handle.put("k", 1)

    mine.put("k", 0)
    with patch.object(AsyncAvailableMap, "_pages", then_put):
        assert mine.items() == [("k", 0)]
    mine.put("k", 2)
    assert mine.get_all("k") == [2]


def test_keep_all_drops_only_what_the_writer_has_seen(log, other):
    mine, theirs = log.available.map("carts"), other.available.map("carts")
    mine.put("k", "first")
    mine.put("k", "second")
    assert theirs.get("k") == "second"
    theirs.put("k", "theirs")
    mine.put("k", "mine")
    mine.put("k", "mine again")
    with pytest.raises(plait.ConcurrentValues) as conflict:
        theirs.get("k")
    assert (conflict.value.key, conflict.value.values) == ("k", ["theirs", "mine again"])
    assert [(info.name, info.entries, info.conflicts) for info in log.available.list()] == [("carts", 1, 1)]
    theirs.put("k", "both")
    assert (mine.all_items(), mine.get("absent", 7)) == ([("k", ["both"])], 7)
    theirs.put("k", "unseen")
    mine.delete("k")
    assert mine.get("k") == "unseen"
    mine.delete("k")
    assert theirs.items() == []


def test_replacing_keeps_the_threads_of_one_client_apart(log):
    carts = log.available.map("carts")
    carts.put("k", 0)
    first, second = carts.get_all("k"), carts.get_all("k")
    carts.put("k", 1, replacing=first)
    carts.put("k", 2, replacing=second)
    assert carts.get_all("k") == [1, 2]
    assert log.available.map("carts", merge=sum).get("k") == 3


@pytest.mark.parametrize("merge", ["latest", "put_if_absent", "larger_side"])
def test_the_other_policies_overwrite(log, other, merge):
    log.available.map("m", merge=merge).put("k", 1)
    other.available.map("m", merge=merge).put("k", 2)
    assert log.available.map("m").get_all("k") == [2]


def test_bad_input_changes_nothing(log):
    available = log.available
    carts, tags = available.map("carts", type=dict[str, int]), available.set("tags")
    carts.put("k", {"pen": 1})
    tags.add("a")
    deep = []
    for _ in range(200):
        deep = [deep]
    before = available.list()
    for call, words in [
        (lambda: carts.put("k", {"pen": "two"}), "Expected `int`"),
        (lambda: available.map("carts").put("k", object()), "cannot be stored"),
        (lambda: available.map("carts").put("k", deep), "nested"),
        (lambda: available.map("carts").put("k", bytes(300_000)), "limit is 262144"),
        (lambda: carts.put("k" * 5000, {}), "limit is 4096"),
        (lambda: carts.put("k", {}, replacing=[]), "get_all"),
        (lambda: tags.add_many(["b", {"a": 1}]), "hashable"),
        (lambda: tags.add_many("ab"), "not one str"),
        (lambda: tags.discard_many("ab"), "not one str"),
        (lambda: available.counter("tags").add(1), "is an available set, not a counter"),
        (lambda: available.set("carts").members(), "is an available map, not a set"),
        (lambda: available.map("carts", type=str).get("k"), "cannot be read"),
        (lambda: available.map("m", merge="newest"), "keep_all"),
        (lambda: available.set("s", min_servers=0), "at least 1"),
        (lambda: available.set("s", protect="all"), "writes"),
        (lambda: available.counter(""), "name"),
    ]:
        with pytest.raises(plait.Invalid, match=words):
            call()
    assert (available.list(), carts.get("k"), tags.members()) == (before, {"pen": 1}, {"a"})


def test_calls_that_no_handle_makes_are_refused(log):
    async def call(operation):
        async with plait.aconnect(log.address) as client:
            await client._live().part(Courier, "").call(operation)

    for operation in [
        m.Add(m.Target("set", "s"), 1),
        m.Insert(m.Target("set", "s"), [b"k"] * 5000),
        m.Insert(m.Target("set", "s"), []),
        m.Put(m.Target("map", "m"), b"k", b"v", None, HybridTime(2**63, 2**64 - 1)),
        m.TakeIds(1 << 40),
    ]:
        with pytest.raises(plait.Invalid):
            asyncio.run(call(operation))
    assert (log.available.list(), log.available.counter("c").add()) == ([], 1)


def test_limits_refuse_growth_and_allow_shrinking(log):
    tags, carts = log.available.set("tags"), log.available.map("carts")
    tags.add_many(range(10))
    with patch("plait.available.writes.MAX_SIBLINGS", 3), pytest.raises(plait.Conflict, match="3 concurrent"):
        for value in range(4):
            carts.put("k", value, replacing=plait.Siblings())
    with patch("plait.available.writes.MAX_OBJECTS", 2), pytest.raises(plait.TooLarge, match="limit is 2"):
        log.available.counter("third").add()
    with patch("plait.available.writes.MAX_STORE_BYTES", 1000):
        with pytest.raises(plait.TooLarge, match="cannot grow"):
            tags.add(10)
        tags.discard(0)
        carts.put("k", sum(carts.get_all("k")))
    assert (tags.members(), carts.get("k")) == (set(range(1, 10)), 3)


@pytest.mark.parametrize(("protect", "refused"), [("writes", "w"), ("reads", "r"), ("both", "wr")])
def test_min_servers_guards_what_it_is_told_to(log, protect, refused):
    with plait.connect(log.address, timeout=1) as hasty:
        hits = hasty.available.counter("hits", min_servers=2, protect=protect)
        for letter, call in (("w", hits.add), ("r", hits.get)):
            if letter in refused:
                with pytest.raises(plait.Unavailable, match="needs 2 servers"):
                    call()
    free = log.available.counter("hits", min_servers=2, protect=protect)
    if protect != "both":
        assert (free.get if protect == "writes" else free.add)() == (protect == "reads")


def test_many_tasks_share_requests(log):
    async def main():
        async with plait.aconnect(log.address) as client:
            hits = client.available.counter("hits")
            with patch.object(Courier, "_deliver", autospec=True, side_effect=Courier._deliver) as requests:
                await asyncio.gather(*(hits.add() for _ in range(500)))
            return await hits.get(), requests.call_count

    assert asyncio.run(main()) == (500, 1)


def test_a_closed_client_says_so(log):
    with plait.connect(log.address) as client:
        hits = client.available.counter("hits")
        hits.add()
    with pytest.raises(plait.Invalid, match="closed"):
        hits.add()


def test_ids_are_unique_across_threads_and_close_to_the_time(log):
    ids, found = log.ids("orders"), [[] for _ in range(4)]
    began = time.time() * 1000
    with patch.object(Courier, "_deliver", autospec=True, side_effect=Courier._deliver) as requests:
        threads = [
            threading.Thread(target=lambda mine=mine: mine.extend(ids.next() for _ in range(20_000)))
            for mine in found
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    everything = {id for mine in found for id in mine}
    assert len(everything) == 80_000 and all(mine == sorted(mine) for mine in found)
    assert began - 1 <= (min(everything) >> 22) + flakes.EPOCH_MS <= time.time() * 1000
    assert max(everything) < 1 << 63 and requests.call_count < 50


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_other_ids(server):
    with plait.connect(server.address) as log, patch("plait.client.available.ids.BLOCK_LIFE_MS", 60_000):
        ids = log.ids("orders")
        ids.next()
        reader, writer = os.pipe()
        if not (child := os.fork()):
            try:
                os.write(writer, msgspec.json.encode([ids.next() for _ in range(10)]))
            finally:
                os._exit(0)
        os.close(writer)
        os.waitpid(child, 0)
        with os.fdopen(reader) as pipe:
            assert len({*msgspec.json.decode(pipe.read()), *(ids.next() for _ in range(10))}) == 20


def check(data):
    disk = LocalDisk(data)
    try:
        return verify(disk)
    finally:
        disk.close()


@pytest.fixture
def journal(tmp_path):
    with plait.open(tmp_path) as log:
        for member in ("early", "late"):
            log.available.set("tags").add(member)
    [path] = tmp_path.glob("available-*.journal")
    return path


def test_a_torn_tail_is_dropped(journal):
    data = journal.read_bytes()
    journal.write_bytes(data.rstrip(b"\0") + bytes(8) + b"half of a write")
    report = check(journal.parent)
    assert not report.damage and "torn write" in report.notes[0]
    with plait.open(journal.parent) as log:
        assert log.available.set("tags").members() == {"early", "late"}


@pytest.mark.parametrize(
    "harm",
    [
        lambda path, data: path.write_bytes(data.replace(b"early", b"Early")),
        lambda path, data: path.write_bytes(data.replace(b"late", b"Late")),
        lambda path, data: path.write_bytes(data[: data.index(b"late")]),
        lambda path, data: path.write_bytes(b"p" + data[1:]),
        lambda path, data: path.unlink(),
    ],
    ids=["early bit", "last bit", "cut short", "header", "missing"],
)
def test_damage_is_refused_and_reported(journal, harm):
    harm(journal, journal.read_bytes())
    assert "available-*" in check(journal.parent).damage[0]
    with pytest.raises(plait.Corrupt, match=r"available-\*.*move them away"):
        plait.open(journal.parent)
    for path in journal.parent.glob("available-*"):
        path.unlink()
    with plait.open(journal.parent) as log:
        assert log.available.list() == []


def test_the_files_do_not_grow_with_history(tmp_path):
    with plait.open(tmp_path) as log:
        blobs = log.available.map("blobs")
        for n in range(100):
            blobs.put(n % 2, bytes([n]) * 200_000)
    assert sum(path.stat().st_size for path in tmp_path.glob("available-*")) < 7 << 20
    assert not check(tmp_path).damage
    with plait.open(tmp_path) as log:
        assert [value[0] for _, value in log.available.map("blobs").items()] == [98, 99]
