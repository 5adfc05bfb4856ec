"""Registers, describes, steers and resets jobs."""

import logging
import re
import secrets
import time
from contextlib import suppress

from msgspec.structs import replace

import plait
from plait.jobs.modes import Mode
from plait.jobs.stored import (
    FORMAT,
    NAMESPACE_PREFIX,
    SOURCES,
    Checkpoint,
    Commit,
    Cursor,
    JobRecord,
    Measures,
    View,
)
from plait.jobs.summary import JobInfo, summarize
from plait.streams.board import Board, new_id, now_ms
from plait.streams.controller import LONGEST_SILENCE_SECONDS
from plait.streams.job import Job, as_mode, check_job_name
from plait.streams.operators import Operator
from plait.streams.steward import hold_input

WAIT_SECONDS = 0.2

logger = logging.getLogger("plait")


def register(job: Job, log: plait.Log, *, until_end: bool) -> Board:
    """Make what the job needs, or check that it fits what is there. It may wait for the sources to exist."""
    job.check()
    board = Board(log, job.name)
    if (stored := board.refresh().job) is None:
        _create(job, board, _sources(job, log, wait=not until_end))
        stored = board.refresh().job
    assert stored
    job.check_fits(stored)
    view, tail = board.view, log.tail()

    def started(old: JobRecord) -> JobRecord:
        closing = any(commit.finished for commit in view.of_stage(SOURCES))
        end = old.end if closing or (view.workers and not until_end) else (tail if until_end else None)
        # One more machine must not undo what `plait job standby` has set for the running job.
        standby = old.standby if view.workers else job.standby
        return replace(
            old,
            shape=job.graph.shape(),  # in the words of this release of Polars, which can then compare it all
            guarantee=job.guarantee,
            recover_within=job.recover_within,
            standby=standby,
            end=end,
            failure=None,
        )

    board.update(started)
    if view.plan and not view.workers:  # the code, or the machine, may have changed
        board.replan(view.plan, replace(view.plan, measures=Measures()))
    hold_input(board, board.refresh(), started(stored))
    return board


def jobs(log: plait.Log) -> list[JobInfo]:
    found = []
    for namespace in sorted(log.namespaces()):
        if namespace.startswith(NAMESPACE_PREFIX):
            with suppress(plait.NotFound, plait.Invalid):
                found.append(describe(log, namespace.removeprefix(NAMESPACE_PREFIX)))
    return found


def describe(log: plait.Log, name: str) -> JobInfo:
    return summarize(name, _find(log, name)[0].view, log.topics())


def set_standby(log: plait.Log, name: str, mode: Mode | None) -> None:
    """Fix a running job's standby mode; or with None, leave it to the job's recovery target."""
    fixed = None if mode is None else as_mode(mode)
    _find(log, name)[0].update(lambda job: replace(job, standby=fixed))


def reset(log: plait.Log, name: str) -> None:
    """Forget a stopped job's positions and state. What it has written stays."""
    try:
        board, job = _find(log, name)
    except plait.NotFound:
        if _delete_own_topics(log, name):  # an earlier reset was cut short
            return
        raise
    deadline = time.monotonic() + LONGEST_SILENCE_SECONDS + 1  # by when a killed worker is known to be dead
    while workers := board.refresh().workers:
        if time.monotonic() >= deadline:
            raise plait.Conflict(f"job {name!r} has {len(workers)} running worker(s); stop them first")
        time.sleep(WAIT_SECONDS)
    hold_input(board, View(), job)  # first, since only the board says which topics are held
    board.erase()
    _delete_own_topics(log, name)


def _delete_own_topics(log: plait.Log, name: str) -> bool:
    """Returns whether there were any."""
    own = re.compile(re.escape(NAMESPACE_PREFIX + name) + r"\.(state|stage-[0-9]+)")
    topics = [topic.name for topic in log.topics() if own.fullmatch(topic.name)]
    for topic in topics:
        with suppress(plait.NotFound):
            log.delete_topic(topic)
    return bool(topics)


def _find(log: plait.Log, name: str) -> tuple[Board, JobRecord]:
    check_job_name(name)
    if NAMESPACE_PREFIX + name in log.namespaces() and (job := (board := Board(log, name)).refresh().job):
        return board, job
    raise plait.NotFound(f"there is no job {name!r}")


def _sources(job: Job, log: plait.Log, *, wait: bool) -> list[plait.TopicInfo]:
    told = None
    while True:
        try:
            return [log.describe_topic(name) for name in job.graph.topics]
        except plait.NotFound as error:
            if not wait:
                raise
            if told != (told := str(error)):
                logger.warning("job %s waits for its sources: %s yet", job.name, error)
            time.sleep(WAIT_SECONDS)


def _create(job: Job, board: Board, topics: list[plait.TopicInfo]) -> None:
    graph = job.graph
    # Every task must have a partition with event time, if any has, or it could have no watermark.
    timed = {source.topic for source in graph.sources.values() if source.time}
    partitions = max(len(topic.partitions) for topic in topics if topic.name in timed or not timed)
    keyed = {stage for stage, head in graph.heads.items() if isinstance(head.action, Operator)}
    tasks = [min(partitions, job.key_groups), *(job.key_groups if s in keyed else 1 for s in graph.heads)]
    record = JobRecord(FORMAT, secrets.token_hex(4), graph.shape(), graph.topics, job.key_groups, tasks)
    for topic in board.own_topics(record):
        board.log.create_topic(topic)
    tail, commits = board.log.tail(), []
    for stage, count in enumerate(tasks):
        cursor = Cursor() if stage == SOURCES else Cursor(position=tail, seen=tail)
        checkpoint = Checkpoint(0, cursor, 0, now_ms()) if stage in keyed else None
        commits += [Commit((stage, group), new_id(), 0, "", cursor, checkpoint) for group in range(count)]
    board.create(record, commits)
