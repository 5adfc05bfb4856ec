import asyncio
import re
from functools import cache, partial
from itertools import count, islice

import pytest

from tests.linearizability import bugs, simulated
from tests.simulation.faults import Faults
from tests.simulation.history import Violation

QUICK_SEEDS = range(1, 9)

simulate = cache(simulated.simulate)


@pytest.mark.parametrize("seed", QUICK_SEEDS)
def test_the_promises_hold(seed):
    simulate(seed)


def test_the_quick_seeds_do_every_kind_of_thing():
    seen = {path for seed in QUICK_SEEDS for path in simulate(seed).seen}
    assert (
        not {
            *("register swap done", "OutcomeUnknown from an object", "lock write done"),
            *("bank transfer done", "bank transfer unknown", "queue acknowledge done", "queue left done"),
            *("watch map 1 done", "machine loaded from a snapshot"),
        }
        - seen
    )


def test_a_seed_gives_the_same_history_again():
    assert simulated.simulate(1) == simulate(1) != simulate(2)


async def lose_replies(faults):
    """Every connection breaks while commands wait for the disk."""
    for server in faults._world.servers:
        server.drive.latency_seconds = 0.05
    for _ in range(5):
        await asyncio.sleep(0.2)
        for socket in list(faults._network.sockets):
            socket.reset()


async def strand_a_client(faults):
    """For longer than most leases."""
    link = (faults._pick(faults._actors).host.name, faults._server().host.name)
    faults._network.blocked.add(link)
    await asyncio.sleep(2)
    faults._network.blocked.discard(link)


# With the faults that are named, a bug shows within a few seeds.
BUGS = [
    (bugs.no_fresh_read, "cluster deposal", [], "not linearizable"),
    (bugs.no_deduplication, "faults", [lose_replies], "not linearizable"),
    (bugs.no_fence_check, "calm", [], "a stale fence wrote"),
    (bugs.no_word_of_a_loss, "faults", [strand_a_client], "two holders"),
    (bugs.no_conflicts, "calm", [], "not linearizable: .* 'bank'"),
    (bugs.no_redelivery, "calm", [], "an item was lost"),
    (bugs.no_first_change, "calm", [], "a watch has a gap"),
]


@pytest.mark.parametrize(("bug", "mode", "faults", "symptom"), BUGS, ids=[bug.__name__ for bug, *_ in BUGS])
def test_a_planted_bug_is_caught(bug, mode, faults, symptom, monkeypatch):
    monkeypatch.setattr(Faults, "some", lambda self: [partial(fault, self) for fault in faults])
    with bug():
        for seed in islice((seed for seed in count() if simulated.mode_of(seed) == mode), 40):
            try:
                simulated.simulate(seed)
            except Violation as violation:
                if re.search(symptom, str(violation)):
                    return
    pytest.fail("no seed noticed")
