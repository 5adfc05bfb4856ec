"""Keeps a job's workers running: so many, and a spare if the standby mode wants one."""

import logging
import secrets
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

from msgspec import Struct, msgpack

import plait
from plait.jobs.stored import View
from plait.streams.admin import register
from plait.streams.board import Board, now_ms
from plait.streams.job import Job
from plait.streams.loading import load
from plait.streams.outputs import JobFailed
from plait.streams.steward import empty_own_topics, hold_input
from plait.streams.worker import Orders, Worker

TICK_SECONDS = 0.1
STOP_SECONDS = 5.0
MAX_SPARE_DELAY_SECONDS = 5.0
MAX_CRASHES = 3  # in a row, with no commit between them
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

logger = logging.getLogger("plait")


class Launch(Struct, frozen=True):
    """All that a worker needs, wherever it runs."""

    path: str
    code: bytes
    server: str
    orders: Orders


class Handle(Protocol):
    def ended(self) -> tuple[str, bool] | None:
        """Once it has: how, and whether by a fault of its own."""

    def stop(self) -> None:
        """Ask it to end."""

    def close(self) -> None:
        """See that it does."""


class Process:
    """It ends when its input does, so it never outlives the launcher."""

    def __init__(self, launch: Launch) -> None:
        command = [sys.executable, "-m", "plait.streams.process"]
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # they wait until it has its handlers
        try:
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        assert self._process.stdin
        self._input, data = self._process.stdin, msgpack.encode(launch)
        with suppress(BrokenPipeError), open(self._input.fileno(), "wb", closefd=False) as pipe:
            pipe.write(len(data).to_bytes(8) + data)

    def ended(self) -> tuple[str, bool] | None:
        if (status := self._process.poll()) is None:
            return None
        how = f"died of signal {-status}" if status < 0 else f"exited with status {status}"
        return how, status not in (0, -signal.SIGKILL, -signal.SIGTERM)

    def stop(self) -> None:
        self._input.close()

    def close(self) -> None:
        self.stop()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(STOP_SECONDS)
        self._process.kill()
        self._process.wait()


@dataclass
class _Child:
    handle: Handle
    joined: bool = False
    leaving: bool = False


class Launcher:
    def __init__(
        self, board: Board, path: str, code: bytes, slots: int, start: Callable[[Launch], Handle] = Process
    ) -> None:
        self._board, self._path, self._code, self._slots, self._start = board, path, code, slots, start
        self._id, self._rank = secrets.token_hex(3), 0
        self._children: dict[str, _Child] = {}
        # The job's commits at the last one, and how many there have been since a commit.
        self._crashes = (0, 0)
        self._staffed, self._spare_at = 0, 0.0
        self._ending = False

    def run(self, should_stop: Callable[[], bool]) -> None:
        """Until the job has finished, or it is told to stop. It raises JobFailed if the job fails."""
        # On a thread, so that a stop need not wait for a server that is out of reach.
        supervising = (pool := ThreadPoolExecutor(1)).submit(self._supervise)
        try:
            while not should_stop():
                if wait([supervising], TICK_SECONDS).done:
                    return supervising.result()
        finally:
            self._ending = True
            pool.shutdown(wait=False)
            children = list(self._children.values())
            for child in children:
                child.leaving = True
                child.handle.stop()
            for child in children:
                child.handle.close()

    def _supervise(self) -> None:
        while not self._ending:
            with suppress(plait.Unavailable, plait.OutcomeUnknown):
                self._reap()
                if _is_over(self._board, view := self._board.refresh()) or self._ending:
                    return
                self._staff(view)
            time.sleep(TICK_SECONDS)

    def _reap(self) -> None:
        for name, child in list(self._children.items()):
            if (ending := child.handle.ended()) is None:
                continue
            self._board.dismiss(name)  # so that the others need not wait for its silence
            self._children.pop(name).handle.close()
            view = self._board.refresh()
            if child.leaving or view.finished or view.job is None or view.job.failure:
                continue
            commits = sum(commit.number for commit in view.commits.values())
            self._crashes = (commits, ending[1] + (self._crashes[1] if commits == self._crashes[0] else 0))
            if self._crashes[1] >= MAX_CRASHES:
                raise JobFailed(f"{MAX_CRASHES} workers in a row got nowhere; the last {ending[0]}")
            logger.warning("worker %s %s; starting another", name, ending[0])

    def _staff(self, view: View) -> None:
        """One that has fallen silent is replaced but not killed, since it may only be slow."""
        wanted = self._slots + bool(view.plan and view.plan.mode != "passive")
        for name, child in self._children.items():
            child.joined |= name in view.workers
        staff = [
            c for n, c in self._children.items() if not c.leaving and (n in view.workers or not c.joined)
        ]
        if len(staff) < self._staffed and view.plan:  # a spare's start would take CPU from the takeover
            takeover = min(view.plan.predictions.get(view.plan.mode, 0), MAX_SPARE_DELAY_SECONDS)
            self._spare_at = time.monotonic() + takeover
        self._staffed = len(staff)
        needed = wanted if time.monotonic() >= self._spare_at else self._slots
        for _ in range(min(needed - len(staff), 2 * wanted + 1 - len(self._children))):
            self._rank = max(self._rank + 1, now_ms())
            name = f"{self._id}-{secrets.token_hex(2)}"
            orders = Orders(name, self._id, self._rank, self._slots, time.time())
            launch = Launch(self._path, self._code, self._board.log.address, orders)
            self._children[name] = _Child(self._start(launch))
        busy = {place.primary for place in view.plan.places} if view.plan else set()
        for child in staff[wanted:]:
            if child not in [self._children.get(name or "") for name in busy]:
                child.leaving = True
                child.handle.stop()


def work(data: bytes, should_stop: Callable[[], bool]) -> None:
    """Be the worker that an encoded Launch describes. A failure of the job is for the launcher to report."""
    launch = msgpack.decode(data, type=Launch)
    job = load(launch.path, launch.code)
    while not should_stop():
        with suppress(plait.Unavailable), plait.connect(launch.server) as log:
            worker = Worker(job, log, launch.orders)
            with suppress(JobFailed):
                worker.run(should_stop)
            return


def run_here(job: Job, server: str | None, *, until_end: bool) -> None:
    with plait.connect(server) as log:
        board, name = register(job, log, until_end=until_end), secrets.token_hex(5)
        if not board.view.finished:
            Worker(job, log, Orders(name, name, now_ms(), 1, time.time())).run(lambda: False)
        _is_over(board, board.refresh())


def _is_over(board: Board, view: View) -> bool:
    if view.job is None:
        raise JobFailed(f"job {board.name} has been reset")
    if view.job.failure:
        raise JobFailed(f"job {board.name} has stopped: {view.job.failure}")
    if view.finished:
        hold_input(board, view, view.job)
        empty_own_topics(board)
    return view.finished
