"""Replicas obey the laws of merging, and agree with a naive twin that remembers every write."""

from copy import deepcopy

from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import msgpack

from plait.available import messages as m
from plait.available import writes
from plait.available.causality import Context, Delta, run_after, server_name, time_of
from plait.available.draft import Draft
from plait.available.replica import Replica
from plait.client.available.policies import CHOICES, age

COUNTER, SET, MAP = m.Target("counter", "c"), m.Target("set", "s"), m.Target("map", "m")
KEYS = [b"a", b"b"]

numbers = st.integers(0, 2)
histories = st.lists(
    st.tuples(
        numbers,
        st.sampled_from(
            ["add", "insert", "discard", "put", "put beside", "delete", "restart", "forget", *["pull"] * 4]
        ),
        st.integers(-5, 5),
    ),
    min_size=8,
    max_size=40,
)


class Node:
    """A replica, and its twin: all the events that it knows of, and those that some event has undone."""

    def __init__(self, number):
        self.replica = Replica()
        self.run = run_after(server_name(number), 0, 0)
        self.events, self.undone = set(), set()

    def commit(self, plan):
        draft = Draft(self.replica, lambda seen: self.run)
        plan(draft)
        if step := draft.step():
            list(self.replica.apply(step))

    def pull(self, other, *, whole=False):
        delta = other.replica.delta(Context() if whole else self.replica.seen)
        self.commit(lambda draft: list(draft.merge(msgpack.decode(msgpack.encode(delta), type=Delta))))
        self.events |= other.events
        self.undone |= other.undone

    def standing(self, target, key):
        return {event for event in self.events - self.undone if event[:2] == (target, key)}

    def state(self):
        cells = {
            (v.object, v.key, v.dot, v.value)
            for cell in self.replica.cells()
            for v in cell
            if v.value is not None
        }
        return cells, self.replica.seen

    def values(self, target, key):
        return [version for version in self.replica.cell(target.object, key) if version.value is not None]


def act(nodes, time, who, action, number):
    node, key, value = nodes[who], KEYS[number % 2], b"%d" % time
    target = SET if action in ("insert", "discard") else MAP
    if action in ("insert", "discard", "put", "delete"):
        node.undone |= node.standing(target, key)
    match action:
        case "add":
            node.commit(lambda draft: writes.add(draft, COUNTER, number))
            node.events.add((COUNTER, b"", value, number))
        case "insert":
            node.commit(lambda draft: writes.insert(draft, SET, [key]))
            node.events.add((SET, key, value))
        case "put" | "put beside":
            put = m.Put(MAP, key, value, None if action == "put" else [], None)
            node.commit(lambda draft: writes.put(draft, put, now_ms=number, side=number % 3))
            node.events.add((MAP, key, value))
        case "discard" | "delete":
            node.commit(lambda draft: writes.remove(draft, target, [key], None))
        case "restart":
            node.run = run_after(node.run, -time, time)
        case "forget":
            node.commit(lambda draft: list(draft.forget(Context(time_of(node.replica.tombstones.values())))))
        case "pull":
            node.pull(nodes[number % 3])


def after(history):
    nodes = [Node(number) for number in range(3)]
    for time, step in enumerate(history):
        act(nodes, time, *step)
    return nodes


def merged(first, second, **options):
    first = deepcopy(first)
    first.pull(second, **options)
    return first


@settings(max_examples=60)
@given(histories)
def test_merging_is_commutative_associative_and_idempotent(history):
    a, b, c = after(history)
    ab = merged(a, b)
    assert ab.state() == merged(b, a).state() == merged(a, b, whole=True).state()
    assert merged(ab, c).state() == merged(a, merged(b, c)).state()
    assert merged(ab, b, whole=True).state() == merged(ab, ab, whole=True).state() == ab.state()
    for key in KEYS:
        if versions := [
            sorted(node.values(MAP, key), key=age) for node in (ab, merged(b, a)) if node.values(MAP, key)
        ]:
            assert all(choose(versions[0]) == choose(versions[1]) for choose in CHOICES.values())


@settings(max_examples=200)
@given(histories)
def test_replicas_agree_with_their_twins(history):
    nodes = after(history)
    for node, other in zip(nodes * 2, (nodes * 3)[1:], strict=False):
        total = sum(event[3] for event in node.standing(COUNTER, b""))
        assert sum(map(m.number_of, node.values(COUNTER, b""))) == total
        for key in KEYS:
            assert len(node.values(SET, key)) == len(node.standing(SET, key))
            assert {v.value for v in node.values(MAP, key)} == {event[2] for event in node.standing(MAP, key)}
        assert node.replica.versions == sum(map(len, node.replica.cells()))
        node.pull(other)


@given(st.lists(st.tuples(st.sampled_from(["insert", "remove", "scan"]), st.integers(0, 7)), min_size=20))
def test_a_scan_gives_each_key_once_and_in_order(steps):
    node, present = Node(0), set()
    for action, number in steps:
        key = bytes([number])
        if action == "insert":
            node.commit(lambda draft, key=key: writes.insert(draft, SET, [key]))
            present.add(key)
        elif action == "remove":
            node.commit(lambda draft, key=key: writes.remove(draft, SET, [key], None))
            act([node], 0, 0, "forget", 0)
            present.discard(key)
        else:
            found = [cell[0].key for cell in node.replica.scan(SET.object, key)]
            assert found == sorted(other for other in present if other > key)
