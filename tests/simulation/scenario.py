"""One run: the seed picks a scenario, and what it leaves in the history is judged."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from random import Random
from typing import NamedTuple

from tests.simulation import checkers, cluster_scenario, invariants, knobs, probes, single_scenario
from tests.simulation.history import require
from tests.simulation.world import World

MODES = [
    *("calm", "damage", "damage", *["faults"] * 7),
    *("cluster calm", "cluster damage", "cluster recover", "cluster calm", *["cluster faults"] * 6),
]


class Result(NamedTuple):
    digest: str
    seen: Counter[str]


def mode_of(seed: int) -> str:
    return MODES[seed % len(MODES)]


def simulate(seed: int) -> Result:
    """Raises if the seed breaks a promise."""
    clustered, _, mode = mode_of(seed).rpartition(" ")
    with ExitStack() as stack:
        if clustered:
            knobs.shrink_cluster_constants(Random(seed), stack, calm=mode == "calm")
        with judged(seed) as world:
            world.run((cluster_scenario if clustered else single_scenario).run(world, mode))
    return Result(world.history.digest(), +world.seen)


@contextmanager
def judged(seed: int) -> Iterator[World]:
    """A world whose history is checked when the block ends."""
    world = World(seed)
    with ExitStack() as stack:
        knobs.shrink_constants(world.random("constants"), stack)
        probes.watch(world, stack)
        invariants.watch(world, stack)
        stack.callback(world.scheduler.close)
        try:
            yield world
        finally:  # these come first, since they are the likely cause of any other failure
            errors = world.scheduler.unhandled()
            require(not errors, "\n".join(errors[:3]))
            checkers.check(world.history)
