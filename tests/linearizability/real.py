"""Run the objects' workloads on real servers and clients, under partitions, pauses and kills.

It needs root and Go. The seed fixes the faults, but not the timing. A failed run keeps its folder.
"""

import argparse
import asyncio
import sys
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from functools import partial
from pathlib import Path
from random import Random
from time import monotonic

from msgspec import DecodeError, json

import plait
from tests.cluster.nemesis import command, faults
from tests.cluster.nemesis.cluster import Cluster, Node
from tests.cluster.nemesis.history import History
from tests.cluster.nemesis.stage import Stage
from tests.linearizability import available, bugs, checks, porcupine, worker
from tests.linearizability.history import Call, Recorder
from tests.linearizability.workloads import LEDGER, Workload

ROLES = ("writer", "writer", "writer", "reader")
SERVERS = 3
MACHINE = "objects.default"
PATIENCE_SECONDS = 90


class Run:
    def __init__(self, stage: Stage, folder: Path, pace: float = 1) -> None:
        self._stage = stage
        self._files = [folder / f"{role}{number}.calls" for number, role in enumerate(ROLES)]
        self.workers: list[Node] = []
        addresses = stage.cluster.addresses
        for number, (role, file) in enumerate(zip(ROLES, self._files, strict=True)):
            file.touch()
            first = number % SERVERS  # so that available objects are written on every server
            servers = ",".join(addresses[first:] + addresses[:first])
            command = [sys.executable, "-m", worker.__name__, str(file), servers, role, str(pace)]
            self.workers.append(Node(file.stem, "", command, folder, stage.history))

    @asynccontextmanager
    async def working(self) -> AsyncIterator[None]:
        """The body must leave the cluster whole. Violations go into the history."""
        stage = self._stage
        await stage.until("a topic", partial(stage.admin.create_topic, LEDGER, 2))
        try:
            await self.require_progress()
            yield
            await self.require_progress()
            await asyncio.gather(*(node.stop() for node in self.workers))
        finally:
            for node in self.workers:
                node.kill()
        stage.history.failures.extend(await self._judge())

    async def do_harm(self, seconds: float) -> None:
        stage = self._stage
        await self._depose_the_home()
        kinds = [*faults.FAULTS, *[self.kill_a_client, self.pause_a_client] * 2]
        await faults.torment(stage, seconds, kinds, self._home, self.revive)
        await stage.heal()

    async def _judge(self) -> list[str]:
        calls, random = self._calls(), self._stage.random
        async with plait.aconnect(self._stage.cluster.addresses, timeout=PATIENCE_SECONDS) as log:
            recorder = Recorder(random, monotonic, lambda call: calls.setdefault(call.id, call))
            last = Workload(log, recorder, random, worker.ERA_SECONDS, worker.LAG_SECONDS)
            await asyncio.wait_for(last.conclude(list(calls.values())), 2 * PATIENCE_SECONDS)
        total, members, _ = await self._stage.until("the available objects to converge", self._agreed_state)
        counts = Counter((call.model, call.outcome) for call in calls.values())
        print(", ".join(f"{model} {outcome}: {n}" for (model, outcome), n in sorted(counts.items())))
        others = [call for call in calls.values() if call.model == "available"]
        found = await asyncio.to_thread(checks.violations, calls.values())
        return [*found, *available.violations(others, total, members)]

    async def kill_a_client(self, stage: Stage, victim: Node) -> None:
        stage.random.choice(self.workers).kill()

    async def pause_a_client(self, stage: Stage, victim: Node) -> None:
        stage.random.choice(self.workers).pause()

    async def _depose_the_home(self) -> None:
        """The writers go on at a new home, while the reader still reaches the old one."""
        stage = self._stage
        stage.say("deposing the namespace's home")
        await faults.isolate(stage, await stage.until("a home", self._home))
        await self.require_progress("writer")
        await stage.heal()

    async def require_progress(self, role: str = "") -> None:
        self.revive()
        began, starts = monotonic(), {file: file.stat().st_size for file in self._files}

        async def all_at_work() -> bool:
            for file in self._files:
                calls = _read(file, starts[file]).values()
                done = [c for c in calls if c.model == "register" and c.outcome == "done"]
                new = [call for call in done if call.began > began * 1e9]
                if "writer" in file.stem:
                    new = [call for call in new if call.action != "read"]
                assert len(new) >= 10 or role not in file.stem, f"{file.stem} is idle"
            return True

        await self._stage.until("the clients to make progress", all_at_work)
        self._stage.say("the clients make progress")

    async def _agreed_state(self) -> tuple:
        states = []
        for address in self._stage.cluster.addresses:
            async with plait.aconnect(address) as log:
                states.append(await available.state(log))
        assert all(state == states[0] for state in states), "the servers differ"
        return states[0]

    async def _home(self) -> Node | None:
        return await self._stage.home_of(MACHINE)

    def revive(self) -> None:
        for node in self.workers:
            node.revive()

    def _calls(self) -> dict[int, Call]:
        return {id: call for file in self._files for id, call in _read(file).items()}


def _read(file: Path, start: int = 0) -> dict[int, Call]:
    """The last word on each call."""
    calls = {}
    with file.open("rb") as source:
        source.seek(start)
        lines = source.read().splitlines()
    for line in lines:
        with suppress(DecodeError):  # a kill cut it short
            call = json.decode(line, type=Call)
            calls[call.id] = call
    return calls


async def run(folder: Path, seed: int, seconds: float, *, stale_reads: bool) -> list[str]:
    history = History()
    with closing(Cluster(folder, SERVERS, None, history)) as cluster:
        for server in cluster.servers if stale_reads else ():
            server._command[server._command.index("-m") + 1] = bugs.__name__
        cluster.heal()
        async with plait.aconnect(cluster.addresses, timeout=3, connect_timeout=PATIENCE_SECONDS) as admin:
            stage = Stage(cluster, admin, history, Random(seed), PATIENCE_SECONDS)
            await stage.heal()
            this = Run(stage, folder)
            async with this.working():
                await this.do_harm(seconds)
    return [*history.failures, *history.forks]


def passes(given: argparse.Namespace, folder: Path) -> bool:
    found = asyncio.run(run(folder, given.seed, given.seconds, stale_reads=given.stale_reads))
    for violation in found[:20]:
        print(f"VIOLATION {violation}")
    print(f"violations: {len(found) or 'none'}")
    return not found


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.linearizability.real", description=__doc__)
    parser.add_argument("--seconds", type=float, default=120, help="of random faults (default %(default)s)")
    parser.add_argument("--stale-reads", action="store_true", help="plant that bug; the run should then fail")
    return command.main(parser, "objects", passes, porcupine.fetch)


if __name__ == "__main__":
    sys.exit(main())
