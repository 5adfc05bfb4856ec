"""Changes that this server wants made. Each is sent to the sequencer until it shows up in a cut."""

import asyncio
from collections.abc import Callable

from plait.cluster.messages import Propose
from plait.log import producers
from plait.log.catalog import ChangeResult
from plait.log.intake import Intake
from plait.log.state import Partition, State
from plait.ordering.changes import Change, Handed, HandOver
from plait.ordering.cut import Cut, Proposal
from plait.runtime.seams import Runtime

RESEND_SECONDS = 0.5


class Proposals:
    def __init__(self, state: State, runtime: Runtime, send: Callable[[Propose], None]) -> None:
        self._state = state
        self._random = runtime.random
        self._send = send
        self._loop = asyncio.get_running_loop()
        self._open: dict[int, tuple[Proposal, asyncio.Future[ChangeResult]]] = {}
        self._sent = (state.sequencer, 0.0)  # to whom, and when
        self._handed: set[tuple[int, int]] = set()

    def add(self, change: Change) -> asyncio.Future[ChangeResult]:
        """Cancel the future to stop asking; the change may still be made."""
        proposal = Proposal(change, self._random.getrandbits(63) | 1)
        result: asyncio.Future[ChangeResult] = self._loop.create_future()
        self._open[proposal.ticket] = (proposal, result)
        self._send(Propose(proposal, self._state.head.cut))
        return result

    def after_cut(self, cut: Cut, results: list[ChangeResult]) -> None:
        for proposal, result in zip(cut.proposals, results, strict=True):
            if (mine := self._open.pop(proposal.ticket, None)) and not mine[1].done():
                mine[1].set_result(result)

    def resend(self) -> None:
        state, now = self._state, self._loop.time()
        if state.sequencer != self._sent[0] or now - self._sent[1] >= RESEND_SECONDS:
            self._sent = (state.sequencer, now)
            self._open = {ticket: pair for ticket, pair in self._open.items() if not pair[1].done()}
            for proposal, _ in self._open.values():
                self._send(Propose(proposal, state.head.cut))

    def hand_over(self, intake: Intake, *, joined: bool) -> None:
        """Say where the moving partitions ended, for those of which this server can be sure."""
        state = self._state

        def has_ended(partition: Partition) -> bool:
            shard = state.shards[partition.shard]
            if shard.final_cut is not None:
                return state.me in shard.replicas
            return joined and shard.replicas[0] == state.me and intake.newest(partition.key) is None

        if not state.moving:
            self._handed.clear()
        handed: list[Handed] = []
        weight = 0
        for key, partition in state.moving.items():
            if (key, partition.epoch) not in self._handed and has_ended(partition):
                self._handed.add((key, partition.epoch))
                end = producers.to_hand_over(state, partition.end)
                if handed and weight + len(end.producers) > producers.HAND_OVER_WEIGHT:
                    self.add(HandOver(handed))
                    handed, weight = [], 0
                handed.append(Handed(key, partition.epoch, end))
                weight += 1 + len(end.producers)
        if handed:
            self.add(HandOver(handed))
