"""A job's operators, cut into stages.

Stage 0 reads the sources. Every operator with state, and every sink outside the log, begins another, which
is fed through a topic. The operators without state run in whichever stages their rows come from.
"""

from dataclasses import dataclass, field

import polars as pl

from plait.jobs.stored import SOURCES
from plait.streams.operators import Operator
from plait.streams.outputs import Outputs
from plait.streams.rows import MARK, POSITION, TIME, Frame, in_order
from plait.streams.shapes import printed_by
from plait.streams.sinks import Delivery, TopicSink
from plait.streams.sources import Source
from plait.streams.state import Table
from plait.streams.steps import Columnar, PerRow, Step


@dataclass(eq=False)
class Node:
    """One without an action is a union. `stages` are those in which its rows are made."""

    action: Source | Step | Operator | TopicSink | Delivery | None
    inputs: tuple["Node", ...]
    stages: frozenset[int]
    used: bool = False

    @property
    def upstream(self) -> list[int]:
        return sorted(frozenset().union(*(node.stages for node in self.inputs)))

    @property
    def printed(self) -> tuple[str, ...]:
        return self.action.printed if isinstance(self.action, Operator) else ()


@dataclass
class Graph:
    nodes: list[Node] = field(default_factory=list)  # each after its inputs
    heads: dict[int, Node] = field(default_factory=dict)  # by stage, but for the first
    sources: dict[Node, Source] = field(default_factory=dict)

    def add(self, action: Source | Step | Operator | TopicSink | Delivery | None, *inputs: Node) -> Node:
        node = Node(action, inputs, frozenset().union(*(node.stages for node in inputs)))
        if isinstance(action, Source):
            node.stages = frozenset([SOURCES])
            self.sources[node] = action
        elif isinstance(action, Operator | Delivery):
            node.stages = frozenset([stage := len(self.heads) + 1])
            self.heads[stage] = node
        for earlier in inputs:
            earlier.used = True
        self.nodes.append(node)
        return node

    @property
    def topics(self) -> list[str]:
        return sorted({source.topic for source in self.sources.values()})

    def downstream(self, stage: int) -> list[int]:
        return [number for number, head in self.heads.items() if stage in head.upstream]

    def shape(self) -> list[str]:
        """All that stored positions and state depend on."""
        sources = {
            s.topic + (f" with event time{s.time.form}" if s.time else "") for s in self.sources.values()
        }
        stages = [
            f"{head.action.signature}, after stage {head.upstream}" + (printed_by() if head.printed else "")
            for head in self.heads.values()
            if isinstance(head.action, Operator | Delivery)
        ]
        return [f"sources {sorted(sources)}", *stages]

    def flow(self, frames: dict[Node, Frame], out: Outputs) -> None:
        """Carry the rows that these nodes have made as far as their stage goes."""
        for node in self.nodes:
            given = [
                (side, frames[n]) for side, n in enumerate(node.inputs) if n in frames and len(frames[n])
            ]
            if not given:
                continue
            action, [stage, *_] = node.action, node.stages
            if action is None:
                frames[node] = in_order([frame for _, frame in given])
            elif isinstance(action, TopicSink):
                action.emit(given[0][1], out)
            elif isinstance(action, Delivery):
                if (ready := action.prepare(given[0][1], out)) is not None:
                    out.onward[stage].append(ready)
            elif isinstance(action, Operator):
                prepared = [action.prepare(side, frame, out) for side, frame in given]
                out.onward[stage] += [frame for frame in prepared if frame is not None and len(frame)]
            elif isinstance(action, Columnar | PerRow) and (made := action(given[0][1], out)) is not None:
                frames[node] = made


def operate(
    operator: Operator, table: Table, frames: list[Frame], watermark: int, position: int, out: Outputs
) -> tuple[Table, list[Frame]]:
    """One key group's epoch. The rows that time alone brings about are given this `position`."""
    taken = None
    if frames:
        table, taken = operator.take(table, operator.merged(frames), out)
    table, fired = operator.fire(table, watermark, out)
    made = [frame for frame in (taken, fired) if frame is not None and len(frame)]
    return table.advance(watermark), [_completed(frame, position) for frame in made]


def _completed(frame: Frame, position: int) -> Frame:
    """A row without a mark is never late: it was made in step with the watermark."""
    missing = {POSITION: position} if POSITION not in frame else {}
    unmarked = {MARK: None} if TIME in frame and MARK not in frame else {}
    added = {name: pl.lit(value, pl.Int64) for name, value in (missing | unmarked).items()}
    return frame.with_columns(**added) if added else frame
