"""`plait job`."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Annotated

from cyclopts import App, Parameter

import plait
from plait.cli.options import Json, Server, connect, misuse_if_invalid
from plait.cli.output import print_fields, print_json, print_table, printable, say
from plait.cli.units import at_least, counted, show_size

if TYPE_CHECKING:
    from plait.streams import JobInfo

app = App(name="job")


@app.command(name="list", sort_key=0)
def list_jobs(*, server: Server = None, json: Json = False) -> None:
    """List the stream jobs, with how many records each has yet to read."""
    with needing_extra():
        from plait import streams
    with connect(server) as log:
        jobs = streams.jobs(log)
    if json:
        print_json(jobs)
    else:
        rows = ((j.name, j.state, len(j.workers), j.mode, at_least(j.lag, j.stale)) for j in jobs)
        print_table(("name", "state", "workers", "mode", "lag"), rows)


@app.command(sort_key=1)
def describe(name: str, /, *, server: Server = None, json: Json = False) -> None:
    """Show a job's standby mode and why, its predicted recovery time, its lag and its workers."""
    with needing_extra():
        from plait import streams
    with connect(server) as log:
        job = streams.describe(log, name)
    if json:
        print_json(job)
        return
    target = "" if job.recover_within is None else f" (target {job.recover_within:g} s)"
    print_fields(
        {
            "job": job.name,
            "state": job.state,
            "guarantee": job.guarantee,
            "mode": job.mode,
            "reason": job.reason or "-",
            "predicted recovery": "-"
            if job.predicted_recovery is None
            else f"{job.predicted_recovery:.2f} s{target}",
            "lag": f"{at_least(counted(job.lag, 'record'), job.stale)}; {job.input_rate:g} come each second",
            "watermark": _show_time(job.watermark),
            "records": summary(job),
            "to recover": f"load {show_size(job.checkpoint_bytes)}, replay {show_size(job.replay_bytes)}",
        }
    )
    if job.workers:
        print()
        print_table(("mode", "predicted recovery"), ((m, f"{s:.2f} s") for m, s in job.predictions.items()))
        print()
        print_table(
            ("worker", "host", "pid", "primary of", "standby of"),
            ((w.id, w.host, w.pid, _groups(w.primary), _groups(w.standby)) for w in job.workers),
        )
    if job.failure:
        print("", *map(printable, job.failure.split("\n")), sep="\n")


@app.command(sort_key=2)
def standby(
    name: str, mode: Annotated[str, Parameter(metavar="MODE|auto")], /, *, server: Server = None
) -> None:
    """Switch a running job's standby mode.

    Args:
        mode: passive, deployed, cold_passive, hot_passive, active_standby or active_replication; or auto,
            for the cheapest that meets the job's recover_within.
    """
    with needing_extra():
        from plait.streams import set_standby
        from plait.streams.job import as_mode
    with misuse_if_invalid():
        fixed = None if mode == "auto" else as_mode(mode)
    with connect(server) as log:
        set_standby(log, name, fixed)
    say(f"the standby mode of job {name} is now {fixed or 'chosen for it'}")


@app.command(sort_key=3)
def reset(name: str, /, *, server: Server = None) -> None:
    """Forget a stopped job's positions and state, so that it begins afresh. What it has written stays."""
    with needing_extra():
        from plait import streams
    with connect(server) as log:
        streams.reset(log, name)
    say(f"job {name} is reset; what it has written stays, and a new run will write that again")


@contextmanager
def needing_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise plait.Invalid(str(error)) from None


def summary(job: "JobInfo") -> str:
    unusual = {
        "late": job.late,
        "early": job.early,
        "undecodable": job.undecodable,
        "failed": job.errors,
        "skipped": job.skipped,
    }
    counts = {"read": job.read, "written": job.written} | {what: n for what, n in unusual.items() if n}
    return ", ".join(f"{count} {what}" for what, count in counts.items())


def _groups(groups: list[int]) -> str:
    return ",".join(map(str, groups)) or "-"


def _show_time(ms: int | None) -> str:
    try:
        return (
            "-" if ms is None else (datetime.fromtimestamp(0, UTC) + timedelta(milliseconds=ms)).isoformat()
        )
    except OverflowError:
        return f"{ms} ms"
