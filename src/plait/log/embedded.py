"""Ordering on a single server, whose consensus box is its own journal.

A cut is the trailer of the block that holds the records it orders. One sync makes both durable, and one
checksum covers both, so a crash keeps both or neither.
"""

import asyncio
from collections.abc import Sequence

from plait.errors import Conflict, Error, Invalid, NotFound, OutOfSequence, Unavailable
from plait.log.append import Append, Outcome
from plait.log.catalog import ChangeResult
from plait.log.intake import Intake, Offer
from plait.log.ledger import durable_of
from plait.log.local import Local
from plait.log.order import Done, Overview
from plait.log.scribe import DISK_FULL
from plait.log.state import Partition
from plait.ordering.changes import Change
from plait.ordering.cut import Proposal
from plait.ordering.sequencer import make_cut
from plait.wire.messages import Call, Problem, Reply

SLOW_COMMIT_SECONDS = 2.0
_DISK_FULL = f"the server's {DISK_FULL}"


class EmbeddedOrder:
    incarnation = 0
    is_single = True

    def __init__(self, local: Local) -> None:
        self._local = local
        self._state = local.ledger.state
        self._scribe = local.scribe
        self.intake = Intake()
        self._unwritten: list[Append] = []
        self._waiting: list[tuple[list[Outcome], Done]] = []
        self._proposals: list[tuple[Change, asyncio.Future[ChangeResult]]] = []

    async def run(self) -> None:
        await self._scribe.run(self._commit, lambda: None)

    async def stop(self) -> None:
        self._scribe.stop()

    def submit(self, offers: Sequence[Offer | Error], done: Done) -> None:
        outcomes: list[Outcome] = []
        for offer in offers:
            outcome = offer if isinstance(offer, Error) else self.intake.admit(offer, self._unwritten.append)
            if isinstance(offer, Offer) and offer.dependent and isinstance(outcome, Append):
                outcome.needs = outcomes[:]
            outcomes.append(outcome)
        self._waiting.append((outcomes, done))
        self._scribe.wake()

    async def propose(self, change: Change) -> ChangeResult:
        result: asyncio.Future[ChangeResult] = asyncio.get_running_loop().create_future()
        self._proposals.append((change, result))
        self._scribe.wake()
        return await result

    async def fresh(self) -> None:
        pass  # a cut is applied before anyone is told of it

    async def reach(self, cut: int) -> None:
        pass

    def check_following(self) -> None:
        pass

    def replicas_for_new_shard(self) -> tuple[int, ...]:
        return (0,)

    def reachable(self, server: int) -> bool:
        return False

    async def ask(self, server: int, query: Call[Reply]) -> Reply:
        raise AssertionError("a single server holds every shard")

    def overview(self) -> Overview:
        obstacles = [Problem("replicas", _DISK_FULL)] if self._scribe.full else []
        if (waited := self._scribe.busy_seconds()) >= SLOW_COMMIT_SECONDS:
            obstacles.append(
                Problem("replicas", f"the server's disk is slow: a write has taken {waited:.0f} s so far")
            )
        return Overview(obstacles, [], {0: self._state.head.cut}, {0: 0.0})

    def why_homeless(self, partition: Partition) -> Problem:
        raise AssertionError("on a single server every partition has a home")

    async def recover(self, without: Sequence[int]) -> bool:
        raise Invalid("this is a single server, which has no etcd to recover")

    async def _commit(self, everything: bool) -> bool:
        appends, self._unwritten = self._unwritten, []
        waiting, self._waiting = self._waiting, []
        proposals, self._proposals = self._proposals, []
        proposed = [Proposal(change) for change, _ in proposals]
        results = await self._write(appends, proposed)
        full = Unavailable(_DISK_FULL, "replicas") if results is None else None
        if full:
            # What arrived meanwhile was judged against this commit, so it is void too.
            appends, self._unwritten = appends + self._unwritten, []
            waiting, self._waiting = waiting + self._waiting, []
            for append in appends:
                append.void = full
        self.intake.settle(appends)
        for outcomes, done in waiting:
            done([_final(outcome, full) for outcome in outcomes])
        if full and appends:
            results = await self._write([], proposed)  # alone they may use the reserve
        for number, (_, future) in enumerate(proposals):
            if not future.done():
                future.set_result(results[number] if results else full)
        return True

    async def _write(self, appends: list[Append], proposals: list[Proposal]) -> list[ChangeResult] | None:
        """Commit and apply one cut. Returns None if there was no room for it."""
        # A batch takes its shard only now, between two cuts, so no change of homes can strand it.
        state, local = self._state, self._local
        live = []
        for append in appends:
            if append.needs and any(isinstance(other, Error) or other.void for other in append.needs):
                append.void = Conflict("a batch that had to be stored with it was refused")
            elif partition := state.partitions.get(append.key):
                append.shard, append.leader_epoch = partition.shard, partition.epoch
                live.append(append)
            else:
                append.void = NotFound("the topic has been deleted")
        if not (live or proposals):
            return []
        # With no rival sequencer, a cut's number is as good an id as any.
        cut = make_cut(
            state.head,
            state.shards,
            durable_of(live, state),
            proposals,
            state.head.cut + 1,
            local.runtime.now_ms(),
        )
        return local.apply(cut) if await self._scribe.write(live, [cut]) else None


def _final(outcome: Outcome, full: Error | None) -> Outcome:
    if isinstance(outcome, Append):
        return outcome.void or outcome
    # A verdict on offsets or sequences may have rested on batches that are now void.
    return full if full and isinstance(outcome, (Conflict, OutOfSequence)) else outcome
