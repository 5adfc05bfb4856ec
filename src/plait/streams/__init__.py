"""Stream jobs: exactly once, on Polars columns, and on the public client alone."""

from importlib.util import find_spec

if find_spec("polars") is None:
    raise ModuleNotFoundError(
        "stream jobs need the streams extra: pip install 'plait[streams]'", name="polars"
    )

from plait.jobs.summary import JobInfo
from plait.streams import agg, testing
from plait.streams.admin import describe, jobs, reset, set_standby
from plait.streams.building import KeyedStream, Stream
from plait.streams.job import Job
from plait.streams.outputs import JobFailed
from plait.streams.stateful import State

__all__ = [
    "Job",
    "JobFailed",
    "JobInfo",
    "KeyedStream",
    "State",
    "Stream",
    "agg",
    "describe",
    "jobs",
    "reset",
    "set_standby",
    "testing",
]
