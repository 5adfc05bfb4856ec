"""Reads and changes what a job keeps in the log."""

import secrets
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from msgspec.structs import replace

import plait
from plait.jobs.stored import (
    JOB,
    MAP,
    NAMESPACE_PREFIX,
    PLAN,
    Commit,
    Entry,
    JobRecord,
    Plan,
    Task,
    View,
    WorkerRecord,
)


class Board:
    """`view` is the latest that any thread of this process has heard."""

    def __init__(self, log: plait.Log, name: str) -> None:
        self.log, self.name = log, name
        self.view = View()
        self._space = log.namespace(NAMESPACE_PREFIX + name)
        self._map = self._space.map(MAP, type=Entry)
        self._lock = threading.Lock()
        self._own: dict[Task, int] = {}  # the id of this board's last commit, unless it has lost since

    @property
    def state_topic(self) -> str:
        return f"{NAMESPACE_PREFIX}{self.name}.state"

    def sources(self, job: JobRecord) -> list[plait.TopicInfo]:
        return [self.log.describe_topic(name) for name in job.topics]

    def inbox(self, stage: int) -> str:
        return f"{NAMESPACE_PREFIX}{self.name}.stage-{stage}"

    def own_topics(self, job: JobRecord) -> list[str]:
        return [self.state_topic, *map(self.inbox, range(1, len(job.tasks)))] if job.tasks[1:] else []

    def refresh(self) -> View:
        read = View.of(self.name, dict(self._map.items()))
        with self._lock:
            same = read.job and self.view.job and read.job.instance == self.view.job.instance
            commits = _latest(self.view.commits if same else {}, read.commits.values())
            self.view = View(read.job, read.plan, commits, read.workers)
            return self.view

    def create(self, job: JobRecord, commits: list[Commit]) -> None:
        """Unless it is there."""

        def create(tx: plait.Atomic) -> None:
            if (entries := tx.map(MAP, type=Entry)).put_if_absent(JOB, job):
                entries.put_many({_key(commit.task): commit for commit in commits})

        self._space.atomically(create)

    def update(self, change: Callable[[JobRecord], JobRecord]) -> None:
        while (job := self._map.get(JOB)) and not self._map.compare_and_set(JOB, job, change(job)):
            pass

    def fail(self, instance: str, failure: str) -> None:
        self.update(
            lambda job: replace(job, failure=job.failure or failure) if job.instance == instance else job
        )

    def begin_ahead(self, seconds: float) -> None:
        self._space.begin_ahead(seconds)

    def kept_ahead(self, seconds: float) -> float:
        """How long a transaction that is begun ahead waits to be used."""
        return seconds * self._space.KEPT_AHEAD_FOR

    def commit(self, chains: list[tuple[Commit, Commit]], append: Callable[[plait.Atomic], None]) -> bool:
        """Extend each chain by a commit, and append, if every one still ends where it did."""
        olds = {_key(old.task): old for old, _ in chains}
        # Another's commit is read first: it may have a successor already, or an earlier release's fields.
        ids = [old.id for old in olds.values()]
        are_own = ids == [self._own.pop(old.task, None) for old in olds.values()]

        def extend(tx: plait.Atomic) -> bool:
            entries = tx.map(MAP, type=Entry)
            if are_own:
                entries.expect(olds)
            elif [end.id for end in entries.get_many(olds).values()] != ids:
                return False
            entries.put_many({_key(new.task): new for _, new in chains})
            append(tx)
            return True

        committed = False
        with suppress(plait.Conflict):
            committed = self._space.atomically(extend)
        if not committed:
            self.refresh()
            return False
        self._own.update((new.task, new.id) for _, new in chains)
        with self._lock:
            view = self.view
            commits = _latest(view.commits, (new for _, new in chains))
            self.view = View(view.job, view.plan, commits, view.workers)
        return True

    def replan(self, old: Plan | None, new: Plan) -> None:
        """Unless it has changed. It compares values, since an earlier release stored fewer fields."""

        def replan(tx: plait.Atomic) -> None:
            if (entries := tx.map(MAP, type=Entry)).get(PLAN) == old:
                entries.put(PLAN, new)

        self._space.atomically(replan)

    def beat(self, worker: WorkerRecord, seconds: float) -> None:
        self._map.put(f"worker/{worker.id}", worker, ttl=seconds)

    def dismiss(self, worker: str) -> None:
        self._map.delete(f"worker/{worker}")

    def erase(self) -> None:
        self._space.delete_object(MAP)


def new_id() -> int:
    return secrets.randbits(63)


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def _key(task: Task) -> str:
    return f"chain/{task[0]}/{task[1]}"


def _latest(known: dict[Task, Commit], heard: Iterable[Commit]) -> dict[Task, Commit]:
    return known | {c.task: c for c in heard if c.task not in known or c.number > known[c.task].number}
