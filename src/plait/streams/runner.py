"""The one loop, which a worker runs for each stage: follow the chains, read, process, commit.

A standby runs it too, with some duties left out. Whatever the mix of duties, and however it changes, an epoch
counts only if the chains that it built on have not moved.
"""

import logging
import math
import threading
import time
from functools import partial
from typing import Any

from msgspec import json

import plait
from plait.jobs.modes import PRIMARY, Duty
from plait.jobs.stored import END, SOURCES
from plait.streams import shuffle
from plait.streams.controller import WAIT_SECONDS, silence_seconds
from plait.streams.operators import Operator
from plait.streams.outputs import JobFailed, Outputs
from plait.streams.pacing import FIRST_EPOCH_ROWS, SMALL_EPOCH_ROWS, Pace
from plait.streams.sinks import Outage
from plait.streams.stages import Epoch, Replica, Stage

COMMIT_SLACK, MAX_COMMIT_SECONDS = 4, 300.0
RETRY_SECONDS = 0.25
COMPLAINT_SECONDS = 10.0

logger = logging.getLogger("plait")


class Runner:
    """The worker sets `duties`, by key group, and `led`, the groups of which it is the primary."""

    def __init__(self, stage: Stage[Any], stop: threading.Event) -> None:
        self.stage = stage
        self.duties: dict[int, Duty] = {}
        self.led: set[int] = set()
        self.ready: set[int] = set()
        self._context, self._stop = stage.context, stop
        self._replicas: dict[int, Replica[Any]] = {}
        self._reader: plait.Reader[plait.Batch] | None = None
        self._reading: tuple[int, int | None] = (0, None)  # the reader's position, and the job's end
        self._pace = Pace()
        self._commit_seconds = 0.0  # the longest of late
        self._appended_at = -math.inf  # when it last committed records
        self._complain_at = 0.0
        self._lost: list[int] | None = None  # the commits from which it last could not go on
        self._meters = self._context.meters.stages[stage.number]

    @property
    def has_led(self) -> bool:
        return bool(self._meters.max_rows)

    def run(self) -> None:
        busy = False
        while not self._stop.is_set():
            try:
                busy = self._turn(wait=not busy)
            except (plait.Unavailable, plait.OutcomeUnknown, Outage) as error:
                # A commit that went through after all is found like any rival's.
                if time.monotonic() >= self._complain_at:
                    self._complain_at = time.monotonic() + COMPLAINT_SECONDS
                    logger.warning("job %s is waiting: %s", self._context.board.name, error)
                self._close_reader()
                self._stop.wait(RETRY_SECONDS)
            except plait.Trimmed as error:
                self._after_loss(error)

    def _turn(self, *, wait: bool) -> bool:
        """Returns whether there may be more to do at once."""
        self._follow()
        self._read(wait=wait)
        leading = [replica for replica in self._follow() if replica.duty.commits]
        if not leading:
            self._meters.note_backlog(bool(self.led - self.ready))
            return False
        if not self.has_led:  # it goes on as the last primary left off
            rows = self._context.inherited.epoch_rows
            self._pace = Pace((rows and rows[self.stage.number]) or FIRST_EPOCH_ROWS)
            self._meters.max_rows, self._meters.behind_until = self._pace.max_rows, math.inf
        began = time.perf_counter()
        epoch = Epoch(self._context.worker, Outputs(self._context.on_error))
        caught_up = self._reader is not None and not self._reader.behind
        self.stage.step(epoch, leading, self._pace.max_rows, caught_up=caught_up)
        if not epoch.chains:
            self._meters.note_backlog(not caught_up)
            return False
        worked = time.perf_counter() - began
        try:
            stalled = self._commit(epoch)
        except plait.TooLarge as error:
            if self._pace.max_rows == 1:
                raise JobFailed(
                    f"a single step gives too much to commit; use more key groups: {error}"
                ) from None
            self._pace.shrink()
        else:
            self._meters.note_backlog(epoch.full)
            if not stalled:
                self._learn(epoch, worked, time.perf_counter() - began)
        return True

    def _follow(self) -> list[Replica[Any]]:
        """Bring the replicas in line with the duties and the chains. Returns those that could go on."""
        stage, view, duties = self.stage, self._context.board.view, self.duties
        # A worker that was paused through a reset has no part in the job that follows.
        commits = view.commits if view.job and view.job.instance == self._context.job.instance else {}
        current, ready = [], set()
        for group in range(self._context.job.tasks[stage.number]):
            commit, duty = commits.get((stage.number, group)), duties.get(group, Duty())
            if duty == PRIMARY and not (stage.replicated or group in self.led):
                duty = duty._replace(commits=False)
            if commit is None or commit.finished or not duty.syncs:
                if replica := self._replicas.pop(group, None):
                    stage.forget(replica)
                if duty.syncs:
                    ready.add(group)
                continue
            if (replica := self._replicas.get(group)) is None:
                replica = self._replicas[group] = Replica(commit, duty)
            replica.commit, replica.duty = commit, duty
            if not duty.reads:
                replica.held, replica.held_from, replica.read_to = [], 0, 0
            if stage.follow(replica):
                current.append(replica)
            if duty.processes and (replica in current or group in self.ready):
                ready.add(group)
        self.ready = ready
        return current

    def _read(self, *, wait: bool) -> None:
        """`wait` says that nothing could be done with what is held."""
        replicas = [r for r in self._replicas.values() if r.duty.reads and r.read_to < END]
        if not replicas:
            self._close_reader()
            self._stop.wait(WAIT_SECONDS if wait else 0)
            return
        wanted = (min(replica.read_to for replica in replicas), self._context.job.end)
        if self._reader is None or self._reading != wanted:
            self._close_reader()
            self._reader, self._reading = self.stage.open(wanted[0]), wanted
        starved = wait and self.stage.may_starve(replicas)
        while (wait or self._reader.behind) and (
            starved or self.stage.wants_input(replicas, self._pace.max_rows)
        ):
            try:
                if (batch := self._reader.poll(WAIT_SECONDS)) is None:
                    return
                self.stage.deal(batch, replicas)
                position = batch.end
            except StopIteration:
                position = END
            for replica in replicas:
                replica.read_to = max(replica.read_to, position)
            self._reading, wait, starved = (position, wanted[1]), False, False
        if wait:
            self._stop.wait(WAIT_SECONDS / 10)

    def _commit_limit(self) -> float:
        """A worker that dies in a commit holds readers up for about as long as it takes to be missed."""
        slow = min(COMMIT_SLACK * self._commit_seconds, MAX_COMMIT_SECONDS)
        return max(silence_seconds(self._context.job), slow)

    def _commit(self, epoch: Epoch) -> bool:
        """Returns whether it overran its limit. Its time then tells of an outage, and not of the job."""
        context, out = self._context, epoch.out
        board, records = context.board, list(out.records)
        if context.job.guarantee == "rollback" and all(old.task[1] in self.led for old, _ in epoch.chains):
            for topic, values, keys in records:
                board.log.append_many(topic, values, keys)
            records = []
        # Until the epoch is a single record, a row that is too large may be a partial result of many.
        refuse = partial(out.fail, "sending a row to the next stage") if self._pace.max_rows == 1 else None
        commits = [new for _, new in epoch.chains]
        for stage in context.graph.downstream(self.stage.number):
            is_keyed = isinstance(context.graph.heads[stage].action, Operator)
            if is_keyed or out.onward[stage] or any(commit.finished for commit in commits):
                parcels = list(shuffle.parcels(out.onward[stage], context.job.tasks[stage], refuse))
                context.sent.update(
                    ((stage, g), (value, rows)) for g, value, rows in parcels if g in self.led
                )
                messages = [*(value for _, value, _ in parcels), shuffle.progress(commits)]
                records.append((board.inbox(stage), messages, None))
        if out.letters:
            records.append((context.dead_letters, list(map(json.encode, out.letters)), None))
        limit = self._meters.commit_limit = self._commit_limit()

        def append(tx: plait.Atomic) -> None:
            tx.commit_within(limit)
            for topic, values, keys in records:
                tx.append_many(topic, values, keys)

        began = time.perf_counter()
        try:
            committed = board.commit(epoch.counted(), append)
        finally:
            seconds = time.perf_counter() - began
            self._commit_seconds = max(min(seconds, limit), self._commit_seconds / 2)
        if committed:
            for adopt in epoch.on_commit:
                adopt()
        if committed and records:
            earlier, self._appended_at = self._appended_at, time.perf_counter()
            if self._appended_at - earlier < board.kept_ahead(limit):  # the next is likely to come as soon
                board.begin_ahead(self._commit_limit())
        return seconds > limit

    def _learn(self, epoch: Epoch, worked: float, seconds: float) -> None:
        meters = self._meters
        if not epoch.full:
            meters.epochs.add(seconds)
        if records := self._records(epoch):
            meters.user.add(epoch.out.user_seconds, records)
            meters.overall.add(seconds, records)
            if epoch.full and records > SMALL_EPOCH_ROWS:
                meters.backlog.add(seconds, records)
        if epoch.full:
            self._pace.learn(worked, epoch.out.user_seconds, seconds - worked)
        meters.max_rows = self._pace.max_rows

    def _records(self, epoch: Epoch) -> float:
        """How many of the sources' records it stands for, or 0 if that is not known."""
        if self.stage.number == SOURCES:
            return epoch.out.counts["read"]
        spans = [(old.cursor.frontier, new.cursor.frontier) for old, new in epoch.chains]
        covered = max((stop - start for start, stop in spans if start and stop < END), default=0)
        return self._context.meters.records_in(covered)

    def _after_loss(self, error: plait.Trimmed) -> None:
        """As a rule others have moved on, and what is gone is needed no more."""
        self._close_reader()
        commits = self._context.board.refresh().commits
        replicas, self._replicas = list(self._replicas.values()), {}
        for replica in replicas:
            self.stage.forget(replica)
        stuck = all(commits.get(replica.commit.task) == replica.commit for replica in replicas)
        lost = [replica.commit.id for replica in replicas]
        if stuck and self._lost == lost:
            raise JobFailed(f"input or state that the job needs is gone: {error}") from None
        self._lost = lost

    def _close_reader(self) -> None:
        if reader := self._reader:
            self._reader = None
            reader.close()
