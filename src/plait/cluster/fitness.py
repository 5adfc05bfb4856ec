"""Which servers the sequencer may give shards to."""

from collections.abc import Mapping

from plait.cluster.appends import STALL_SECONDS
from plait.cluster.messages import Health
from plait.cluster.settings import HEARTBEAT_SECONDS
from plait.log.state import State

SLOW_DISK_REST_SECONDS = 20.0  # an idle disk says nothing of how it will do under load


class Fitness:
    def __init__(self, state: State) -> None:
        self._state = state
        self._watched = 0.0  # seconds, without this server's own pauses
        self._last_look = 0.0
        self._behind: dict[int, tuple[float, int]] = {}  # since when a server has lacked which cut
        self._deaf: dict[int, float] = {}  # since when it has not heard this one
        self._slow_until: dict[int, float] = {}  # by incarnation

    def judge(self, health: Mapping[int, Health], now: float) -> set[int]:
        """`health` is of the servers that the sequencer hears, itself too."""
        state = self._state
        self._watched += min(now - self._last_look, 2 * HEARTBEAT_SECONDS)
        self._last_look = now
        self._behind = {
            server: lag
            if (lag := self._behind.get(server)) and seen.cut < lag[1]
            else (self._watched, state.head.cut)
            for server, seen in health.items()
            if seen.cut < state.head.cut
        }
        self._deaf = {
            s: self._deaf.get(s, self._watched) for s, seen in health.items() if state.me in seen.suspects
        }
        since = self._watched - STALL_SECONDS
        fit = {
            server
            for server, seen in health.items()
            if seen.incarnation == state.servers[server].incarnation
            and not (seen.disk_full or seen.halted or seen.leaving)
            and self._behind.get(server, (self._watched,))[0] > since
            and self._deaf.get(server, self._watched) > since
        }
        # A slow server is better than none.
        self._slow_until = {run: until for run, until in self._slow_until.items() if until > now}
        for seen in health.values():
            if seen.write_seconds >= STALL_SECONDS:
                self._slow_until[seen.incarnation] = now + SLOW_DISK_REST_SECONDS
        quick = {server for server in fit if health[server].incarnation not in self._slow_until}
        return (
            quick
            if sum(state.servers[server].role == "active" for server in quick) >= state.replicas
            else fit
        )
