"""A job: its settings, and where its streams begin."""

import re
from collections.abc import Collection
from itertools import zip_longest
from typing import Any, get_args

from plait import Conflict, Invalid, check_topic_name
from plait.jobs.modes import Guarantee, Mode
from plait.jobs.stored import JobRecord
from plait.streams.building import Schema, Stream, as_schema
from plait.streams.graph import Graph
from plait.streams.outputs import OnError
from plait.streams.shapes import fits
from plait.streams.sinks import Delivery, TopicSink
from plait.streams.sources import Source
from plait.streams.times import SECOND, Duration, TimeColumn, Unit, microseconds

DEFAULT_KEY_GROUPS = 8
MAX_KEY_GROUPS = 256
DEFAULT_STATE_MEMORY_BYTES = 256 << 20


class Job:
    """A stream job. `plait run` runs the one that a file defines.

    Give `recover_within` to have the standby mode chosen, or `standby` to fix it. `key_groups` bounds how
    many workers can share the work. A partition that is silent for `idle` stops holding windows open.
    With `on_error="dead_letter"`, a row on which a function fails does not stop the job.
    Each worker keeps `state_memory` bytes of state in memory, and the rest on disk.
    """

    def __init__(
        self,
        name: str,
        *,
        recover_within: Duration | None = None,
        standby: Mode | None = None,
        guarantee: Guarantee = "precise",
        on_error: OnError = "stop",
        dead_letters: str | None = None,
        key_groups: int = DEFAULT_KEY_GROUPS,
        idle: Duration = "5s",
        state_memory: int = DEFAULT_STATE_MEMORY_BYTES,
    ) -> None:
        check_job_name(name)
        if recover_within is not None and standby is not None:
            raise Invalid("give either recover_within, which chooses the standby mode, or standby")
        if not (isinstance(key_groups, int) and 1 <= key_groups <= MAX_KEY_GROUPS):
            raise Invalid(f"key_groups is from 1 to {MAX_KEY_GROUPS}, not {key_groups!r}")
        if not (isinstance(state_memory, int) and state_memory >= 0):
            raise Invalid(f"state_memory is a number of bytes, not {state_memory!r}")
        self.name, self.key_groups, self.state_memory = name, key_groups, state_memory
        self.recover_within = None if recover_within is None else _seconds("recover_within", recover_within)
        self.standby = None if standby is None else as_mode(standby)
        self.guarantee: Guarantee = _one_of("guarantee", guarantee, Guarantee)
        self.on_error: OnError = _one_of("on_error", on_error, OnError)
        self.dead_letters = f"{name}.dead" if dead_letters is None else dead_letters
        check_topic_name(self.dead_letters)
        self.idle_seconds = _seconds("idle", idle)
        self.graph = Graph()

    def source(
        self,
        topic: str,
        *,
        schema: Schema,
        time: str | None = None,
        lateness: Duration = "0s",
        max_ahead: Duration | None = "1d",
        time_unit: Unit = "ms",
        optional: Collection[str] = (),
    ) -> Stream:
        """A topic of JSON objects. Each must have every field of the schema that is not `optional`.

        `time` names the column with the event time. Within one partition, a record may be `lateness`
        older than one before it. One that leaps more than `max_ahead` into the future is a dead letter.
        """
        check_topic_name(topic)
        known = as_schema(schema or {})
        assert known
        if unknown := [name for name in (*optional, time) if name is not None and name not in known]:
            raise Invalid(f"source {topic!r}: the schema has no column {unknown[0]!r}, only {known.names()}")
        column = None if time is None else TimeColumn(time, known[time], time_unit)
        slack = microseconds("lateness", lateness, may_be_zero=True)
        if slack and column is None:
            raise Invalid(f"source {topic!r}: lateness needs a `time` column")
        ahead = None if max_ahead is None else microseconds("max_ahead", max_ahead)
        source = Source(topic, known, optional, column, slack, ahead)
        return Stream(self.graph, self.graph.add(source), known, column)

    def run(self, server: str | None = None, *, until_end: bool = False) -> None:
        """Be one of the job's workers, in this process. It raises JobFailed if the job stops on an error."""
        from plait.streams.launching import run_here  # which needs this module

        run_here(self, server, until_end=until_end)

    def check(self) -> None:
        """Raise Invalid if the job as a whole makes no sense."""
        if not self.graph.sources:
            raise Invalid(f"job {self.name!r} has no source")
        written = [self.dead_letters]
        for node in self.graph.nodes:
            if isinstance(node.action, TopicSink):
                written.append(node.action.topic)
            elif not (node.used or isinstance(node.action, Delivery)):
                raise Invalid(f"a stream of job {self.name!r} leads nowhere; end it in a sink")
        if looped := [topic for topic in self.graph.topics if topic in written]:
            raise Invalid(f"job {self.name!r} would read what it writes to topic {looped[0]!r}")

    def check_fits(self, stored: JobRecord) -> None:
        """Raise Conflict unless this code can go on from the stored positions and state."""
        pairs = zip_longest(
            [f"{stored.key_groups} key groups", *stored.shape],
            [f"{self.key_groups} key groups", *self.graph.shape()],
            fillvalue="nothing",
        )
        printed = {name for head in self.graph.heads.values() for name in head.printed}
        for old, new in pairs:
            if not fits(old, new, printed):
                raise Conflict(
                    f"job {self.name!r} has changed in a way that its state cannot follow.\n"
                    f"  it had:     {old}\n  it now has: {new}\n"
                    f"Undo that, give the job a new name, or start afresh with: plait job reset {self.name}"
                )


def check_job_name(name: str) -> None:
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}", name)):
        raise Invalid(f"{name!r:.200} is not a job's name; use 1 to 100 letters, digits, '.', '_' and '-'")


def as_mode(name: str) -> Mode:
    mode: Mode = _one_of("standby", re.sub("[- ]", "_", name) if isinstance(name, str) else name, Mode)
    return mode


def _one_of(what: str, given: Any, choices: Any) -> Any:
    if given not in get_args(choices):
        raise Invalid(f"{what} is one of {', '.join(get_args(choices))}; not {given!r}")
    return given


def _seconds(name: str, duration: Duration) -> float:
    return microseconds(name, duration) / SECOND
