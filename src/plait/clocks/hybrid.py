"""The hybrid logical clock: Lamport's guarantee, in times that stay close to the wall clock."""

import threading
import time
from collections.abc import Callable

import msgspec

from plait.errors import Invalid, WrongType


class HybridTime(msgspec.Struct, frozen=True, order=True, array_like=True):
    """Totally ordered: by milliseconds since 1970, then by counter, then by node."""

    wall_ms: int
    counter: int = 0
    node: str = ""

    def __post_init__(self) -> None:
        if self.counter < 0:
            raise Invalid(f"a counter cannot be negative, got {self.counter}")


def _system_wall_ms() -> int:
    return time.time_ns() // 1_000_000


class HybridClock:
    """If one event may have caused another, its time is lower, even if a wall clock steps back.

    `wall_ms` reads the wall clock. `max_ahead_ms` bounds how far past it a remote time may drag this
    clock (None: no bound). Clocks with different `node` names never give equal times. Safe to share
    between threads.
    """

    def __init__(
        self,
        node: str = "",
        *,
        wall_ms: Callable[[], int] = _system_wall_ms,
        max_ahead_ms: int | None = 60_000,
    ) -> None:
        if max_ahead_ms is not None and max_ahead_ms < 0:
            raise Invalid(f"max_ahead_ms cannot be negative, got {max_ahead_ms}")
        self._wall_ms = wall_ms
        self._max_ahead_ms = max_ahead_ms
        self._last = HybridTime(0, 0, node)
        self._lock = threading.Lock()

    @property
    def last(self) -> HybridTime:
        """The time of the latest event here."""
        return self._last

    def tick(self) -> HybridTime:
        """Stamp a local event, or a message about to be sent."""
        with self._lock:
            return self._step_from(self._last, self._wall_ms())

    def observe(self, remote: HybridTime) -> HybridTime:
        """Stamp the receipt of a message that carries `remote`.

        Raises Invalid, and changes nothing, if that would drag this clock past `max_ahead_ms`.
        """
        if not isinstance(remote, HybridTime):
            raise WrongType(f"expected a HybridTime, got {type(remote).__name__}")
        with self._lock:
            wall = self._wall_ms()
            # A time that this clock has already reached drags nothing, even after the wall clock fell back.
            drags = remote.wall_ms > self._last.wall_ms
            if drags and self._max_ahead_ms is not None and remote.wall_ms - wall > self._max_ahead_ms:
                raise Invalid(
                    f"{remote} is {remote.wall_ms - wall} ms ahead of the wall clock here, and "
                    f"max_ahead_ms is {self._max_ahead_ms}: check the clocks of both machines"
                )
            return self._step_from(max(self._last, remote), wall)

    def _step_from(self, known: HybridTime, wall: int) -> HybridTime:
        if wall > known.wall_ms:
            self._last = HybridTime(wall, 0, self._last.node)
        else:
            self._last = HybridTime(known.wall_ms, known.counter + 1, self._last.node)
        return self._last
