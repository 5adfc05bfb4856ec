"""What a job keeps in the log: one map, in a namespace of its own. These structs are its stored format."""

import secrets
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from msgspec import Struct
from msgspec.structs import replace

import plait
from plait.streams.modes import Guarantee, Mode
from plait.streams.rows import BEGINNING, END
from plait.streams.state import Outline

FORMAT = 1
NAMESPACE_PREFIX = "job."
_MAP, _JOB, _PLAN = "board", "job", "plan"

Task = tuple[int, int]  # a stage, and one of its key groups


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
    """What one worker has found its work to cost."""

    start_seconds: float
    epoch_seconds: float
    load_bytes_per_second: float  # from the log into columns
    replay_bytes_per_second: float
    seconds_per_position: float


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


Entry = Commit | JobRecord | WorkerRecord | Plan


@dataclass(frozen=True)
class View:
    job: JobRecord | None = None
    plan: Plan | None = None
    commits: dict[Task, Commit] = field(default_factory=dict)
    workers: dict[str, WorkerRecord] = field(default_factory=dict)

    @property
    def finished(self) -> bool:
        return bool(self.commits) and all(commit.finished for commit in self.commits.values())

    def of_stage(self, stage: int) -> list[Commit]:
        return [commit for (number, _), commit in self.commits.items() if number == stage]


class Board:
    """`view` is the latest that any thread of this process has heard."""

    def __init__(self, log: plait.Log, name: str) -> None:
        self.log, self.name = log, name
        self.view = View()
        self._space = log.namespace(NAMESPACE_PREFIX + name)
        self._map = self._space.map(_MAP, type=Entry)
        self._lock = threading.Lock()

    @property
    def state_topic(self) -> str:
        return f"{NAMESPACE_PREFIX}{self.name}.state"

    def inbox(self, stage: int) -> str:
        return f"{NAMESPACE_PREFIX}{self.name}.stage-{stage}"

    def own_topics(self, job: JobRecord) -> list[str]:
        return [self.state_topic, *map(self.inbox, range(1, len(job.tasks)))] if job.tasks[1:] else []

    def refresh(self) -> View:
        entries = dict(self._map.items())
        job: JobRecord | None = entries.get(_JOB)
        if job and job.format != FORMAT:
            raise plait.Invalid(f"job {self.name!r} is in format {job.format}; this release has {FORMAT}")
        workers = {entry.id: entry for entry in entries.values() if isinstance(entry, WorkerRecord)}
        with self._lock:
            same = job and self.view.job and job.instance == self.view.job.instance
            known = self.view.commits if same else {}
            commits = _latest(known, (entry for entry in entries.values() if isinstance(entry, Commit)))
            self.view = View(job, entries.get(_PLAN), commits, workers)
            return self.view

    def create(self, job: JobRecord, commits: list[Commit]) -> None:
        """Unless it is there."""

        def create(tx: plait.Atomic) -> None:
            if (entries := tx.map(_MAP, type=Entry)).put_if_absent(_JOB, job):
                entries.put_many({_key(commit.task): commit for commit in commits})

        self._space.atomically(create)

    def update(self, change: Callable[[JobRecord], JobRecord]) -> None:
        while (job := self._map.get(_JOB)) and not self._map.compare_and_set(_JOB, job, change(job)):
            pass

    def fail(self, instance: str, failure: str) -> None:
        self.update(
            lambda job: replace(job, failure=job.failure or failure) if job.instance == instance else job
        )

    def commit(self, chains: list[tuple[Commit, Commit]], append: Callable[[plait.Atomic], None]) -> bool:
        """Extend each chain by a commit, and append, if every one still ends where it did."""

        def extend(tx: plait.Atomic) -> bool:
            entries = tx.map(_MAP, type=Entry)
            ends = entries.get_many(_key(old.task) for old, _ in chains)
            if [end.id for end in ends.values()] != [old.id for old, _ in chains]:
                return False
            entries.put_many({_key(new.task): new for _, new in chains})
            append(tx)
            return True

        if not self._space.atomically(extend):
            self.refresh()
            return False
        with self._lock:
            view = self.view
            commits = _latest(view.commits, (new for _, new in chains))
            self.view = View(view.job, view.plan, commits, view.workers)
        return True

    def replan(self, old: Plan | None, new: Plan) -> None:
        self._map.compare_and_set(_PLAN, old, new)

    def beat(self, worker: WorkerRecord, seconds: float) -> None:
        self._map.put(f"worker/{worker.id}", worker, ttl=seconds)

    def dismiss(self, worker: str) -> None:
        self._map.delete(f"worker/{worker}")

    def erase(self) -> None:
        self._space.delete_object(_MAP)


def new_id() -> int:
    return secrets.randbits(63)


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def _key(task: Task) -> str:
    return f"chain/{task[0]}/{task[1]}"


def _latest(known: dict[Task, Commit], heard: Iterable[Commit]) -> dict[Task, Commit]:
    return known | {c.task: c for c in heard if c.task not in known or c.number > known[c.task].number}
