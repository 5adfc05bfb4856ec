"""One run: the seed picks a scenario, and what it leaves in the history is judged."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from random import Random
from typing import NamedTuple
from unittest.mock import patch

from plait.server.server import MACHINES
from tests.simulation import (
    checkers,
    cluster_scenario,
    cold,
    invariants,
    knobs,
    probes,
    replays,
    single_scenario,
    toy,
)
from tests.simulation.groups import GroupWork
from tests.simulation.history import require
from tests.simulation.pipeline import PipelineWork
from tests.simulation.work import Work
from tests.simulation.workloads import RecordWork, TransactionWork
from tests.simulation.world import World

# A seed's remainder picks the trouble, and its quotient the work.
WORKS: list[tuple[str, type[Work]]] = [
    *[("records", RecordWork)] * 3,
    ("transactions", TransactionWork),
    ("machine", toy.ToyWork),
    ("groups", GroupWork),
    ("pipeline", PipelineWork),
]
TROUBLES = [
    *("calm", "damage", "damage", *["faults"] * 7),
    *("cluster calm", "cluster damage", "cluster recover", "cluster calm", *["cluster faults"] * 6),
]
# A single server cannot mend a machine's log, so damage there is for the other kinds of work.
MODES = [
    f"{name} {'faults' if trouble == 'damage' and kind.USES_MACHINES else trouble}"
    for name, kind in WORKS
    for trouble in TROUBLES
]


class Result(NamedTuple):
    digest: str
    seen: Counter[str]


def mode_of(seed: int) -> str:
    return MODES[seed % len(MODES)]


def uses_bucket(seed: int) -> bool:
    """Every other round of the modes."""
    return seed // len(MODES) % 2 == 1


def simulate(seed: int) -> Result:
    """Raises if the seed breaks a promise."""
    name, *clustered, mode = mode_of(seed).split()
    kind, calm, random = dict(WORKS)[name], mode == "calm", Random(seed)
    with ExitStack() as stack:
        if clustered:
            knobs.shrink_cluster_constants(random, stack, forgetful=not (calm or kind.NEEDS_PRODUCERS_KEPT))
        knobs.shrink_machine_constants(random, stack, calm=calm)
        with judged(seed) as world:
            if uses_bucket(seed):
                world.cold_after_ms = random.choice([0, 0, 300, 1500])
            world.run(
                (cluster_scenario if clustered else single_scenario).run(world, mode, kind(world, calm=calm))
            )
            if uses_bucket(seed):
                world.run(cold.require_tidy_bucket(world))
    return Result(world.history.digest(), +world.seen)


@contextmanager
def judged(seed: int) -> Iterator[World]:
    """A world whose history is checked when the block ends."""
    world = World(seed)
    with ExitStack() as stack:
        knobs.shrink_constants(world.random("constants"), stack)
        probes.watch(world, stack)
        invariants.watch(world, stack)
        replays.watch(world, stack)
        stack.enter_context(patch.dict(MACHINES, {toy.NAME: toy.ToyService}))
        stack.callback(world.scheduler.close)
        try:
            yield world
        finally:  # these come first, since they are the likely cause of any other failure
            errors = world.scheduler.unhandled()
            require(not errors, "\n".join(errors[:3]))
            checkers.check(world.history)
