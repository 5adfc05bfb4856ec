"""No command can crash a namespace's machine, and its snapshots lose nothing."""

import random

import pytest
from msgspec import msgpack

from plait.machines.machine import Step
from plait.machines.objects import namespace, snapshots, tables
from plait.machines.objects.claims import Queue
from plait.machines.objects.machine import Expire, Objects
from plait.machines.objects.table import weight
from plait.wire import objects as o


def random_command(chance):
    pick = chance.choice
    name, lease, count = pick(["a", "b", "c", "d", "a.dead"]), pick([1, 2, 3]), pick([1, 2, 3])
    key, value = pick([b"", b"k", b"j"]), pick([b"\x01", b"\xcf" + b"\x7f" * 8, b"junk"])
    ticket, limits = o.Ticket(lease, chance.randrange(4)), o.QueueLimits(pick([None, 3]), pick([None, 1, 2]))
    kind = pick(["counter", "map", "map", "reference", "set"])
    put = o.Put(name, kind, [(key, pick([value, None]))], pick([None, 1, 20]), pick([None] * 5 + [count]))
    enqueue = o.Enqueue(name, [value] * count, limits)
    ops = [
        *(
            put,
            o.Swap(put, [None, value]),
            o.Add(name, pick([1, 1 << 62])),
            o.CountDown(name, count),
            enqueue,
        ),
        *(o.Commit([], [enqueue, put]), o.Commit([(o.Size(name, "map"), b"")], [put]), o.Delete(name)),
        *(o.OpenLease(lease, 1000, "x"), o.OpenLease(lease, 1000, "x"), o.CloseLease(lease)),
        o.Acquire(name, pick(["lock", "semaphore"]), ticket, pick([True, False]), count, pick([1, 2]), key),
        o.Take(name, ticket, pick([True, False]), limits),
        *[o.Release(ticket, pick(["done", "failed", "unused"]))] * 3,
    ]
    return Expire([lease] * pick([0, 0, 1])) if chance.random() < 0.05 else o.Submit([pick(ops)], lease)


def state_of(machine):
    return list(machine.snapshot())


def stored_bytes(space):
    entries = [item for t in space.tables.all.values() for b in t.buckets.values() for item in b.items()]
    queues = [found for found in space.objects.values() if isinstance(found, Queue)]
    items = [item for q in queues for item in q.items]
    values = [value for value, _ in items] + [claim.value for q in queues for claim in q.holders.values()]
    return sum(weight(*entry) for entry in entries), sum(weight(b"", value) for value in values)


@pytest.mark.parametrize("seed", range(20))
def test_a_machine_that_is_restored_again_and_again_equals_one_that_never_is(seed, monkeypatch):
    for module, name, value in [
        (tables, "HISTORY_CHANGES", 5),
        (tables, "EXPIRED_AT_ONCE", 2),
        (namespace, "MAX_IDLE_PERMITS", 1),
        (namespace, "MAX_DELETIONS_LISTED", 3),
        (namespace, "MAX_BYTES", 1200),
        (snapshots, "PART_BYTES", 200),
    ]:
        monkeypatch.setattr(module, name, value)
    chance, step, live, restored = random.Random(seed), Step(), Objects(), Objects()
    for step.wall_ms in range(600):
        command, before, parts = random_command(chance), state_of(live), restored.snapshot()
        reply = live.apply(command, step)
        if not step.wall_ms % 7:
            restored.apply(command, step)  # a snapshot must not see what comes while it is read
            restored = Objects()
            for part in parts:
                restored.restore(memoryview(part))
        assert msgpack.encode(restored.apply(command, step)) == msgpack.encode(reply)
        assert state_of(restored) == state_of(live)
        assert (restored.space.tables.bytes, restored.space.queued_bytes) == stored_bytes(live.space)
        if reply and reply.failures:
            assert state_of(live) == before
