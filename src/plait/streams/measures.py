"""What a worker learns of its own speed, for the controller's predictions."""

import time

from plait.jobs.stored import Measures

MEMORY = 0.95  # how much of the past each new sample leaves
FEWEST_MEASURED_BYTES = 256 << 10
FIRST_GUESS_BYTES_PER_SECOND = 50e6
FIRST_GUESS_SECONDS = 0.02  # how long that guess counts as having been measured


class Ratio:
    """Of two sums, in which recent samples count most."""

    def __init__(self, above: float = 0.0, below: float = 0.0) -> None:
        self._above, self._below = above, below

    @property
    def value(self) -> float:
        return self._above / self._below if self._below else 0.0

    def add(self, above: float, below: float) -> None:
        self._above, self._below = MEMORY * self._above + above, MEMORY * self._below + below


class Throughput(Ratio):
    """Bytes a second. Small pieces of work say nothing of it, since their cost is mostly fixed."""

    def __init__(self) -> None:
        super().__init__(FIRST_GUESS_BYTES_PER_SECOND * FIRST_GUESS_SECONDS, FIRST_GUESS_SECONDS)

    def note(self, size: int, began: float) -> None:
        if size >= FEWEST_MEASURED_BYTES:
            self.add(size, time.perf_counter() - began)


class Meters:
    def __init__(self, start_seconds: float) -> None:
        self._start_seconds = start_seconds
        self.loading, self.replaying = Throughput(), Throughput()
        self.epochs: dict[int, Ratio] = {}  # by stage: seconds for each epoch
        self.positions: dict[int, Ratio] = {}  # and for each position of the log

    def report(self) -> Measures:
        return Measures(
            self._start_seconds,
            sum(ratio.value for ratio in list(self.epochs.values())),
            self.loading.value,
            self.replaying.value,
            sum(ratio.value for ratio in list(self.positions.values())),
        )
