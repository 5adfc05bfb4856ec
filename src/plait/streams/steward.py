"""The chores of a whole job, done by one of its workers. If two should both do them, no harm comes of it."""

import logging
import threading
import time
from collections import deque
from concurrent.futures import Future
from contextlib import suppress

from msgspec.structs import replace

import plait
from plait.jobs.modes import MODES
from plait.jobs.stored import SOURCES, JobRecord, Place, Plan, View
from plait.streams.board import Board
from plait.streams.controller import Controller, predict_worst, primaries, silence_seconds
from plait.streams.placement import place

DECISION_SECONDS = 0.5
RATE_SECONDS = 5.0  # the span over which the input's rate is taken
TIDY_SECONDS = 2.0
# The state topic may be this much larger than the state before old blocks are moved out of its way.
STATE_SLACK_FACTOR, STATE_SLACK_BYTES = 3, 64 << 20

logger = logging.getLogger("plait")


class Steward:
    def __init__(self, board: Board) -> None:
        self._board = board
        self._controller = Controller()
        self._ends: deque[tuple[float, int]] = deque()  # a time, and the sources' records by then
        self._decide_at = self._tidy_at = 0.0
        self._tidying: Future[int | None] | None = None
        self._trimmed: dict[str, int] = {}

    def tick(self, view: View, job: JobRecord, topics: list[plait.TopicInfo]) -> None:
        now, plan = time.monotonic(), view.plan or Plan([Place()] * job.key_groups)
        if now >= self._decide_at or (job.standby or plan.mode) != plan.mode:
            self._decide_at = now + DECISION_SECONDS
            plan = self._decided(view, job, plan, topics, now)
        places = place(plan.places, view.workers, job.tasks[SOURCES], standbys=MODES[plan.mode].syncs)
        moved, plan = places != plan.places, replace(plan, places=places)
        if self._tidying and self._tidying.done():
            tidied, self._tidying = self._tidying, None
            plan = replace(plan, stale_below=tidied.result() or plan.stale_below)
        if plan != view.plan:
            self._board.replan(view.plan, plan)
            self._board.refresh()
        if now >= self._tidy_at and view.plan and not (self._tidying or moved):  # a takeover comes first
            self._tidy_at = now + TIDY_SECONDS
            self._tidying = self._tidy(view, job)

    def _decided(
        self, view: View, job: JobRecord, plan: Plan, topics: list[plait.TopicInfo], now: float
    ) -> Plan:
        partitions = [partition for topic in topics for partition in topic.partitions]
        rate = plan.input_rate if any(p.stale for p in partitions) else self._rate(partitions, now)
        predictions = predict_worst(view, silence_seconds(job), rate)
        mode, reason = self._controller.decide(job, plan.mode if view.plan else None, predictions, now)
        if job.recover_within is not None and job.end is None and (mode, reason) != (plan.mode, plan.reason):
            logger.warning("job %s: standby is %s: %s", self._board.name, mode, reason)
        measures = view.workers[min(primaries(view))].measures
        return replace(
            plan, measures=measures, mode=mode, reason=reason, predictions=predictions, input_rate=rate
        )

    def _rate(self, partitions: list[plait.PartitionInfo], now: float) -> float:
        records = sum(partition.end_offset for partition in partitions)
        self._ends.append((now, records))
        while self._ends[0][0] < now - RATE_SECONDS:
            self._ends.popleft()
        then, before = self._ends[0]
        return round((records - before) / max(now - then, DECISION_SECONDS), 1)

    def _tidy(self, view: View, job: JobRecord) -> Future[int | None]:
        """Let go of what no task needs. Gives a position, if the blocks below it should be stored anew.

        A trim may wait for a backup, and a takeover must not, so it has a thread of its own.
        """
        board = self._board
        hold_input(board, view, job)
        trims = {
            board.inbox(stage): min(commit.needs_from for commit in view.of_stage(stage))
            for stage in range(1, len(job.tasks))
        }
        most_bytes = None
        if saved := [(commit, commit.checkpoint) for commit in view.commits.values() if commit.checkpoint]:
            # A block that no commit names yet was stored after the last commit of its chain was.
            floor = min(min([commit.cursor.position, *checkpoint.positions]) for commit, checkpoint in saved)
            trims[board.state_topic] = floor
            if view.plan and view.plan.stale_below <= floor:
                most_bytes = STATE_SLACK_FACTOR * sum(point.bytes for _, point in saved) + STATE_SLACK_BYTES
        done: Future[int | None] = Future()

        def work() -> None:
            try:
                done.set_result(self._trim(trims, most_bytes))
            except Exception as error:
                done.set_exception(error)

        threading.Thread(target=work, name="plait-tidy", daemon=True).start()
        return done

    def _trim(self, trims: dict[str, int], most_bytes: int | None) -> int | None:
        log = self._board.log
        for topic, position in trims.items():
            if position > self._trimmed.get(topic, 0):
                log.trim(topic, before=position)
                self._trimmed[topic] = position
        if most_bytes is None:
            return None
        kept = sum(partition.bytes for partition in log.describe_topic(self._board.state_topic).partitions)
        return log.tail() if kept > most_bytes else None


def hold_input(board: Board, view: View, job: JobRecord) -> None:
    """Keep retention from removing what the job has yet to read, unless it would skip that anyway."""
    needed = [commit.needs_from for commit in view.of_stage(SOURCES) if not commit.finished]
    for topic in job.topics:
        with suppress(plait.NotFound):
            position = min(needed) if needed and job.guarantee != "gap" else None
            board.log.hold(topic, f"job {board.name}", position)


def empty_own_topics(board: Board) -> None:
    """A job that has finished never reads them again, not even its last checkpoint."""
    tail, view = board.log.tail(), board.refresh()  # in this order, to spare a job that follows a reset
    try:
        for topic in board.own_topics(view.job) if view.job and view.finished else ():
            board.log.trim(topic, before=tail)
    except plait.Error as error:  # such as a backup's
        logger.warning(
            "job %s has finished, but keeps its state until it is run again: %s", board.name, error
        )
