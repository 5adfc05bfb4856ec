"""Runs a job over lists, with no server, for its author's tests."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import repeat
from typing import Any

from msgspec import json

from plait import Invalid
from plait.jobs.stored import BEGINNING, END
from plait.streams.board import now_ms
from plait.streams.graph import operate
from plait.streams.job import Job
from plait.streams.operators import Operator
from plait.streams.outputs import Outputs
from plait.streams.rows import Row, in_order
from plait.streams.sinks import Delivery
from plait.streams.sources import Run
from plait.streams.state import Store

Value = Row | bytes | str | None


def run(
    job: Job, inputs: Mapping[str, Iterable[Value]] | Iterable[tuple[str, Value]], *, epoch: int | None = None
) -> defaultdict[str, list[Row]]:
    """What the job writes for this input if it is run to the end, by topic, dead letters included.

    `inputs` has the records of each topic, one topic after another; or pairs of a topic and a record.
    A record's position is its place among them all, and its timestamp is the time of this call.
    `epoch` records are taken at a time, by default all.
    Nothing is written to files or databases: their rows come back under the directory or table.
    """
    job.check()
    graph = job.graph
    pairs = (
        [(t, v) for t, values in inputs.items() for v in values]
        if isinstance(inputs, Mapping)
        else list(inputs)
    )
    if unknown := {topic for topic, _ in pairs} - {*graph.topics}:
        raise Invalid(f"job {job.name!r} does not read {min(unknown)!r}, only {graph.topics}")
    store, written = Store(job.state_memory), defaultdict[str, list[Row]](list)
    tables = {n: h.action.table(store) for n, h in graph.heads.items() if isinstance(h.action, Operator)}
    marks = dict.fromkeys(graph.sources, BEGINNING)
    size, now = epoch or len(pairs) or 1, now_ms()
    for start in range(0, len(pairs) or 1, size):
        out, stop, frames = Outputs(job.on_error), min(start + size, len(pairs)), {}
        for node, source in graph.sources.items():
            positions = [position for position in range(start, stop) if pairs[position][0] == source.topic]
            values = [_encoded(pairs[position][1]) for position in positions]
            records = Run([(values, positions)], marks[node], zip(positions, repeat(now)))
            frame, [marks[node]] = source.rows([records], out)
            if frame is not None:
                frames[node] = frame
        graph.flow(frames, out)
        timed = [marks[node] for node, source in graph.sources.items() if source.time]
        watermark = END if stop == len(pairs) else min(timed, default=BEGINNING)
        for stage, head in graph.heads.items():
            given = out.onward[stage]
            if isinstance(head.action, Operator):
                tables[stage], made = operate(head.action, tables[stage], given, watermark, stop - 1, out)
                graph.flow({head: in_order(made)} if made else {}, out)
            elif isinstance(head.action, Delivery) and given:
                written[head.action.label] += head.action.rehearse(in_order(given), out)
        for topic, lines, _ in out.records:
            written[topic] += map(json.decode, lines)
        for letter in out.letters:
            written[job.dead_letters].append(json.decode(json.encode(letter)))
    return written


def _encoded(value: Any) -> bytes | None:
    if isinstance(value, str):
        return value.encode()
    return value if value is None or isinstance(value, bytes) else json.encode(value)
