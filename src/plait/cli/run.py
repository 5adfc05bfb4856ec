"""`plait run`."""

import atexit
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

import plait
from plait.cli.job import needing_extra, summary
from plait.cli.options import Flag, Server, check_range, connect, misuse_if_invalid
from plait.cli.output import say

MAX_WORKERS = 256


def run(
    file: Annotated[Path, Parameter(metavar="JOB.py")],
    /,
    *,
    workers: Annotated[int, Parameter(metavar="N")] = 1,
    until_end: Flag = False,
    dask: Annotated[str | None, Parameter(metavar="ADDRESS")] = None,
    server: Server = None,
) -> None:
    """Run the stream job that a file defines. Run it again elsewhere to add workers.

    Args:
        workers: How many processes share the work.
        until_end: Read to the present tail, close all windows, and exit. The job is then finished.
        dask: The scheduler of a Dask cluster, on which the workers are to run.
    """
    # No handler raises: Python drops an exception in a finalizer, and a library may turn it into another.
    signal.signal(signal.SIGTERM, _exit_at_once)
    atexit.register(signal.signal, signal.SIGTERM, signal.SIG_IGN)  # Python drops its handlers as it ends
    check_range("--workers", workers, 1, MAX_WORKERS)
    with needing_extra():
        from plait.streams import admin, launching, loading
    path, code = str(file.absolute()), file.read_bytes()
    with misuse_if_invalid():
        job = loading.load(path, code)
    if dask is not None:
        from plait.streams.on_dask import starter
    starting = nullcontext(launching.Process) if dask is None else starter(dask)
    with connect(server) as log, starting as start:
        board = admin.register(job, log, until_end=until_end)
        if board.view.finished:
            again = f"job {job.name} has finished; to run it again: plait job reset {job.name}"
            if not until_end:
                raise plait.Conflict(again)
            return say(again)
        say(f"job {job.name} is running")
        with _noting_sigterm() as should_stop:
            launching.Launcher(board, path, code, workers, start).run(should_stop)
        if not should_stop():
            say(f"job {job.name} has finished: {summary(admin.describe(log, job.name))}")
    return None


def _exit_at_once(*_: object) -> None:
    """Without workers there is nothing to wind up."""
    os._exit(0)


@contextmanager
def _noting_sigterm() -> Iterator[Callable[[], bool]]:
    signals: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    try:
        yield lambda: bool(signals)
    finally:
        signal.signal(signal.SIGTERM, _exit_at_once)
