"""Lamport's clock: one counter that rises along every chain of cause and effect."""

import threading

import msgspec

from plait.errors import Invalid, WrongType


class LamportTime(msgspec.Struct, frozen=True, order=True, array_like=True):
    """Totally ordered: by counter, and by node between equal counters."""

    counter: int
    node: str = ""

    def __post_init__(self) -> None:
        if self.counter < 0:
            raise Invalid(f"a counter cannot be negative, got {self.counter}")


class LamportClock:
    """If one event may have caused another, its time is lower. The converse does not hold.

    Clocks with different `node` names never give equal times. Safe to share between threads.
    """

    def __init__(self, node: str = "") -> None:
        self._last = LamportTime(0, node)
        self._lock = threading.Lock()

    @property
    def last(self) -> LamportTime:
        """The time of the latest event here."""
        return self._last

    def tick(self) -> LamportTime:
        """Stamp a local event, or a message about to be sent."""
        return self.observe(self._last)

    def observe(self, remote: LamportTime) -> LamportTime:
        """Stamp the receipt of a message that carries `remote`."""
        if not isinstance(remote, LamportTime):
            raise WrongType(f"expected a LamportTime, got {type(remote).__name__}")
        with self._lock:
            self._last = LamportTime(max(self._last.counter, remote.counter) + 1, self._last.node)
            return self._last
