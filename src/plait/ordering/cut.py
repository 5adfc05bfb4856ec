"""Cuts, and the rule that turns them into positions."""

from collections.abc import Iterator

from msgspec import Struct

from plait.ordering.changes import ROUTINE_CHANGES, Change


class Proposal(Struct, array_like=True, frozen=True):
    """The `ticket` lets its proposer find it in a cut."""

    change: Change
    ticket: int = 0


class Cut(Struct, array_like=True, tag=0, frozen=True, gc=False):
    """One step of the total order.

    `advances` lists, by rising shard id, how many more records of each shard are durable. They take
    the positions from `start` on, in that order. `topic_ends` gives, for each topic among them, the
    position just past its last. The `proposals` take effect after the records.

    Each cut names the `id` of the one before, so two histories cannot be taken for one.
    """

    number: int
    id: int
    previous: int
    time_ms: int
    start: int
    advances: list[tuple[int, int]]
    topic_ends: dict[int, int]
    proposals: list[Proposal]

    @property
    def reconfigures(self) -> bool:
        return not all(isinstance(proposal.change, ROUTINE_CHANGES) for proposal in self.proposals)

    def shares(self) -> Iterator[tuple[int, int, int]]:
        """For each shard that advanced: its id, and the positions from and up to which its records go."""
        position = self.start
        for shard, records in self.advances:
            yield shard, position, position + records
            position += records


class Head(Struct, gc=False):
    """Where the order stands after a cut. `tail` is the next position to be given."""

    cut: int = 0
    id: int = 0
    time_ms: int = 0
    tail: int = 0
