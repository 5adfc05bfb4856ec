"""Says in words what is wrong, and in which layer. It decides nothing."""

from collections.abc import Iterable, Iterator, Mapping

from plait.cluster.messages import Health
from plait.errors import Layer
from plait.log import shards
from plait.log.scribe import DISK_FULL
from plait.log.state import NO_SHARD, Shard, State
from plait.wire.messages import Problem

SLOW_WRITE_SECONDS = 1.0
NOTABLE_SKEW_MS = 1000


class Diagnosis:
    """`health` is of the servers that this one hears, itself too."""

    def __init__(self, state: State, health: Mapping[int, Health]) -> None:
        self._state = state
        self._health = health
        self._own = health[state.me]

    def outage(self) -> Problem | None:
        """Why no shard of this server can be ordered."""
        state, own = self._state, self._own
        me, sequencer = self._name(state.me), self._name(state.sequencer)
        seen = self._health.get(state.sequencer)
        if halted := own.halted or next(
            (h.halted for h in self._health.values() if h.halted and h.history > own.history), None
        ):
            return Problem("consensus", f"the cluster has halted: {halted}")
        if seen and seen.unable:
            layer: Layer = "consensus" if seen.box_trouble or seen.halted else "sequencer"
            return Problem(layer, f"the sequencer, {sequencer}, cannot commit cuts: {seen.unable}")
        if state.sequencer in own.suspects:
            if own.box_trouble:
                return Problem(
                    "consensus", f"{me} can reach neither the sequencer nor etcd: {own.box_trouble}"
                )
            return Problem("sequencer", f"{me} cannot reach the sequencer, {sequencer}")
        return None

    def why_stalled(self, shard: Shard) -> Problem:
        if problem := self._broken(shard) or self.outage():
            return problem
        slow = [self._name(s) for s in shard.replicas if s in self._health and self._is_slow(s)]
        cause = (
            f"the disk of {' and '.join(slow)} is"
            if slow
            else f"{self._names(shard.replicas)} answer, but are"
        )
        return Problem("replicas", f"shard {shard.id} is slow, not down: {cause} behind with its writes")

    def obstacles(self) -> Iterator[Problem]:
        """Why some appends cannot succeed now."""
        state = self._state
        if outage := self.outage():
            yield outage
        if not state.open_shards:
            usable = [server.id for server in state.members() if server.up and server.role == "active"]
            lacking = (
                "they cannot reach each other"
                if len(usable) >= state.replicas
                else f"only {len(usable)} can take part"
            )
            down = [server.id for server in state.members() if not server.up]
            yield Problem(
                "replicas",
                f"no shard is open: each needs {state.replicas} servers, and {lacking}"
                + (f" ({self._names(usable)})" if usable else "")
                + (f"; down: {self._names(down)}" if down else ""),
            )
        stalled = {shard for seen in self._health.values() for shard in seen.stalled_shards}
        for shard in state.open_shards.values():
            if problem := self._broken(shard) or (
                not outage and shard.id in stalled and self.why_stalled(shard)
            ):
                yield problem
        for shard_id in sorted({partition.shard for partition in state.moving.values()}):
            if not any(server in self._health for server in state.shards[shard_id].replicas):
                yield self.stranded(state.shards[shard_id])
        for topic in state.topics.values():
            if state.open_shards and topic.partitions[0].home == NO_SHARD:
                yield Problem(
                    "replicas", f"topic {topic.name!r} is pinned to servers that have no open shard"
                )

    def stranded(self, shard: Shard) -> Problem:
        return Problem(
            "replicas", f"the partitions of shard {shard.id} wait for {self._names(shard.replicas)} to return"
        )

    def warnings(self, skews_ms: Mapping[int, float]) -> Iterator[Problem]:
        """What does not stop appends, but needs care."""
        state = self._state
        for server in state.members():
            name, seen = self._name(server.id), self._health.get(server.id)
            if seen is None:
                yield Problem("replicas", f"{name} does not answer {self._name(state.me)}")
            elif trouble := seen.halted or (seen.disk_full and f"its {DISK_FULL}"):
                yield Problem("consensus" if seen.halted else "replicas", f"{name}: {trouble}")
            elif self._is_slow(server.id):
                yield Problem(
                    "replicas", f"{name} is slow, not down: a write has taken {seen.write_seconds:.0f} s"
                )
            elif seen.box_trouble and server.id != state.sequencer:
                yield Problem("consensus", f"{name} cannot use etcd: {seen.box_trouble}")
            elif not server.up and state.sequencer in seen.suspects:
                yield Problem(
                    "sequencer", f"{name} cannot reach the sequencer, {self._name(state.sequencer)}"
                )
            elif cut_off := [
                other for other in seen.suspects if other in self._health and server.id != state.me
            ]:
                yield Problem("replicas", f"{name} cannot reach {self._names(cut_off)}")
            if abs(skew := skews_ms.get(server.id, 0)) >= NOTABLE_SKEW_MS:
                yield Problem(
                    "replicas", f"the clock of {name} differs by {skew / 1000:+.1f} s, which skews retention"
                )
        if sum(server.up and server.role == "active" for server in state.members()) == state.replicas:
            yield Problem("replicas", "there is no spare server: appends would stop if one more failed")
        needed = map(state.shards.__getitem__, sorted(shards.holding(state.topics.values())))
        short = [
            s.id
            for s in needed
            if s.length and sum(state.servers[h].up for h in state.holders(s)) < state.replicas
        ]
        if short:
            yield Problem(
                "replicas",
                f"{len(short)} shard(s), such as {short[0]}, have fewer than {state.replicas} copies up",
            )

    def _broken(self, shard: Shard) -> Problem | None:
        primary, *backups = shard.replicas
        seen = self._health.get(primary)
        if seen is None:
            return Problem(
                "replicas", f"the primary of shard {shard.id}, {self._name(primary)}, does not answer"
            )
        if lost := [backup for backup in backups if backup in seen.suspects]:
            return Problem(
                "replicas",
                f"the replicas of shard {shard.id} cannot reach each other: {self._names([primary, *lost])}",
            )
        for server in shard.replicas:
            if (health := self._health.get(server)) and health.disk_full:
                return Problem(
                    "replicas",
                    f"shard {shard.id} cannot be written on {self._name(server)}: its {DISK_FULL}",
                )
        return None

    def _is_slow(self, server: int) -> bool:
        return self._health[server].write_seconds >= SLOW_WRITE_SECONDS

    def _name(self, server: int) -> str:
        return f"server {server} ({self._state.servers[server].address})"

    def _names(self, servers: Iterable[int]) -> str:
        return " and ".join(map(self._name, servers))
