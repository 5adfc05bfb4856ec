"""What a simulated etcd and the real one must both do."""

import asyncio
from random import Random


class KeyValuesContract:
    """Subclass as `TestX` with a fixture `run`: `run(scenario)` awaits `scenario(an empty store)`."""

    def test_none_expects_an_absent_key(self, run):
        async def scenario(store):
            assert not await store.swap(b"k", b"1", {b"k": b"0"})
            assert await store.swap(b"k", None, {b"k": b"1"})
            assert not await store.swap(b"k", None, {b"k": b"2"})
            await store.delete(b"k", b"l")
            assert await store.swap(b"k", None, {b"k": b"3"})
            assert await everything(store) == [(b"k", b"3")]

        run(scenario)

    def test_an_empty_value_is_not_an_absent_key(self, run):
        async def scenario(store):
            assert not await store.swap(b"k", b"", {})
            assert await store.swap(b"k", None, {b"k": b""})
            assert not await store.swap(b"k", None, {})
            assert await store.swap(b"k", b"", {b"k": b"1"})

        run(scenario)

    def test_a_swap_makes_all_its_puts_or_none(self, run):
        async def scenario(store):
            assert await store.swap(b"k", None, {b"k": b"1", b"a": b"1"})
            assert not await store.swap(b"k", b"0", {b"k": b"2", b"a": b"2", b"b": b"2"})
            assert await store.swap(b"k", b"1", {b"c": b"3"})
            assert await everything(store) == [(b"a", b"1"), (b"c", b"3"), (b"k", b"1")]

        run(scenario)

    def test_one_of_many_rivals_wins(self, run):
        async def scenario(store):
            won = await asyncio.gather(*(store.swap(b"k", None, {b"k": bytes([n])}) for n in range(20)))
            assert sum(won) == 1
            assert await everything(store) == [(b"k", bytes([won.index(True)]))]

        run(scenario)

    def test_a_range_is_half_open_sorted_and_limited(self, run):
        async def scenario(store):
            await store.swap(b"k", None, dict.fromkeys([b"\xff", b"b", b"a\0", b"a", b"\0"], b""))
            for start, end, limit, keys in [
                (b"", None, 9, [b"\0", b"a", b"a\0", b"b", b"\xff"]),
                (b"a", b"b", 9, [b"a", b"a\0"]),
                (b"a", b"a\0", 9, [b"a"]),
                (b"a\0", None, 2, [b"a\0", b"b"]),
                (b"a", None, 0, []),
                (b"a", b"a", 9, []),
                (b"b", b"a", 9, []),
                (b"a", b"", 9, []),
                (b"", b"\0", 9, []),
            ]:
                assert await store.range(start, end, limit) == [(key, b"") for key in keys]

        run(scenario)

    def test_a_delete_is_half_open(self, run):
        async def scenario(store):
            await store.swap(b"k", None, dict.fromkeys([b"a", b"b", b"c"], b""))
            for start, end in [(b"a", b""), (b"a", b"\0"), (b"a", b"a"), (b"c", b"a"), (b"b", b"c")]:
                await store.delete(start, end)
            assert await everything(store) == [(b"a", b""), (b"c", b"")]

        run(scenario)

    def test_compaction_keeps_the_present_and_can_be_repeated(self, run):
        async def scenario(store):
            await store.compact()
            await store.swap(b"k", None, {b"k": b"1", b"old": b"1"})
            await store.swap(b"k", b"1", {b"k": b"2"})
            await store.compact()
            await store.compact()
            assert await everything(store) == [(b"k", b"2"), (b"old", b"1")]

        run(scenario)

    def test_random_calls_agree_with_a_dict(self, run):
        async def scenario(store):
            random, model = Random(0), {}
            keys, values = [b"\0", b"a", b"a\0", b"ab", b"b", b"\xff"], [b"", b"\0", b"1"]
            for _ in range(100):
                key, end = random.choices(keys, k=2)
                if random.random() < 0.2:
                    await store.delete(key, end)
                    model = {name: value for name, value in model.items() if not key <= name < end}
                else:
                    expected = random.choice([None, *values])
                    puts = {name: random.choice(values) for name in random.sample(keys, 2)}
                    holds = model.get(key) == expected
                    assert await store.swap(key, expected, puts) is holds
                    model |= puts if holds else {}
                assert await everything(store) == sorted(model.items())

        run(scenario)


async def everything(store):
    return await store.range(b"", None, 1000)
