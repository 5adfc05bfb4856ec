"""The group commit: whatever waits goes into one draft, which is synced and only then applied."""

import asyncio
from collections import deque
from collections.abc import Callable
from types import GeneratorType
from typing import Any, NamedTuple

from plait.available.causality import Context, run_after, server_name, server_of
from plait.available.draft import Draft
from plait.available.files import Files
from plait.available.replica import Replica, Work
from plait.errors import NotNow
from plait.runtime.seams import Runtime, T
from plait.storage.journal import DiskFull

COMMIT_KEYS = 4096
COMMIT_JOBS = 64


class _Job(NamedTuple):
    plan: Callable[[Draft], object]
    done: asyncio.Future[Any]


class Store:
    def __init__(self, runtime: Runtime, token: int, files: Files, replica: Replica) -> None:
        self.replica = replica
        self.me = server_name(token)
        self._runtime = runtime
        self._files = files
        self._run = ""
        self._jobs: deque[_Job] = deque()
        self._has_jobs = asyncio.Event()
        self._changed = asyncio.Event()
        self._applying: Work | None = None

    def name_run(self, seen: Context) -> str:
        """It is named again if peers tell of a later one, as they may to a restored copy."""
        own = [run for run in seen.time.counts if server_of(run) == self.me]
        latest = max([self._run or self.me, *own])
        if latest != self._run:
            self._run = run_after(latest, self._runtime.now_ms(), self._runtime.random.getrandbits(48))
        return self._run

    def commit(self, plan: Callable[[Draft], T]) -> asyncio.Future[T]:
        """What the plan returns, once its changes are on disk. One that is long work is run to its end.

        A plan must not raise. If the disk is full, the future has NotNow and nothing has changed.
        """
        self._jobs.append(_Job(plan, asyncio.get_running_loop().create_future()))
        self._has_jobs.set()
        return self._jobs[-1].done

    async def readable(self) -> None:
        """The replica may be read from now until the caller next waits."""
        while self._applying:
            await self._changed.wait()

    async def until(self, holds: Callable[[], bool], seconds: float) -> bool:
        """Wait a while for the replica to be so. It is readable afterwards."""
        if self._applying or not holds():
            try:
                async with asyncio.timeout(seconds):
                    while self._applying or not holds():
                        await self._changed.wait()
            except TimeoutError:
                await self.readable()
                return holds()
        return True

    async def run(self) -> None:
        while True:
            await self._has_jobs.wait()
            await self._commit_some()
            if not self._jobs:
                self._has_jobs.clear()
            await self._files.compact_if_due()
            await asyncio.sleep(0)

    async def _commit_some(self) -> None:
        draft = Draft(self.replica, self.name_run)
        outcomes: list[tuple[asyncio.Future[Any], object]] = []
        while self._jobs and len(draft.cells) < COMMIT_KEYS and len(outcomes) < COMMIT_JOBS:
            job = self._jobs.popleft()
            if not job.done.cancelled():
                outcomes.append((job.done, outcome := job.plan(draft)))
                if isinstance(outcome, GeneratorType):
                    for _ in outcome:
                        await asyncio.sleep(0)
        full = False
        if step := draft.step():
            try:
                await self._files.append(step, may_use_reserve=draft.may_use_reserve)
            except DiskFull:
                full = True
            else:
                await self._apply(self.replica.apply(step))
        for done, outcome in outcomes:
            if done.cancelled():
                continue
            if full:
                done.set_exception(NotNow("the server's disk is full", "replicas"))
            else:
                done.set_result(outcome)

    async def _apply(self, work: Work) -> None:
        self._applying = work
        try:
            for _ in work:
                await asyncio.sleep(0)
        finally:
            for _ in work:  # it was cancelled, and a removed server still reads its replica
                pass
            self._applying = None
            self._changed.set()
            self._changed = asyncio.Event()
