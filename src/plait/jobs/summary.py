"""What people are told of a job."""

from collections import Counter
from typing import Literal

from msgspec import Struct

import plait
from plait.jobs.modes import Guarantee, Mode
from plait.jobs.stored import BEGINNING, DOUBTFUL, END, SOURCES, Cursor, Plan, View, partition_name


class WorkerInfo(Struct, frozen=True):
    """The key groups of which it is the primary, and the standby."""

    id: str
    host: str
    pid: int
    primary: list[int]
    standby: list[int]


class JobInfo(Struct, frozen=True):
    """Times are in seconds, but `watermark` is in Unix milliseconds. `lag` counts unread source records.

    If it is `stale`, no replica said where a source ends, and `lag` may be far too low.
    """

    name: str
    state: Literal["running", "stopped", "finished", "failed"]
    guarantee: Guarantee
    mode: Mode
    reason: str
    recover_within: float | None
    predicted_recovery: float | None
    predictions: dict[Mode, float]
    lag: int
    input_rate: float
    watermark: int | None
    read: int
    written: int
    late: int
    early: int
    undecodable: int
    errors: int
    skipped: int
    checkpoint_bytes: int
    replay_bytes: int
    workers: list[WorkerInfo]
    failure: str | None
    stale: bool = False


def summarize(name: str, view: View, topics: list[plait.TopicInfo]) -> JobInfo:
    job, plan = view.job, view.plan or Plan()
    assert job
    commits = list(view.commits.values())
    counts = sum((Counter(commit.counts) for commit in commits), Counter[str]())
    cursors = [commit.cursor for commit in view.of_stage(SOURCES)]
    watermark = min((cursor.watermark for cursor in cursors), default=BEGINNING)
    sources = [topic for topic in topics if topic.name in job.topics]
    workers = [
        WorkerInfo(
            worker.id,
            worker.host,
            worker.pid,
            [group for group, place in enumerate(plan.places) if place.primary == worker.id],
            [group for group, place in enumerate(plan.places) if place.standby == worker.id],
        )
        for worker in sorted(view.workers.values(), key=lambda worker: worker.rank)
    ]
    return JobInfo(
        name,
        "failed" if job.failure else "finished" if view.finished else "running" if workers else "stopped",
        job.guarantee,
        plan.mode,
        plan.reason,
        job.recover_within,
        plan.predictions.get(plan.mode),
        plan.predictions,
        _lag(cursors, sources),
        plan.input_rate if workers else 0.0,
        watermark // 1000 if DOUBTFUL < watermark < END else None,
        read=counts["read"],
        written=counts["written"],
        late=counts["late"],
        early=counts["early"],
        undecodable=counts["undecodable"],
        errors=counts["error"],
        skipped=counts["skipped"],
        checkpoint_bytes=sum(commit.checkpoint.bytes for commit in commits if commit.checkpoint),
        replay_bytes=sum(commit.replay_bytes for commit in commits),
        workers=workers,
        failure=job.failure,
        stale=any(topic.stale for topic in sources),
    )


def _lag(commits: list[Cursor], topics: list[plait.TopicInfo]) -> int:
    """The source records that are yet to be read."""
    offsets = {name: offset for cursor in commits for name, offset in cursor.offsets.items()}
    return sum(
        max(p.end_offset - max(offsets.get(partition_name((topic.name, p.index)), 0), p.start_offset), 0)
        for topic in topics
        for p in topic.partitions
    )
