"""Clients' appends at a primary: admits them, and answers each once its outcome rests on ordered state."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from plait.cluster.follower import Follower
from plait.cluster.replica import Replica
from plait.errors import Conflict, Error, Moved, NotFound, NotNow, OutcomeUnknown, OutOfSequence, Unavailable
from plait.log.append import Append, Outcome
from plait.log.intake import Intake, Offer
from plait.log.order import Done
from plait.log.state import State
from plait.wire.batch import NO_PRODUCER
from plait.wire.messages import Problem

# A shard that orders nothing for this long takes no more, and its writers are told why.
STALL_SECONDS = 3.0
# A Kafka producer that is not idempotent would store a batch twice if it were told that the outcome is
# unknown. It waits 30 s for an answer by default, so its batches are taken and held for nearly that long.
PATIENCE_SECONDS = 25.0
# How long Kafka's producers retry by default. So long, one that is new to a moved partition begins at 0.
WARY_MS = 120_000
_VERDICTS = (Conflict, OutOfSequence, NotFound)  # refusals that depend on the state


@dataclass(slots=True)
class _Request:
    outcomes: list[Outcome]
    awaited: list[Append]
    done: Done
    layout: int  # under which it was judged
    patient: bool = False


class Appends:
    """`why_stalled` explains a shard that orders nothing, and `outage` is set while no shard can."""

    def __init__(
        self, state: State, replica: Replica, follower: Follower, why_stalled: Callable[[int], Problem]
    ) -> None:
        self._state = state
        self._replica = replica
        self._follower = follower
        self._why_stalled = why_stalled
        self._loop = asyncio.get_running_loop()
        self._waiting: list[_Request] = []
        self._confirming: set[asyncio.Task[None]] = set()
        self.intake = Intake()
        self.outage: Problem | None = None
        self.stalled: set[int] = set()

    def submit(self, offers: Sequence[Offer | Error], done: Done) -> None:
        request = _Request([], [], done, self._state.layout)
        for offer in offers:
            outcome = offer if isinstance(offer, Error) else self._admit(offer)
            request.outcomes.append(outcome)
            request.patient |= isinstance(offer, Offer) and _is_patient(offer)
            if isinstance(offer, Offer) and not isinstance(outcome, NotNow):
                awaited = outcome if isinstance(outcome, Append) else self.intake.newest(offer.partition.key)
                if awaited and not awaited.settled:
                    request.awaited.append(awaited)
        if request.awaited:
            self._waiting.append(request)
        else:
            self._loop.call_soon(self._answer, request)

    def after_cut(self, *, reconfigured: bool) -> None:
        if settled := self._replica.take_settled(reconfigured=reconfigured):
            self.intake.settle(settled)
            if self.stalled:
                self.stalled.difference_update(append.shard for append in settled)
            waiting, self._waiting = self._waiting, []
            for request in waiting:
                while request.awaited and request.awaited[-1].settled:
                    request.awaited.pop()
                if request.awaited:
                    self._waiting.append(request)
                else:
                    self._answer(request)

    def tick(self) -> None:
        self.intake.sweep(self._loop.time())
        replica = self._replica
        self.stalled = {shard for shard in replica.streams if replica.waited_seconds(shard) >= STALL_SECONDS}
        if self.stalled:
            waiting, self._waiting = self._waiting, []
            for request in waiting:
                shards = [a.shard for a in request.awaited if a.shard in self.stalled and not a.settled]
                if shards and not (request.patient and self._may_yet_resume(shards[0])):
                    self._give_up(request, self._why_stalled(shards[0]))
                else:
                    self._waiting.append(request)

    def close(self) -> None:
        for task in self._confirming:
            task.cancel()

    def _admit(self, offer: Offer) -> Outcome:
        state, partition = self._state, offer.partition
        problem = self.outage or (partition.shard in self.stalled and self._why_stalled(partition.shard))
        if problem and not (_is_patient(offer) and self._may_yet_resume(partition.shard)):
            self.intake.turn_away(partition.key, offer.header)
            return NotNow(problem.message, problem.layer)
        if state.primary_of(partition) != state.me or not self._replica.joined:
            return Moved(f"partition {partition.index} has no home on this server now", "replicas")
        offer.wary = state.head.time_ms < partition.settled_ms + WARY_MS
        return self.intake.admit(offer, self._replica.extend)

    def _may_yet_resume(self, shard: int) -> bool:
        return self._replica.waited_seconds(shard) < PATIENCE_SECONDS

    def _answer(self, request: _Request) -> None:
        if any(isinstance(outcome, _VERDICTS) for outcome in request.outcomes):
            task = self._loop.create_task(self._confirm(request))
            self._confirming.add(task)
            task.add_done_callback(self._confirming.discard)
        else:
            _finish(request, None)

    async def _confirm(self, request: _Request) -> None:
        """This server may have been left behind, and then its refusals would be wrong."""
        doubt: Error | None = None
        try:
            await self._follower.fresh()
            if self._state.layout != request.layout:
                doubt = Moved("the partition's home may have changed", "replicas")
        except Unavailable as error:
            doubt = error
        _finish(request, doubt)

    def _give_up(self, request: _Request, problem: Problem) -> None:
        unknown = OutcomeUnknown(problem.message)
        request.outcomes = [
            unknown if isinstance(o, Append) and not o.settled else o for o in request.outcomes
        ]
        _finish(request, NotNow(problem.message, problem.layer))


def _is_patient(offer: Offer) -> bool:
    return offer.header.producer == NO_PRODUCER and offer.expect_offset is None


def _finish(request: _Request, doubt: Error | None) -> None:
    request.done(
        [
            (outcome.void or outcome)
            if isinstance(outcome, Append)
            else doubt
            if doubt and isinstance(outcome, _VERDICTS)
            else outcome
            for outcome in request.outcomes
        ]
    )
