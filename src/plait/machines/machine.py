"""What a machine is. It decides, and does no I/O: the same commands always give the same state."""

from collections.abc import Iterable
from typing import Any, Protocol

from plait.wire.messages import TransactionId


class Step:
    """All that a machine may know of the world while it applies a command."""

    __slots__ = ("position", "restored_ms", "time_ms", "transaction", "verdicts", "wall_ms")

    def __init__(self) -> None:
        self.position = 0  # of the entry that holds the command; an entry may hold many
        self.wall_ms = 0  # as logged with it
        self.time_ms = 0  # the highest of those so far
        self.restored_ms = 0  # when the log had last been made from a backup, as logged with it
        self.transaction: TransactionId | None = None  # the one that the command names, if still undecided
        self.verdicts: dict[TransactionId, bool] = {}  # kept until their markers are in a cut

    def decide(self, *, commit: bool) -> None:
        assert self.transaction
        self.verdicts[self.transaction] = commit


class Machine(Protocol):
    def apply(self, command: Any, step: Step) -> object:
        """The result, which nothing may change later. It may raise an Error, having changed nothing."""

    def abandon(self, transaction: TransactionId, step: Step) -> None:
        """A transaction of which it is the judge has been aborted, as a rule for taking too long."""

    def snapshot(self) -> Iterable[bytes]:
        """The state as of this call, in parts of a few megabytes at most. They are taken a few at a time."""

    def restore(self, part: memoryview) -> None:
        """Called on a new machine, with each part in turn."""
