"""When a server should try to become the sequencer. The box decides, so a wrong guess only costs time."""

from collections.abc import Mapping

from plait.cluster.messages import Health
from plait.log.state import State

# While it misses any server, the sequencer commits a cut this often, to show through the box that it lives.
BEACON_SECONDS = 1.0
SILENCE_SECONDS = 3.0
TURN_SECONDS = 0.3  # each candidate waits this much longer than the one before


class Election:
    def __init__(self, state: State) -> None:
        self._state = state
        self._doubt: tuple[int, float] | None = None  # which sequencer, and since when
        self._last_cut = (0, 0.0)  # its number, and when it was first seen

    def should_stand(self, health: Mapping[int, Health], now: float) -> bool:
        """`health` is of the servers that this one hears, itself too."""
        state = self._state
        if self._last_cut[0] != state.head.cut:
            self._last_cut = (state.head.cut, now)
        side = sorted(
            server
            for server, seen in health.items()
            if seen.distrusts == state.sequencer and not (seen.unable or seen.leaving)
        )
        if state.me not in side:
            self._doubt = None
            return False
        if self._doubt is None or self._doubt[0] != state.sequencer:
            self._doubt = (state.sequencer, now)
        turn = TURN_SECONDS * side.index(state.me)
        # Only the larger side unseats a living sequencer, so two sides of a partition cannot take turns.
        if len(side) > sum(server.up and server.id not in side for server in state.members()):
            return now - self._doubt[1] >= turn
        return now - max(self._doubt[1], self._last_cut[1]) >= SILENCE_SECONDS + turn
