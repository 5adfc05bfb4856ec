"""The sequencer's decisions about servers and shards. They only say when to act, and none bears on safety."""

from collections import Counter
from collections.abc import Collection, Mapping

import msgspec

from plait.cluster.fitness import Fitness
from plait.cluster.messages import Health
from plait.log.state import Server, Shard, State
from plait.ordering import changes

# A server that was unfit must be fit this long to be used again. It doubles while the server flaps.
STEADY_SECONDS = 0.5
MAX_STEADY_SECONDS = 16.0
FLAP_MEMORY_SECONDS = 60.0
UNSTALL_SECONDS = 15.0
# Every server keeps the box's cuts in its state. A cut is large with many shards, or with hand-overs.
PRUNE_BYTES = 256 << 10


def choose_backups(
    state: State,
    primary: int,
    usable: Collection[int],
    health: Mapping[int, Health],
    duties: Mapping[int, int],
) -> tuple[int, ...] | None:
    """The replicas for a new shard: in as many zones as can be, and then on the least burdened servers."""
    replicas = [primary]
    others = [s for s in sorted(usable) if s != primary and s not in health[primary].suspects]
    while len(replicas) < state.replicas:
        if not others:
            return None
        zones = {state.servers[server].zone for server in replicas}
        replicas.append(
            min(others, key=lambda s: (state.servers[s].zone in zones, duties.get(s, 0), s < primary))
        )
        others.remove(replicas[-1])
    return tuple(replicas)


def backup_duties(shards: Collection[Shard]) -> Counter[int]:
    return Counter(server for shard in shards for server in shard.replicas[1:])


class Planner:
    def __init__(self, state: State, prune_cuts: int) -> None:
        self._state = state
        self._prune_cuts = prune_cuts
        self._weighed = range(0), 0  # cuts that could be pruned, and their bytes
        self._fitness = Fitness(state)
        self._unfit_at: dict[int, float] = {}  # by incarnation, so that a restart starts clean
        self._falls: dict[int, tuple[float, float]] = {}  # by incarnation: when it last fell, and its wait
        self._unstalled: dict[
            int, tuple[float, int]
        ] = {}  # by primary: when a stall last ended a shard, and which

    def plan(
        self, health: Mapping[int, Health], suspects: Collection[int], now: float
    ) -> list[changes.Change]:
        """`health` is of the servers that the sequencer hears, itself too. Some may be unknown yet."""
        state = self._state
        plan: list[changes.Change] = []
        up = {server.id for server in state.members() if server.up}
        fit = self._fitness.judge(health, now)
        for server in state.members():
            known = health.get(server.id)
            if known is None and server.id not in suspects:
                continue
            if server.id not in fit:
                self._forget_ended_runs()
                self._unfit_at[server.incarnation] = now
                if server.up:
                    plan.append(changes.MarkDown(server.id))
                    up.remove(server.id)
                    self._note_fall(server, now)
            elif known and not server.up and self._may_return(server, known, now):
                plan.append(changes.MarkUp(server.id))
                up.add(server.id)

        usable = {s for s in up if s in health and state.servers[s].role == "active"}
        plan += self._plan_shards(up, usable, health, now)
        # A pruned cut lives on only in the servers that are up, so it needs as many as a record does.
        if up <= health.keys() and len(up) >= min(state.replicas, len(state.members())):
            through = min((health[server].durable_cut for server in up), default=0)
            cuts = through - state.pruned_through
            if cuts >= self._prune_cuts or self._prunable_bytes(through) >= PRUNE_BYTES:
                plan.append(changes.Prune(through))
        if health[state.me].leaving and (heirs := sorted(up & health.keys())):
            plan.append(changes.TakeOver(heirs[0]))
        return plan

    def _prunable_bytes(self, through: int) -> int:
        """It encodes only the cuts that are new since it was last asked."""
        state, (known, total) = self._state, self._weighed
        cuts = range(state.pruned_through + 1, through + 1)
        if known.start != cuts.start or known.stop > cuts.stop:
            known, total = range(0), 0
        total += sum(len(msgspec.msgpack.encode(state.boxed_cuts.get(n))) for n in cuts[len(known) :])
        self._weighed = cuts, total
        return total

    def _may_return(self, server: Server, health: Health, now: float) -> bool:
        """From here on it must have every cut, so it must already have those that are gone from the box."""
        if health.durable_cut < max(self._state.pruned_through, server.down_cut):
            return False
        fall = self._falls.get(server.incarnation)
        return fall is None or now - self._unfit_at[server.incarnation] >= fall[1]

    def _note_fall(self, server: Server, now: float) -> None:
        fell_at, wait = self._falls.get(server.incarnation, (-FLAP_MEMORY_SECONDS, STEADY_SECONDS))
        if now - fell_at >= FLAP_MEMORY_SECONDS:
            wait = STEADY_SECONDS
        elif now - fell_at > wait:  # or else this is the same fall, planned again
            wait = min(2 * wait, MAX_STEADY_SECONDS)
        self._falls[server.incarnation] = (now, wait)

    def _forget_ended_runs(self) -> None:
        running = {server.incarnation for server in self._state.members()}
        for run in self._unfit_at.keys() - running:
            del self._unfit_at[run]
            self._falls.pop(run, None)

    def _may_unstall(self, shard: Shard, now: float) -> bool:
        """A new shard cures a dead link but not a slow disk, so it is not tried again at once."""
        at, which = self._unstalled.get(shard.replicas[0], (now - UNSTALL_SECONDS, -1))
        if which != shard.id and now - at < UNSTALL_SECONDS:
            return False
        self._unstalled[shard.replicas[0]] = (now, shard.id)
        return True

    def _plan_shards(
        self, up: set[int], usable: set[int], health: Mapping[int, Health], now: float
    ) -> list[changes.Change]:
        state = self._state
        plan: list[changes.Change] = []
        staying: list[Shard] = []
        primaries: Counter[int] = Counter()
        wanted = {server: state.servers[server].shards for server in usable}
        for shard in state.open_shards.values():
            if up.issuperset(shard.replicas):
                seen = health.get(shard.replicas[0])
                if seen and (
                    (shard.id in seen.stalled_shards and self._may_unstall(shard, now))
                    or set(seen.suspects).intersection(shard.replicas)
                ):
                    plan.append(changes.FinalizeShard(shard.id))
                else:
                    staying.append(shard)
                    primaries[shard.replicas[0]] += 1
        duties = backup_duties(staying)
        for primary in sorted(usable):
            for _ in range(wanted[primary] - primaries[primary]):
                if replicas := choose_backups(state, primary, usable, health, duties):
                    plan.append(changes.AddShard(0, replicas))
                    duties.update(replicas[1:])
        settled = len(staying) == len(state.open_shards) and not (plan or state.moving)
        return self._improve(staying, usable, health, duties) if settled else plan

    def _improve(
        self, shards: list[Shard], usable: set[int], health: Mapping[int, Health], duties: Counter[int]
    ) -> list[changes.Change]:
        """Replace one shard whose backups could be in more zones, or on less burdened servers."""
        state = self._state

        def cost(replicas: tuple[int, ...], others: Counter[int]) -> tuple[int, int]:
            return -len({state.servers[s].zone for s in replicas}), sum(others[s] for s in replicas[1:])

        for replicas, shard in {shard.replicas: shard for shard in shards}.items():
            if usable.issuperset(replicas):
                others = duties - Counter(replicas[1:])
                better = choose_backups(state, replicas[0], usable, health, others)
                if better and cost(better, others) < cost(replicas, others):
                    return [changes.FinalizeShard(shard.id), changes.AddShard(0, better)]
        return []
