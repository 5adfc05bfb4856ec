"""The vector clock: a counter for each node, which tells cause from coincidence."""

import threading

import msgspec

from plait.errors import Invalid, WrongType


class VectorTime(msgspec.Struct, frozen=True, array_like=True):
    """How many events of each node are known. Treat `counts` as read-only.

    Partially ordered, as sets are: `a < b` means that a happened before b, and two times may be neither.
    """

    counts: dict[str, int] = msgspec.field(default_factory=dict)

    def __post_init__(self) -> None:
        if any(count < 0 for count in self.counts.values()):
            raise Invalid(f"a count cannot be negative, got {self.counts}")
        # A private copy in one form, so that equal times compare, hash and encode alike.
        counts = {node: count for node, count in sorted(self.counts.items()) if count}
        msgspec.structs.force_setattr(self, "counts", counts)

    def __hash__(self) -> int:
        return hash(tuple(self.counts.items()))

    def __le__(self, other: "VectorTime") -> bool:
        if not isinstance(other, VectorTime):
            return NotImplemented
        return all(count <= other.count(node) for node, count in self.counts.items())

    def __lt__(self, other: "VectorTime") -> bool:
        if not isinstance(other, VectorTime):
            return NotImplemented
        return self.counts != other.counts and self <= other

    def count(self, node: str) -> int:
        return self.counts.get(node, 0)

    def concurrent_with(self, other: "VectorTime") -> bool:
        """Whether neither event knew of the other."""
        return not (self <= other or other <= self)

    def merge(self, other: "VectorTime") -> "VectorTime":
        """The lowest time that is at or after both."""
        nodes = self.counts.keys() | other.counts.keys()
        return VectorTime({node: max(self.count(node), other.count(node)) for node in nodes})


class VectorClock:
    """One event's time is lower than another's exactly if it may have caused it.

    Every clock needs a `node` name of its own. Safe to share between threads.
    """

    def __init__(self, node: str) -> None:
        if not isinstance(node, str):
            raise WrongType(f"a node's name must be a str, got {type(node).__name__}")
        self._node = node
        self._last = VectorTime()
        self._lock = threading.Lock()

    @property
    def last(self) -> VectorTime:
        """The time of the latest event here."""
        return self._last

    def tick(self) -> VectorTime:
        """Stamp a local event, or a message about to be sent."""
        with self._lock:
            return self._step_from(self._last)

    def observe(self, remote: VectorTime) -> VectorTime:
        """Stamp the receipt of a message that carries `remote`."""
        if not isinstance(remote, VectorTime):
            raise WrongType(f"expected a VectorTime, got {type(remote).__name__}")
        with self._lock:
            return self._step_from(self._last.merge(remote))

    def _step_from(self, known: VectorTime) -> VectorTime:
        self._last = VectorTime(known.counts | {self._node: known.count(self._node) + 1})
        return self._last
