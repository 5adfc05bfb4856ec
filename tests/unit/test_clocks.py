"""The laws of the logical clocks, checked against the true causal order of random histories."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from random import Random

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from plait.clocks import HybridClock, HybridTime, LamportClock, LamportTime, VectorClock, VectorTime
from plait.errors import Invalid, WrongType

CLOCKS = [LamportClock, VectorClock, HybridClock]
vectors = st.dictionaries(st.sampled_from("abc"), st.integers(0, 3)).map(VectorTime)


def history(random, clocks):
    """The time of each event, and the set of the events that precede it."""
    times, pasts, known = [], [], [set() for _ in clocks]
    for event in range(60):
        node = random.randrange(len(clocks))
        if times and random.random() < 0.5:
            sent = random.randrange(event)
            times.append(clocks[node].observe(times[sent]))
            known[node] |= pasts[sent] | {sent}
        else:
            times.append(clocks[node].tick())
        assert clocks[node].last == times[-1]
        pasts.append(set(known[node]))
        known[node].add(event)
    return times, pasts


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("kind", CLOCKS)
def test_causes_come_first_and_times_are_unique(kind, seed):
    random = Random(seed)
    options = {"wall_ms": lambda: random.randrange(50)} if kind is HybridClock else {}
    times, pasts = history(random, [kind(node, **options) for node in "abcd"])
    assert len(set(times)) == len(times)
    assert all(times[cause] < time for time, past in zip(times, pasts, strict=True) for cause in past)


@pytest.mark.parametrize("seed", range(10))
def test_vector_order_is_exactly_the_causal_order(seed):
    times, pasts = history(Random(seed), [VectorClock(node) for node in "abcd"])
    for a, b in itertools.permutations(range(len(times)), 2):
        assert (times[a] < times[b]) == (times[b] > times[a]) == (a in pasts[b])
        assert times[a].concurrent_with(times[b]) == (a not in pasts[b] and b not in pasts[a])


@given(vectors, vectors, vectors)
def test_merge_is_the_least_upper_bound(a, b, c):
    assert a.merge(b) == b.merge(a) >= a == a.merge(a)
    assert (a.merge(b) <= c) == (a <= c and b <= c)
    assert (a <= b <= a) == (a == b) == (msgspec.msgpack.encode(a) == msgspec.msgpack.encode(b))


@pytest.mark.parametrize("codec", [msgspec.json, msgspec.msgpack])
@pytest.mark.parametrize("kind", CLOCKS)
def test_times_survive_encoding(kind, codec):
    time = kind("b").observe(kind("a").tick())
    assert {codec.decode(codec.encode(time), type=type(time))} == {time}


@pytest.mark.parametrize("kind", CLOCKS)
def test_threads_never_get_the_same_time(kind):
    clock = kind("a")
    with ThreadPoolExecutor(4) as pool:
        batches = pool.map(lambda _: [clock.tick() for _ in range(5000)], range(4))
    assert len(set(itertools.chain(*batches))) == 20_000


def test_a_hybrid_clock_follows_the_wall_clock_but_never_back():
    clock = HybridClock(wall_ms=iter([10, 10, 5, 11]).__next__)
    assert [clock.tick() for _ in range(4)] == [HybridTime(10, n) for n in range(3)] + [HybridTime(11)]


def test_a_remote_time_drags_a_hybrid_clock_only_so_far():
    wall = 1000
    clock = HybridClock(wall_ms=lambda: wall, max_ahead_ms=100)
    assert clock.observe(HybridTime(1100, 4)) == HybridTime(1100, 5)
    with pytest.raises(Invalid, match="101 ms ahead"):
        clock.observe(HybridTime(1101))
    wall = 0
    assert clock.observe(HybridTime(1100)) == HybridTime(1100, 6)


def test_bad_times_are_refused():
    for kind in CLOCKS:
        with pytest.raises(WrongType):
            kind("a").observe(3)
    for kind, text in [(LamportTime, "[-1]"), (VectorTime, '[{"a": -1}]'), (HybridTime, "[0, -1]")]:
        with pytest.raises(msgspec.ValidationError, match="negative"):
            msgspec.json.decode(text, type=kind)
