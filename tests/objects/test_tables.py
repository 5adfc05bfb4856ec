"""Counters, references, sets and maps."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import msgspec
import pytest

import plait
from plait.machines import hosts
from plait.machines.objects import namespace, tables
from plait.runtime.system import SystemRuntime
from tests.servers import wait_until


class User(msgspec.Struct, frozen=True):
    name: str
    score: float = 0


def test_a_counter_is_exact_under_many_threads(plait_log):
    counter = plait_log.counter("c")
    assert (counter.get(), counter.compare_and_set(1, 2), counter.compare_and_set(0, 10)) == (0, False, True)
    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(counter.add, [1] * 200)) == list(range(11, 211))
    counter.set(-3)
    assert counter.get() == -3


def test_a_reference_and_a_set(plait_log):
    config, seen = plait_log.reference("config"), plait_log.set("seen")
    assert (config.get(), config.compare_and_set(None, {"a": 1, "b": 2})) == (None, True)
    assert (config.compare_and_set(None, 0), config.compare_and_set({"b": 2, "a": 1}, None)) == (False, True)
    assert [seen.add(member) for member in ("a", (1, 2), "a", "b")] == [True, True, False, True]
    assert (seen.discard("b"), seen.discard("b"), "a" in seen, "b" in seen) == (True, False, True, False)
    assert (seen.members(), seen.size(), config.get()) == ({"a", (1, 2)}, 2, None)


def test_a_map(plait_log):
    users = plait_log.map("users", type=User)
    assert (users.put_if_absent(1, User("a")), users.put_if_absent(1, User("b"))) == (True, False)
    assert users.compare_and_set(1, User("a", 0.0), User("c"))
    assert not users.compare_and_set(1, User("a"), User("d"))
    assert users.compare_and_set("1", None, User("e"))
    assert users.get_many([1, "1", 2]) == dict(users.items()) == {1: User("c"), "1": User("e")}
    assert (users.delete(1), users.delete(1), users.get(1, "none"), users.size()) == (True, False, "none", 1)
    assert plait_log.namespace("apart").map("users").size() == 0
    assert plait_log.namespaces() == ["apart", "default"]


def test_a_position_is_stored_as_its_number(plait_log):
    plait_log.append("topic", b"first")
    position, marks = plait_log.append("topic", b"second"), plait_log.map("marks")
    marks.put(position, {"at": [position]})
    assert marks.get(int(position)) == {"at": [int(position)]}


def test_a_value_that_an_older_class_wrote_can_be_compared(plait_log):
    plait_log.map("users").put(1, {"name": "a", "dropped": True})
    users = plait_log.map("users", type=User)
    assert not users.compare_and_set(1, User("b"), User("c"))
    assert users.compare_and_set(1, users.get(1), User("c"))


def test_pages_give_each_lasting_key_once_while_the_map_changes(plait_log):
    big, lasting = plait_log.map("big"), {n: bytes(300) for n in range(5000)}
    big.put_many(lasting)
    big.put_many({f"large {n}": bytes(900_000) for n in range(5)})
    seen = []
    for key, _ in big.items():
        seen.append(key)
        if not len(seen) % 500:
            big.put_many({f"{len(seen)}.{n}": 0 for n in range(100)})
    assert sorted(key for key in seen if isinstance(key, int)) == list(lasting)
    assert len(big.get_many(seen)) == len(seen)


def test_a_key_goes_at_its_time_unless_it_is_put_again(plait_log):
    cache = plait_log.map("cache")
    changes = cache.watch()
    for key in ("goes", "renewed"):
        cache.put(key, 1, ttl=0.3)
    cache.put("renewed", 2)
    cache.put("later", 3, ttl=600)
    assert [(c.key, c.deleted) for c in islice(changes, 5)][-1] == ("goes", True)
    assert dict(cache.items()) == {"renewed": 2, "later": 3}


def test_a_clock_that_was_ahead_does_not_hold_up_expiry(plait_log, monkeypatch):
    cache, now_ms = plait_log.map("cache"), SystemRuntime.now_ms
    with monkeypatch.context() as ahead:
        ahead.setattr(SystemRuntime, "now_ms", lambda self: now_ms(self) + 3600_000)
        cache.put("other", 1)
    cache.put("k", 1, ttl=0.05)
    wait_until(lambda: cache.get("k") is None)


def test_a_watch_goes_on_from_a_position_or_says_that_it_cannot(plait_log, monkeypatch):
    monkeypatch.setattr(tables, "HISTORY_CHANGES", 20)
    watched, quiet = plait_log.map("watched"), plait_log.reference("quiet")
    start = watched.position()
    watched.put_many({n: n for n in range(10)})
    first = list(islice(watched.watch(start), 4))
    rest = list(islice(watched.watch(first[-1].position + 1), 6))
    assert [change.value for change in first + rest] == list(range(10))
    watched.put_many({n: n for n in range(20)})
    with pytest.raises(plait.Trimmed):
        next(watched.watch(start))
    quiet.set("news")
    assert next(quiet.watch(start)).value == "news"
    changes, unrelated = quiet.watch(), plait_log.reference("not yet").watch()
    plait_log.delete_object("quiet")
    plait_log.reference("not yet").set(1)
    assert next(unrelated).value == 1
    with pytest.raises(plait.Trimmed):
        next(changes)


def test_a_near_cache_spares_reads_and_follows_every_writer(plait_log, other, monkeypatch):
    reads, values = [], namespace._values
    monkeypatch.setattr(namespace, "_values", lambda *args: reads.append(1) or values(*args))
    near = plait_log.map("m", near_cache=True)

    def is_a_hit():
        before = len(reads)
        near.get("k")
        return len(reads) == before

    for value in range(3):
        wait_until(is_a_hit)
        near.put("k", value)
        assert near.get("k") == value
    wait_until(is_a_hit)
    other.map("m").put("k", "theirs")
    wait_until(lambda: near.get("k") == "theirs")


def nested(levels):
    value = []
    for _ in range(levels - 1):
        value = [value]
    return value


def test_bad_input_is_named_and_changes_nothing(plait_log, monkeypatch):
    monkeypatch.setattr(namespace, "MAX_BYTES", 10_000)
    things, counter = plait_log.map("things"), plait_log.counter("c")
    things.put("deep", nested(100))
    counter.set((1 << 63) - 1)
    for cause, call in [
        ("unsupported", lambda: things.put("k", object())),
        ("cannot be stored", lambda: things.put("k", 1 << 70)),
        ("the limit is", lambda: things.put("k", bytes(2 << 20))),
        ("the limit is", lambda: things.put("k" * 5000, 1)),
        ("levels deep", lambda: things.put("k", nested(101))),
        ("levels deep", lambda: things.put_many({"fine": 1, "k": nested(5000)})),
        ("at most", lambda: things.put("k", bytes(20_000))),
        ("out of range", lambda: things.put("k", 1, ttl=-1)),
        ("Expected `object`", lambda: plait_log.map("things", type=User).put("k", 3)),
        ("cannot be read", lambda: plait_log.map("things", type=User).get("deep")),
        ("in use for a map", lambda: plait_log.counter("things").add(1)),
        ("in use for a map", lambda: plait_log.lock("things").hold().__enter__()),
        ("overflow", lambda: counter.add(1)),
        ("hashable", lambda: things.put({"a": 1}, 1)),
        ("several", lambda: plait_log.queue("q").put_many("abc")),
        ("dead letters", lambda: plait_log.map("q.dead").put(1, 1)),
        ("takes an int", lambda: counter.add(0.5)),
        ("printable", lambda: plait_log.map("")),
        ("namespace's name", lambda: plait_log.namespace("a b")),
    ]:
        with pytest.raises(plait.Invalid, match=cause):
            call()
    assert (dict(things.items()), counter.get()) == ({"deep": nested(100)}, (1 << 63) - 1)


def test_namespaces_are_limited(plait_log, monkeypatch):
    monkeypatch.setattr(hosts, "MAX_MACHINES", 1)
    plait_log.counter("c").add(1)
    with pytest.raises(plait.TooLarge, match="namespaces"):
        plait_log.namespace("another").counter("c").add(1)
    assert plait_log.counter("c").get() == 1


def test_many_tasks_share_a_few_commands(plait_log):
    async def main():
        async with plait.aconnect(plait_log.address) as log:
            counter, things = log.counter("c"), log.map("things")
            changes = await things.watch()
            assert await asyncio.gather(*[counter.add(1) for _ in range(5000)]) == list(range(1, 5001))
            await things.put("k", "v")
            assert (await anext(changes)).value == "v"
            assert [item async for item in things.items()] == [("k", "v")]

    asyncio.run(main())
    assert plait_log.tail() < 20


def test_a_member_that_is_added_again_gets_the_new_lifetime(plait_log):
    online = plait_log.set("online")

    def add_twice(tx):
        for member, first, then in [("renewed", 0.05, 600), ("lasting", 0.05, None), ("ending", None, 0.1)]:
            assert (tx.set("online").add(member, ttl=first), tx.set("online").add(member, ttl=then)) == (
                True,
                False,
            )

    plait_log.atomically(add_twice)
    assert (online.add("alone"), online.add("alone", ttl=0.1)) == (True, False)
    wait_until(lambda: online.size() <= 2)
    assert online.members() == {"renewed", "lasting"}


def test_a_value_that_could_not_be_read_is_refused(plait_log):
    with pytest.raises(plait.WrongType, match="cannot be stored"):
        plait_log.map("m").put("k", {User("ann"): 1})
    plait_log.map("m").put("k", {(1, 2): 1})
    assert list(plait_log.map("m").items()) == [("k", {(1, 2): 1})]
