"""Run the objects' workloads in the seeded simulation. It needs Go."""

import argparse
import asyncio
import hashlib
import sys
import traceback
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from random import Random
from unittest.mock import patch

from msgspec import json

from plait.client.aio import AsyncLog
from plait.wire.topics import INTERNAL_PREFIX
from tests.linearizability import checks
from tests.linearizability.history import Call, Recorder
from tests.linearizability.workloads import LEDGER, Action, Workload
from tests.simulation import cluster_scenario, etcd, knobs, replays, single_scenario
from tests.simulation.client import Client
from tests.simulation.cluster import Cluster
from tests.simulation.cluster_faults import ClusterFaults
from tests.simulation.history import require
from tests.simulation.scenario import Result, judged
from tests.simulation.work import Actor, Work
from tests.simulation.world import World

MODES = [
    *("calm", "faults", "faults", "faults", "cluster calm", "cluster damage", "cluster recover"),
    *("cluster deposal", *["cluster faults"] * 4),
]
CONSTANTS = {
    "plait.client.objects.batcher.REQUEST_BYTES": [1],
    "plait.machines.objects.machine.GRANT_BYTES": [0],
    "plait.machines.objects.service.REPLY_BYTES": [1],
    "plait.machines.objects.snapshots.PART_BYTES": [1, 500],
    "plait.machines.objects.table.PAGE_BYTES": [1, 500],
}
ERA_SECONDS = 3
NOT_COMPARED = {"news", "_history"}  # notes for the service, and what the snapshots' comparison covers


class ObjectWork(Work):
    EXTRA_SECONDS = 1

    def __init__(self, world: World, *, calm: bool) -> None:
        super().__init__(world, calm=calm)
        self.calls: dict[int, Call] = {}

    def cast(self, clients: int) -> list[Actor]:
        return [_Actor(self, only_reads=number == clients) for number in range(clients + 1)]

    def workload(self, log: AsyncLog, random: Random) -> Workload:
        recorder = Recorder(random, lambda: self.world.now, lambda call: self.calls.setdefault(call.id, call))
        return Workload(log, recorder, random, ERA_SECONDS)

    async def conclude(self, client: Client) -> None:
        await self.workload(client.log, self.world.random("conclusion")).conclude(list(self.calls.values()))
        found = checks.violations(self.calls.values())
        require(not found, "\n".join(found[:5]))
        self.world.seen.update(f"{c.model} {c.action} {c.outcome}" for c in self.calls.values())
        await client.log.delete_topic(LEDGER)  # the log's own checks know nothing of its records


class _Actor(Actor):
    def __init__(self, work: ObjectWork, *, only_reads: bool) -> None:
        super().__init__(work)
        self._only_reads = only_reads

    async def act(self) -> None:
        self._log = AsyncLog(replace(self._log._options, lease=self._random.choice([0.5, 1, 3])))
        workload = self._work.workload(self._log, self._random)
        tasks = [self._keep_trying(workload, each) for each in workload.tasks(only_reads=self._only_reads)]
        watching = None if self._only_reads else asyncio.create_task(workload.watch())
        await asyncio.gather(*tasks, self._repeat([self._reshard], 3))
        if watching:
            watching.cancel()

    async def _keep_trying(self, workload: Workload, actions: list[Action]) -> None:
        while self._world.now < self._work.until:
            await asyncio.sleep(self._random.expovariate(8))
            if error := await workload.attempt(actions):
                self._world.seen[f"{error} from an object"] += 1
                self._world.seen["call failed"] += error in ("Unavailable", "OutcomeUnknown")


async def _depose_the_home(world: World, cluster: Cluster, faults: ClusterFaults, until: float) -> None:
    """Its clients still reach it, so that it has the chance to mislead them."""
    await asyncio.sleep(0.5)
    world.network.unreliable = True
    state = cluster.state
    partition = state.topics[f"{INTERNAL_PREFIX}objects.default"].partitions[0]
    home = cluster.server(max(state.primary_of(partition), min(state.servers))).host.name
    others = [etcd.NAME, *(server.host.name for server in world.servers if server.host.name != home)]
    world.network.blocked |= {pair for other in others for pair in ((home, other), (other, home))}
    await asyncio.sleep(until - world.now)
    world.network.blocked.clear()


def mode_of(seed: int) -> str:
    return MODES[seed % len(MODES)]


def simulate(seed: int) -> Result:
    """Raises if the seed breaks a promise."""
    *clustered, mode = mode_of(seed).split()
    calm, random = mode == "calm", Random(seed)
    with ExitStack() as stack:
        if clustered:
            knobs.shrink_cluster_constants(random, stack, forgetful=not calm)
        knobs.shrink_machine_constants(random, stack, calm=calm)
        knobs.shrink_constants(random, stack, CONSTANTS)
        stack.enter_context(patch("plait.client.objects.lease.this_process", lambda: "a client"))
        stack.enter_context(patch.dict("tests.simulation.topics.PARTITIONS", {LEDGER: 2}))
        stack.enter_context(patch.object(replays, "NOT_STATE", replays.NOT_STATE | NOT_COMPARED))
        # The state is large: tiny chunks, or comparing it at every entry, are most of a seed's cost.
        stack.enter_context(patch("plait.machines.replay.CHUNK_BYTES", random.choice([2000, 20_000])))
        if random.random() < 0.8:
            stack.enter_context(patch.object(replays, "_state", lambda replay: {}))
        stack.enter_context(patch.dict(cluster_scenario.TROUBLES, deposal=_depose_the_home))
        stack.enter_context(patch.dict(cluster_scenario.WORK_SECONDS, deposal=[5]))
        with judged(seed) as world:
            work = ObjectWork(world, calm=calm)
            world.run((cluster_scenario if clustered else single_scenario).run(world, mode, work))
    return Result(hashlib.sha256(json.encode(work.calls)).hexdigest(), +world.seen)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.linearizability.simulated", description=__doc__)
    parser.add_argument("--seeds", type=int, default=300, help="how many seeds to run")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    given = parser.parse_args()
    failed, paths = [], Counter()
    for seed in range(given.first, given.first + given.seeds):
        try:
            paths.update(simulate(seed).seen)
        except Exception:
            failed.append(seed)
            print(f"seed {seed} ({mode_of(seed)}) failed:\n{traceback.format_exc()}", flush=True)
    for path, times in sorted(paths.items()):
        print(f"{times:9} times: {path}")
    print(f"{given.seeds} seeds; failed: {failed or 'none'}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
