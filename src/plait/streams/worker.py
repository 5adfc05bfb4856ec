"""One worker: a thread for each stage, its heartbeat and its rehearsals. The caller's follows the plan."""

import logging
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from msgspec import Struct

import plait
from plait.jobs.modes import MODES, PRIMARY, Duty
from plait.jobs.stored import SOURCES, JobRecord, View, WorkerRecord
from plait.streams.board import Board
from plait.streams.controller import MAX_TICK_SECONDS, silence_seconds, tick_seconds
from plait.streams.delivering import DeliveryStage
from plait.streams.job import Job
from plait.streams.keyed import KeyedStage
from plait.streams.measures import Meters
from plait.streams.operators import Operator
from plait.streams.outputs import JobFailed, explain
from plait.streams.reading import SourceStage
from plait.streams.rows import FAILURES
from plait.streams.runner import Runner
from plait.streams.sinks import Delivery
from plait.streams.stages import Context, Stage
from plait.streams.state import Store
from plait.streams.steward import Steward

TOPIC_NEWS_SECONDS = 0.25
STOP_SECONDS = 2.0  # for the epochs in hand; one that is cut short has had no effect
REHEARSAL_PAUSE_SECONDS, REHEARSAL_SHARE = 1.0, 0.02  # of the time

logger = logging.getLogger("plait")


class Orders(Struct, frozen=True):
    """What a launcher tells one of its workers."""

    id: str
    launcher: str
    rank: int
    slots: int
    launched: float  # in Unix seconds


class Worker:
    def __init__(self, job: Job, log: plait.Log, orders: Orders) -> None:
        self._orders, self._board = orders, Board(log, job.name)
        if (record := self._board.refresh().job) is None:
            raise JobFailed(f"job {job.name} has been reset")
        job.check_fits(record)
        self._context = Context(
            orders.id,
            job.graph,
            record,
            self._board,
            Store(job.state_memory),
            Meters(max(time.time() - orders.launched, 0), len(record.tasks)),
            job.on_error,
            job.dead_letters,
            job.idle_seconds,
            self._topics(record),
        )
        self._stop = threading.Event()
        self._beaten = threading.Event()
        self._failure: str | None = None
        self._runners = [Runner(stage, self._stop) for stage in _stages(self._context)]
        self._steward: Steward | None = None

    def run(self, should_stop: Callable[[], bool]) -> None:
        """Until the job has finished or failed, or it is told to stop."""
        loops = [self._beat, self._rehearse, *(runner.run for runner in self._runners)]
        threads = [threading.Thread(target=self._guard, args=[loop], daemon=True) for loop in loops]
        for thread in threads:
            thread.start()
        try:
            self._beaten.wait(MAX_TICK_SECONDS)  # so that its first look finds it among the workers
            while not (should_stop() or self._stop.is_set()):
                with suppress(plait.Unavailable, plait.OutcomeUnknown):  # the runners say so
                    began = time.perf_counter()
                    self._tick()
                    self._context.meters.chores.add(time.perf_counter() - began)
                self._stop.wait(tick_seconds(silence_seconds(self._context.job)))
        except plait.Error as error:
            self._failure = str(error)
        finally:
            self._stop.set()
            deadline = time.monotonic() + STOP_SECONDS
            for thread in threads:
                thread.join(max(deadline - time.monotonic(), 0))
            with suppress(plait.Error):
                if self._failure:
                    self._board.fail(self._context.job.instance, self._failure)
                self._board.dismiss(self._orders.id)
        if self._failure:
            raise JobFailed(self._failure)

    def _guard(self, work: Callable[[], None]) -> None:
        try:
            work()
        except BaseException as error:
            if not self._stop.is_set():
                self._failure = str(error) if isinstance(error, plait.Error) else explain(error)
                self._stop.set()

    def _beat(self) -> None:
        """Apart from the chores, whose many calls to a slow server would make it seem dead."""
        while not self._stop.is_set():
            silence = silence_seconds(self._context.job)
            with suppress(plait.Unavailable, plait.OutcomeUnknown):
                self._board.beat(self._record(), silence)
            self._beaten.set()
            self._stop.wait(tick_seconds(silence))

    def _rehearse(self) -> None:
        """So that predictions rest on this job's own speeds before anything has failed."""
        pause, context = REHEARSAL_PAUSE_SECONDS, self._context
        while not self._stop.wait(pause):
            began = time.perf_counter()
            behind_until = max(meters.behind_until for meters in context.meters.stages)
            busy = time.monotonic() < behind_until + REHEARSAL_PAUSE_SECONDS
            for runner in () if busy else self._runners:
                if isinstance(stage := runner.stage, KeyedStage) and runner.led and runner.has_led:
                    try:
                        stage.rehearse()
                    except FAILURES:  # what it read may be trimmed, and real faults are the runner's to find
                        logger.debug("a rehearsal failed", exc_info=True)
            pause = max((time.perf_counter() - began) / REHEARSAL_SHARE, REHEARSAL_PAUSE_SECONDS)

    def _tick(self) -> None:
        context, board = self._context, self._board
        view = board.refresh()
        if view.job is None or view.job.instance != context.job.instance or view.job.failure or view.finished:
            self._stop.set()
            return
        context.job = view.job
        context.meters.follow_sources(view.of_stage(SOURCES))
        if time.monotonic() >= context.topics[0] + TOPIC_NEWS_SECONDS:
            context.topics = self._topics(view.job)
        eldest = min(view.workers.values(), key=lambda worker: (worker.rank, worker.id), default=None)
        if eldest and eldest.id == context.worker:
            self._steward = self._steward or Steward(board)
            self._steward.tick(view, view.job, context.topics[1])
        else:
            self._steward = None
        self._assign(board.view)

    def _assign(self, view: View) -> None:
        me, duties, led = self._orders.id, dict[int, Duty](), set[int]()
        for group, place in enumerate(view.plan.places if view.plan else ()):
            if place.primary == me:
                duties[group] = PRIMARY
                led.add(group)
            elif place.successor == me:
                duties[group] = MODES["active_standby"]
            elif place.standby == me and view.plan:
                duties[group] = MODES[view.plan.mode]
        for runner in self._runners:
            runner.duties, runner.led = duties, led

    def _record(self) -> WorkerRecord:
        orders, job = self._orders, self._context.job
        ready = [
            group
            for group in range(job.key_groups)
            if all(group in r.ready or group >= job.tasks[r.stage.number] for r in self._runners)
        ]
        measures = self._context.meters.report(self._context.inherited)
        return WorkerRecord(
            orders.id,
            orders.launcher,
            orders.rank,
            orders.slots,
            socket.gethostname(),
            os.getpid(),
            ready,
            measures,
        )

    def _topics(self, job: JobRecord) -> tuple[float, list[plait.TopicInfo]]:
        return time.monotonic(), self._board.sources(job)


def _stages(context: Context) -> list[Stage[Any]]:
    stages: list[Stage[Any]] = [SourceStage(context)]
    for number, head in context.graph.heads.items():
        if isinstance(head.action, Operator):
            stages.append(KeyedStage(number, context, head.action))
        elif isinstance(head.action, Delivery):
            stages.append(DeliveryStage(number, context, head.action))
    return stages
