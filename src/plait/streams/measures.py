"""What a worker learns of its own speed, for the controller's predictions."""

import math
import time
from collections import deque

from plait.jobs.stored import END, Commit, Measures

MEMORY = 0.8  # how much of the past each new sample leaves
SAMPLES, SLOW_SHARE = 100, 0.1
FEWEST_MEASURED_BYTES = 256 << 10
FIRST_GUESS_SECONDS_PER_RECORD = 2e-6  # for a stage that has never had a backlog


class Ratio:
    """Of two sums, in which recent samples count most. It is 0 until there is one."""

    def __init__(self) -> None:
        self._above = self._below = 0.0

    @property
    def value(self) -> float:
        return self._above / self._below if self._below else 0.0

    def add(self, above: float, below: float) -> None:
        self._above, self._below = MEMORY * self._above + above, MEMORY * self._below + below


class Throughput(Ratio):
    """Bytes a second. Small pieces of work say nothing of it, since their cost is mostly fixed."""

    def note(self, size: int, began: float) -> None:
        if size >= FEWEST_MEASURED_BYTES:
            self.add(size, time.perf_counter() - began)


class Durations:
    """`value` is a slow one, but no freak: of the latest, nine in ten took no longer."""

    def __init__(self) -> None:
        self._latest: deque[float] = deque(maxlen=SAMPLES)

    @property
    def value(self) -> float:
        latest = sorted(self._latest.copy(), reverse=True)
        return latest[int(len(latest) * SLOW_SHARE)] if latest else 0.0

    def add(self, seconds: float) -> None:
        self._latest.append(seconds)


class StageMeters:
    def __init__(self) -> None:
        self.epochs = Durations()  # those that took all the input there was
        self.backlog, self.user = Ratio(), Ratio()  # seconds a record: in a backlog, and in the user's code
        self.overall = Ratio()  # and in any epoch, which bounds the first if that was measured in worse times
        self.max_rows = 0  # the limit that its epochs have come to
        self.commit_limit = 0.0
        self.behind_until = 0.0  # when its last backlog ended; infinite while one lasts

    def note_backlog(self, has_one: bool) -> None:
        self.behind_until = math.inf if has_one else min(self.behind_until, time.monotonic())


class Meters:
    def __init__(self, start_seconds: float, stages: int) -> None:
        self._start_seconds = start_seconds
        self.chores = Durations()
        self.loading, self.reading, self.replaying = Throughput(), Throughput(), Throughput()
        self.stages = [StageMeters() for _ in range(stages)]
        self._density, self._read = Ratio(), (END, 0)

    def follow_sources(self, commits: list[Commit]) -> None:
        frontier = min(commit.cursor.frontier for commit in commits)
        records = sum(sum(commit.cursor.offsets.values()) for commit in commits)
        if 0 < self._read[0] < frontier < END:  # what lay before the job's first record says nothing
            self._density.add(records - self._read[1], frontier - self._read[0])
        if frontier != self._read[0]:
            self._read = (frontier, records)

    def records_in(self, positions: int) -> float:
        """About how many are the sources', and not other topics'. Later stages know only positions."""
        return positions * min(self._density.value, 1)

    def report(self, known: Measures) -> Measures:
        """What it has yet to measure, it takes from the workers before it."""
        stages = self.stages
        costs = known.seconds_by_stage or [FIRST_GUESS_SECONDS_PER_RECORD] * len(stages)
        costs = [s.backlog.value or cost for s, cost in zip(stages, costs, strict=True)]
        now = [
            max(min(cost, s.overall.value or cost), s.user.value)
            for s, cost in zip(stages, costs, strict=True)
        ]
        rows = known.epoch_rows or [0] * len(stages)
        epochs = [stage.epochs.value for stage in stages]
        return Measures(
            start_seconds=self._start_seconds,
            epoch_seconds=sum(epochs) if all(epochs) else max(sum(epochs), known.epoch_seconds),
            load_bytes_per_second=self.loading.value or known.load_bytes_per_second,
            replay_bytes_per_second=self.replaying.value or known.replay_bytes_per_second,
            seconds_per_record=sum(now),
            read_bytes_per_second=self.reading.value or known.read_bytes_per_second,
            chore_seconds=self.chores.value,
            commit_limit_seconds=max(stage.commit_limit for stage in stages),
            seconds_by_stage=costs,
            epoch_rows=[stage.max_rows or before for stage, before in zip(stages, rows, strict=True)],
        )
