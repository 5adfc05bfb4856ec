"""What the log needs from whatever puts records in order: a single server's journal, or a cluster."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from plait.errors import Error
from plait.log.append import Outcome
from plait.log.catalog import ChangeResult
from plait.log.intake import Intake, Offer
from plait.log.state import Partition
from plait.ordering.changes import Change
from plait.wire.messages import Call, Problem, Reply

Done = Callable[[list[Outcome]], None]


class Overview(NamedTuple):
    obstacles: list[Problem]  # why appends cannot succeed now
    warnings: list[Problem]
    cuts: dict[int, int]  # for each server that is heard, the last that it has applied
    skews_ms: dict[int, float]


class Order(Protocol):
    intake: Intake
    incarnation: int
    is_single: bool  # the state cannot tell: it lists no servers until this one has founded its cluster

    async def run(self) -> None:
        """Work until `stop`. If it raises, nothing more may be served."""

    async def stop(self) -> None: ...

    def submit(self, offers: Sequence[Offer | Error], done: Done) -> None:
        """Call `done` later, with an outcome for each offer that rests on ordered state alone."""

    async def propose(self, change: Change) -> ChangeResult: ...

    async def fresh(self) -> None:
        """Return once the state includes every cut that was committed before this call."""

    async def reach(self, cut: int) -> None:
        """Return once this cut, which another server has applied, is applied here."""

    def check_following(self) -> None:
        """Raise NotNow if this server is cut off from new cuts, so that a subscriber turns to another."""

    def replicas_for_new_shard(self) -> tuple[int, ...]: ...

    def reachable(self, server: int) -> bool: ...

    async def ask(self, server: int, query: Call[Reply]) -> Reply:
        """Another server's answer."""

    def overview(self) -> Overview: ...

    def why_homeless(self, partition: Partition) -> Problem: ...

    async def recover(self, without: Sequence[int]) -> bool:
        """Rebuild the consensus box from the servers, and return whether it had to."""
