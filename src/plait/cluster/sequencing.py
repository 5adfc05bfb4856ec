"""The sequencer's work: commits a cut whenever the last has ended and something waits."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import msgspec

from plait.cluster import tree
from plait.cluster.election import BEACON_SECONDS, Election
from plait.cluster.follower import Follower
from plait.cluster.messages import Announce, Health, Propose, Report
from plait.cluster.peers import Peers
from plait.cluster.planner import Planner
from plait.errors import Unavailable
from plait.log.local import Local
from plait.ordering.box import MAX_WRITE_BYTES, Box
from plait.ordering.changes import Change, Join, Prune, TakeOver
from plait.ordering.cut import Cut, Proposal
from plait.ordering.sequencer import Reports, Tally, make_cut
from plait.wire import native

MAX_QUEUED_PROPOSALS = 20_000
RETRY_SECONDS = 0.2  # once the same cut has failed twice
# A server that has stopped trying must forget its failure, or none would ever stand again.
FAILURE_MEMORY_SECONDS = 3.0

logger = logging.getLogger("plait")


class _Failure(NamedTuple):
    cut: int
    cause: str
    first_at: float
    last_at: float


class Sequencing:
    """Every server has one. `health` gives that of the servers which it hears, itself too."""

    def __init__(
        self,
        local: Local,
        box: Box,
        follower: Follower,
        peers: Peers,
        health: Callable[[], dict[int, Health]],
    ) -> None:
        self._runtime = local.runtime
        self._state = local.ledger.state
        self._box = box
        self._follower = follower
        self._peers = peers
        self._health = health
        self._loop = asyncio.get_running_loop()
        self._planner = Planner(self._state, local.limits.prune_cuts)
        self._election = Election(self._state)
        self._tally = Tally()
        self._queued: dict[int, tuple[Proposal, int]] = {}  # by ticket, with its size
        self._work = asyncio.Event()
        self._prunable = asyncio.Event()
        self._review_due = False
        self._relaying = False
        self._committed_at = 0.0
        self._failure = _Failure(0, "", 0.0, 0.0)

    @property
    def _leading(self) -> bool:
        return self._state.sequencer == self._state.me

    def lasting_trouble(self, seconds: float) -> str | None:
        """Why it cannot commit the next cut. The box may answer reads meanwhile, as a full etcd does."""
        failure, now = self._failure, self._loop.time()
        holds = failure.cut > self._state.head.cut and now - failure.last_at < FAILURE_MEMORY_SECONDS
        return failure.cause if holds and now - failure.first_at >= seconds else None

    def review(self) -> None:
        """Look again at the servers' health."""
        self._review_due = True
        self._work.set()

    def report(self, reports: Reports) -> None:
        """This server's own."""
        state = self._state
        if self._leading:
            self.hear(Report(reports, relayed=True))
        elif peer := self._peers.all.get(target := tree.aggregator(state, self._peers.suspects())):
            peer.tell(Report(reports, relayed=target == state.sequencer))

    def hear(self, report: Report) -> None:
        self._tally.merge(report.reports)
        if self._leading:
            self._work.set()
        elif not (report.relayed or self._relaying):
            self._relaying = True
            self._loop.call_soon(self._relay)

    def consider(self, message: Propose) -> None:
        """A proposal that comes twice is made once."""
        state, ticket = self._state, message.proposal.ticket
        if ticket in self._queued or len(self._queued) >= MAX_QUEUED_PROPOSALS:
            return
        for number in range(message.as_of + 1, state.head.cut + 1):
            cut = state.boxed_cuts.get(number)
            if cut is None or any(proposal.ticket == ticket for proposal in cut.proposals):
                return
        self._queued[ticket] = (message.proposal, len(msgspec.msgpack.encode(message.proposal)))
        self._work.set()

    def after_cut(self, cut: Cut | None) -> None:
        """For a cut with proposals, or a snapshot."""
        if cut is None or not self._leading:
            self._queued.clear()  # their proposers send them again
        else:
            for proposal in cut.proposals:
                self._queued.pop(proposal.ticket, None)
                if isinstance(proposal.change, Prune):
                    self._prunable.set()

    async def run(self) -> None:
        while True:
            await self._work.wait()
            self._work.clear()
            if cut := self._next_cut():
                await self._commit(cut)

    async def prune(self) -> None:
        while True:
            await self._prunable.wait()
            self._prunable.clear()
            with suppress(Unavailable):  # the next pruning covers this one's cuts too
                await self._box.prune(self._state.pruned_through, self._state.kept_cuts())

    def _next_cut(self) -> Cut | None:
        state, now = self._state, self._loop.time()
        if self._follower.halted or self._follower.broken or state.me not in state.servers:
            return None
        planned: list[Change] = []
        beacon = False
        if self._review_due:
            health, suspects = self._health(), self._peers.suspects()
            if any(seen.halted and seen.history > (state.era, state.head.cut) for seen in health.values()):
                return None  # the box has gone back, and one more cut would fork the history
            self._review_due = False
            if not self._leading and self._election.should_stand(health, now):
                planned.append(TakeOver(state.me))
            if self._leading or planned:
                planned += self._planner.plan(health, suspects, now)
                beacon = bool(suspects) and now - self._committed_at >= BEACON_SECONDS
        if not (self._leading or planned):
            return None
        proposals = [*map(Proposal, planned)]
        room = MAX_WRITE_BYTES  # the last may pass it by its own size, which etcd's limit allows for
        for proposal, size in self._queued.values():
            if room > 0:
                proposals.append(proposal)
                room -= size
        durable = self._tally.durable(state.shards)
        if not (durable or proposals or beacon):
            return None
        runtime = self._runtime
        return make_cut(
            state.head, state.shards, durable, proposals, runtime.random.getrandbits(63), runtime.now_ms()
        )

    async def _commit(self, cut: Cut) -> None:
        state, follower = self._state, self._follower
        joining = [p.change.address for p in cut.proposals if isinstance(p.change, Join)]
        addresses = (
            list(dict.fromkeys([*(s.address for s in state.members()), *joining])) if joining else None
        )
        with suppress(Unavailable):
            if await self._write(cut, addresses):
                self._committed_at = self._loop.time()
                self._announce(cut)
                follower.offer(cut)
                await follower.reach(cut.number)
                self._work.set()
                return
        # Whether it lost the race or its answer was lost, only the box knows what the next cut is.
        with suppress(Unavailable):
            await follower.fresh()
        self.review()

    async def _write(self, cut: Cut, addresses: list[str] | None) -> bool:
        try:
            return await self._box.commit(self._state.cluster_id, cut, addresses)
        except Unavailable as error:
            now = self._loop.time()
            if self.lasting_trouble(0):
                self._failure = _Failure(cut.number, str(error), self._failure.first_at, now)
                await asyncio.sleep(RETRY_SECONDS)
            else:
                self._failure = _Failure(cut.number, str(error), now, now)
                logger.warning("%s", error)
            raise

    def _announce(self, cut: Cut) -> None:
        state, peers = self._state, self._peers
        encoded = Announce.encode(cut)
        plain = native.encode_request(0, Announce(encoded, []))
        groups = tree.announcements(state, peers.suspects()) if self._leading else [[s] for s in peers.all]
        for first, *rest in groups:
            if peer := peers.all.get(first):
                peer.tell(Announce(encoded, rest) if rest else plain)

    def _relay(self) -> None:
        self._relaying = False
        if not self._leading and (sequencer := self._peers.all.get(self._state.sequencer)):
            sequencer.tell(Report(self._tally.take_news(), relayed=True))
