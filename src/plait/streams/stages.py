"""What the three kinds of stage share: tasks that follow their chains, and epochs that extend them."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

from msgspec.structs import replace

import plait
from plait.jobs.modes import Duty
from plait.jobs.stored import Commit, Cursor, JobRecord, Measures, Plan, Task
from plait.streams.board import Board, new_id
from plait.streams.graph import Graph
from plait.streams.measures import Meters
from plait.streams.outputs import OnError, Outputs
from plait.streams.rows import Frame
from plait.streams.state import Store


class Input(Protocol):
    @property
    def end(self) -> int:
        """The position just past it."""

    @property
    def rows(self) -> int: ...


Held = TypeVar("Held", bound=Input)


@dataclass
class Context:
    """What a worker gives its stages. `topics` is the latest news of the sources, and when it came."""

    worker: str
    graph: Graph
    job: JobRecord
    board: Board
    store: Store
    meters: Meters
    on_error: OnError
    dead_letters: str
    idle_seconds: float
    topics: tuple[float, list[plait.TopicInfo]]
    # By stage and key group: the last rows that this worker sent itself, which it then need not decode.
    sent: dict[Task, tuple[bytes, Frame]] = field(default_factory=dict)

    @property
    def inherited(self) -> Measures:
        """What earlier primaries measured. A worker that was paused through a reset may have other stages."""
        measures = (self.board.view.plan or Plan()).measures
        return measures if len(measures.epoch_rows) == len(self.job.tasks) else Measures()


@dataclass(eq=False)
class Replica(Generic[Held]):
    """One worker's copy of one task. It holds all the task's input from `held_from` up to `read_to`."""

    commit: Commit
    duty: Duty
    held: list[Held] = field(default_factory=list)
    held_from: int = 0
    read_to: int = 0

    @property
    def group(self) -> int:
        return self.commit.task[1]

    @property
    def rows(self) -> int:
        return sum(item.rows for item in self.held)

    def hold_from(self, position: int) -> None:
        if not self.held_from <= position <= self.read_to:
            self.held, self.read_to = [], position
        elif self.held and self.held[0].end <= position:
            self.held = [item for item in self.held if item.end > position]
        self.held_from = position


@dataclass
class Epoch:
    """Work that counts only if it is committed. Until then, no replica has changed."""

    worker: str
    out: Outputs
    chains: list[tuple[Commit, Commit]] = field(default_factory=list)
    on_commit: list[Callable[[], None]] = field(default_factory=list)
    full: bool = False  # whether the limit on its rows left input behind

    def extend(self, old: Commit, cursor: Cursor, **more: Any) -> Commit:
        new = Commit(old.task, new_id(), old.number + 1, self.worker, cursor, counts=old.counts, **more)
        self.chains.append((old, new))
        return new

    def counted(self) -> list[tuple[Commit, Commit]]:
        """The chains, with the epoch's counts added to the first."""
        (old, new), *others = self.chains
        counts = dict(Counter(old.counts) + self.out.counts)
        return [(old, replace(new, counts=counts)), *others]


class Stage(ABC, Generic[Held]):
    replicated = True  # whether a standby may commit too

    def __init__(self, number: int, context: Context) -> None:
        self.number, self.context = number, context

    @abstractmethod
    def open(self, position: int) -> plait.Reader[plait.Batch]: ...

    @abstractmethod
    def deal(self, batch: plait.Batch, replicas: list[Replica[Held]]) -> None:
        """Give each replica what is its own, and new to it."""

    @abstractmethod
    def follow(self, replica: Replica[Held]) -> bool:
        """Do what its duty asks, given its latest commit. Returns whether it could go on from that."""

    @abstractmethod
    def wants_input(self, replicas: list[Replica[Held]], max_rows: int) -> bool: ...

    @abstractmethod
    def step(self, epoch: Epoch, replicas: list[Replica[Held]], max_rows: int, *, caught_up: bool) -> None:
        """Add to the epoch whatever these replicas can do now."""

    def may_starve(self, replicas: list[Replica[Held]]) -> bool:
        """Whether, if they cannot go on, the cause may be input that they have yet to read."""
        return False

    def forget(self, replica: Replica[Held]) -> None:
        """This worker has no more duty for it."""
