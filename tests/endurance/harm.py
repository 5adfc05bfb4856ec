"""What is done to the cluster: spells of random faults, and between them ordeals that take longer."""

from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from functools import partial, wraps
from pathlib import Path

from plait.wire.groups import COORDINATOR
from tests.cluster.nemesis import faults
from tests.cluster.nemesis.cluster import Node
from tests.cluster.nemesis.stage import Stage
from tests.endurance.disks import Disks, flip_a_bit
from tests.endurance.workloads import Workload
from tests.linearizability.real import MACHINE

SPELL_SECONDS = 30
DEADLY = (faults.kill, faults.kill_and_restart, faults.restart_gracefully)


class Harm:
    def __init__(self, stage: Stage, disks: Disks, workloads: Sequence[Workload]) -> None:
        self.counts: Counter[str] = Counter()
        self.spared: list[Node] = []  # from death, since a restart would hide a leak
        self.ordeals = [self.replace_a_server, self.damage_the_journal, self.damage_an_older_file]
        self._stage = stage
        self._disks = disks
        self._workloads = workloads
        own = [fault for workload in workloads for fault in workload.faults]
        kinds = [*faults.FAULTS, faults.change_shards, *[self.fill_a_disk] * 2, *own]
        self._kinds = list(map(self._counted, kinds))

    async def spell(self) -> None:
        await faults.torment(self._stage, SPELL_SECONDS, self._kinds, self._favourite, self._relent)
        await self._stage.heal()

    async def undergo(self, ordeal: Callable[[Node], Awaitable[None]]) -> None:
        victim = self._mortal()
        self._stage.say(f"{ordeal.__name__}, aimed at {victim.host}")
        await ordeal(victim)
        await self._stage.heal()

    async def fill_a_disk(self, stage: Stage, victim: Node) -> None:
        self._disks.fill(victim, leaving=stage.random.choice([0, 1 << 20]))

    async def replace_a_server(self, victim: Node) -> None:
        """Drain it in the midst of faults, remove it, and add an empty one at its address."""
        stage, admin = self._stage, self._stage.admin
        number = await stage.id_of(victim)

        async def done(change: Callable[[int], Awaitable[None]]) -> bool:
            await change(number)
            return True

        async def drained() -> bool:
            status = await admin.status()
            assert (number, "drained") in [(server.id, server.state) for server in status.servers], status
            return True

        await stage.until("a drain to begin", partial(done, admin.drain_server))
        stage.draining = 1
        await self.spell()
        await stage.until("the drain to end", drained)
        # One that is removed while it starts is refused, with status 1.
        await stage.until("the drained server to join", victim.has_joined)
        await stage.until("the removal", partial(done, admin.remove_server))
        await stage.until("the removed server to exit", victim.has_left)
        stage.draining = 0
        self._disks.empty(victim)
        self.counts["replace_a_server"] += 1

    async def damage_the_journal(self, victim: Node) -> None:
        """While the server is down, so that it finds the damage as it starts."""
        victim.kill()
        await self._damage(victim, self._journals(victim)[-1:], "damage_the_journal")

    async def damage_an_older_file(self, victim: Node) -> None:
        """A start does not read it, but brings on a pass of the scrub, which may else be minutes away."""
        await victim.stop()
        files = [*sorted(self._disks.data(victim).glob("*.run")), *self._journals(victim)[:-1]]
        await self._damage(victim, files, "damage_an_older_file")

    async def _damage(self, victim: Node, files: list[Path], kind: str) -> None:
        """No other fault comes until it is mended, since the other copy is the last."""
        stage = self._stage
        if not files:
            return
        path = stage.random.choice(files)
        inode, at = path.stat().st_ino, flip_a_bit(path, stage.random)
        stage.say(f"flipped a bit at byte {at} of {path.name}")
        self.counts[kind] += 1

        async def replaced() -> bool:
            try:
                return path.stat().st_ino != inode
            except FileNotFoundError:
                return True

        await stage.heal()
        await stage.until(f"{victim.host} to mend {path.name}", replaced)

    def _journals(self, server: Node) -> list[Path]:
        return sorted(self._disks.data(server).glob("[0-9]*.journal"))

    def _counted(self, fault: faults.Fault) -> faults.Fault:
        @wraps(fault)
        async def sparing(stage: Stage, victim: Node) -> None:
            self.counts[fault.__name__] += 1
            if fault is faults.kill_every_server:
                for server in stage.cluster.others(*self.spared):
                    server.kill()
            elif fault in DEADLY and victim in self.spared:
                stage.say(f"it is spared, and {(victim := self._mortal()).host} is hit")
                await fault(stage, victim)
            else:
                await fault(stage, victim)

        return sparing

    def _mortal(self) -> Node:
        return self._stage.random.choice(self._stage.cluster.others(*self.spared))

    async def _favourite(self) -> Node | None:
        stage = self._stage
        machine = stage.random.choice([None, COORDINATOR, MACHINE])
        return await (stage.home_of(machine) if machine else stage.sequencer())

    def _relent(self) -> None:
        self._disks.free()
        for workload in self._workloads:
            workload.revive()
