"""What a job keeps in the log: one map, in a namespace of its own. These structs are its stored format."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct
from msgspec import field as stored_as

import plait
from plait.jobs.modes import Guarantee, Mode

FORMAT = 1
NAMESPACE_PREFIX = "job."
MAP, JOB, PLAN = "board", "job", "plan"
SOURCES = 0  # the stage

# Times and positions. The watermark and the frontier reach END when a job has read all that it ever will.
BEGINNING = -(1 << 62)
END = 1 << 62
DOUBTFUL = BEGINNING + 1  # the watermark of a partition whose only time so far was far in the future

Task = tuple[int, int]  # a stage, and one of its key groups


class Outline(Struct, array_like=True, frozen=True):
    """What is known of a block without reading it."""

    rows: int
    bytes: int
    first_hash: int
    last_hash: int
    first_due: int
    last_due: int


class Cursor(Struct, frozen=True, omit_defaults=True):
    """How far a task has come. It needs no record of its input below `position`.

    `frontier` and `watermark` are its promise to later stages: it has given all that comes of the source
    records below the one, and of the event times before the other.
    """

    position: int = 0
    frontier: int = 0
    watermark: int = BEGINNING
    # Behind a shuffle: of the records below `seen`, it has taken the rows below the frontier.
    seen: int = 0
    heard: dict[str, tuple[int, int]] = {}  # the frontier and watermark of each task before it
    # At the sources, by partition.
    offsets: dict[str, int] = {}
    marks: dict[str, int] = {}
    topic_ids: dict[str, int] = {}  # of the sources that the offsets count in, if nothing holds those


class Checkpoint(Struct, frozen=True):
    """The state after commit `number`. One without blocks may be a safepoint: replay alone rebuilds state."""

    number: int
    cursor: Cursor
    taken_bytes: int
    time_ms: int
    runs: list[list[tuple[int, Outline]]] = []  # each block's position in the job's state topic

    @property
    def positions(self) -> list[int]:
        return [position for run in self.runs for position, _ in run]

    @property
    def bytes(self) -> int:
        return sum(outline.bytes for run in self.runs for _, outline in run)


class Commit(Struct, frozen=True, tag=True):
    """The end of a task's chain. The next is made only on condition that this `id` is still there."""

    task: Task
    id: int
    number: int
    worker: str
    cursor: Cursor
    checkpoint: Checkpoint | None = None
    taken_bytes: int = 0  # of input, ever
    counts: dict[str, int] = {}

    @property
    def replay_bytes(self) -> int:
        return self.taken_bytes - self.checkpoint.taken_bytes if self.checkpoint else 0

    @property
    def needs_from(self) -> int:
        return (self.checkpoint or self).cursor.position

    @property
    def finished(self) -> bool:
        return self.cursor.watermark == END


class JobRecord(Struct, frozen=True, tag=True):
    format: int
    instance: str  # new after a reset
    shape: list[str]
    topics: list[str]
    key_groups: int
    tasks: list[int]  # by stage
    guarantee: Guarantee = "precise"
    recover_within: float | None = None
    standby: Mode | None = None  # as the code, or later `plait job standby`, has fixed it
    end: int | None = None  # with --until-end
    failure: str | None = None


class Measures(Struct, frozen=True):
    """What one worker has found its work to cost. The defaults are first guesses."""

    start_seconds: float = 0.0
    epoch_seconds: float = 0.0  # one for each stage, without a backlog
    load_bytes_per_second: float = 50e6  # from the log into columns
    replay_bytes_per_second: float = 20e6
    seconds_per_record: float = stored_as(default=0.0, name="seconds_per_position")  # of the sources
    read_bytes_per_second: float = 5e6  # of one key group's input, from among that of all
    chore_seconds: float = 0.0  # to hear the plan, and as the steward to change it
    commit_limit_seconds: float = 0.0  # after which a commit that it leaves open is aborted
    seconds_by_stage: list[float] = []  # for each record of a backlog
    epoch_rows: list[int] = []  # by stage, the limit that it has found for an epoch; or 0


class WorkerRecord(Struct, frozen=True, tag=True):
    """It expires unless it is put again. The first `slots` workers of a launcher are not spares."""

    id: str
    launcher: str
    rank: int
    slots: int
    host: str
    pid: int
    ready: list[int]  # the key groups that it could take over at once
    measures: Measures


class Place(Struct, frozen=True, array_like=True):
    """Who works on a key group. `successor` is catching up, to take it over."""

    primary: str | None = None
    standby: str | None = None
    successor: str | None = None


class Plan(Struct, frozen=True, tag=True):
    places: list[Place] = []
    mode: Mode = "passive"
    reason: str = ""
    predictions: dict[Mode, float] = {}
    input_rate: float = 0.0  # records a second
    stale_below: int = 0  # blocks below this are stored anew, so that the state topic can be trimmed
    measures: Measures = Measures()  # a primary's, so that they outlast it


Entry = Commit | JobRecord | WorkerRecord | Plan


@dataclass(frozen=True)
class View:
    job: JobRecord | None = None
    plan: Plan | None = None
    commits: dict[Task, Commit] = field(default_factory=dict)
    workers: dict[str, WorkerRecord] = field(default_factory=dict)

    @classmethod
    def of(cls, name: str, entries: Mapping[str, Any]) -> "View":
        """From the entries of a job's map."""
        job, plan = entries.get(JOB), entries.get(PLAN)
        if not (isinstance(job, JobRecord | None) and isinstance(plan, Plan | None)):
            raise plait.Invalid(f"something other than job {name!r} has written to its map {MAP!r}")
        if job and job.format != FORMAT:
            raise plait.Invalid(f"job {name!r} is in format {job.format}; this release has {FORMAT}")
        commits = {entry.task: entry for entry in entries.values() if isinstance(entry, Commit)}
        workers = {entry.id: entry for entry in entries.values() if isinstance(entry, WorkerRecord)}
        return cls(job, plan, commits, workers)

    @property
    def finished(self) -> bool:
        return bool(self.commits) and all(commit.finished for commit in self.commits.values())

    def of_stage(self, stage: int) -> list[Commit]:
        return [commit for (number, _), commit in self.commits.items() if number == stage]


def partition_name(partition: tuple[str, int]) -> str:
    """As a cursor has it."""
    return f"{partition[0]}/{partition[1]}"
