"""What a worker learns of its own speed, for the controller's predictions."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from plait.streams.board import Measures

MEMORY = 0.95  # how much of the past each new sample leaves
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


class Speed:
    """Seconds for each unit of work, beyond what the least of work takes: a backlog comes in large epochs."""

    def __init__(self, first_guess: float | None = None) -> None:
        self._least = float("inf")
        self._cost = Ratio(FIRST_GUESS_SECONDS, FIRST_GUESS_SECONDS * first_guess) if first_guess else Ratio()

    @property
    def seconds_each(self) -> float:
        return self._cost.value

    def add(self, amount: int, seconds: float) -> None:
        if amount:
            self._least = min(self._least, seconds)
            self._cost.add(max(seconds - self._least, seconds / 10), amount)


class Meters:
    def __init__(self, start_seconds: float) -> None:
        self._start_seconds = start_seconds
        self.loading = Ratio(FIRST_GUESS_BYTES_PER_SECOND * FIRST_GUESS_SECONDS, FIRST_GUESS_SECONDS)
        self.replaying = Speed(FIRST_GUESS_BYTES_PER_SECOND)
        self.epochs: dict[int, Ratio] = {}  # by stage
        self.positions: dict[int, Speed] = {}

    @contextmanager
    def loads(self, size: int) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.loading.add(size, time.perf_counter() - began)

    def report(self) -> Measures:
        return Measures(
            self._start_seconds,
            sum(ratio.value for ratio in list(self.epochs.values())),
            self.loading.value,
            1 / self.replaying.seconds_each,
            sum(speed.seconds_each for speed in list(self.positions.values())),
        )
