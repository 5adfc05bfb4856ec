"""Failure detectors. They read no clock: `now` is monotonic time in seconds, from the caller."""

import math
from collections import deque
from typing import Protocol

from plait.errors import Invalid

_MICROSECONDS = 1_000_000


class Detector(Protocol):
    """Watches one peer. It suspects nothing before the first `heard` or `reset`."""

    def heard(self, now: float) -> None:
        """A heartbeat arrived."""

    def suspects(self, now: float) -> bool: ...

    def reset(self, now: float) -> None:
        """Start afresh as if just heard, keeping no interval across the gap."""


class DeadlineDetector:
    """Suspects a peer that has been silent for more than `seconds`."""

    def __init__(self, seconds: float) -> None:
        _require_positive(seconds=seconds)
        self._seconds = seconds
        self._deadline = math.inf

    def heard(self, now: float) -> None:
        self._deadline = now + self._seconds

    def suspects(self, now: float) -> bool:
        return now > self._deadline

    def reset(self, now: float) -> None:
        self.heard(now)


class PhiAccrualDetector:
    """Suspects a peer whose silence is too unlikely, given its last `window` intervals.

    Intervals are taken to be normally distributed, with a mean of at least `interval`, the period of
    the heartbeats, and a deviation of at least `min_deviation`. The first `tolerated_pause` seconds
    of a silence are not counted.
    """

    def __init__(
        self,
        interval: float,
        threshold: float = 8,
        min_deviation: float = 0.07,
        tolerated_pause: float = 1.0,
        window: int = 100,
    ) -> None:
        _require_positive(interval=interval, threshold=threshold, min_deviation=min_deviation, window=window)
        if not 0 <= tolerated_pause < math.inf:
            raise Invalid(f"tolerated_pause must be finite and not negative, got {tolerated_pause}")
        self._interval = interval
        self._threshold = threshold
        self._min_deviation = min_deviation
        self._tolerated_pause = tolerated_pause
        self._window = window
        self._last: float | None = None
        # Whole microseconds, so that the running sums stay exact for ever.
        self._gaps: deque[int] = deque()
        self._sum = 0
        self._squares = 0

    def heard(self, now: float) -> None:
        if self._last is not None:
            if now <= self._last:
                return
            # One long outage must not blind the detector for a whole window. A gap counts as at most
            # the longest silence that would not have been suspected, which grows if such gaps recur.
            mean, deviation = self._fit()
            longest = self._tolerated_pause + mean + deviation * math.sqrt(2 * math.log(10) * self._threshold)
            self._add(round(min(now - self._last, longest) * _MICROSECONDS))
        self._last = now

    def phi(self, now: float) -> float:
        """A live peer would stay silent this long once in 10**phi times."""
        if self._last is None:
            return 0.0
        mean, deviation = self._fit()
        z = (now - self._last - self._tolerated_pause - mean) / deviation
        if z < 30:
            return abs(math.log10(math.erfc(z / math.sqrt(2)) / 2))
        # Further out erfc underflows, so take the logarithm of its asymptote.
        return (z * z / 2 + math.log(z * math.sqrt(math.tau))) / math.log(10)

    def suspects(self, now: float) -> bool:
        return self.phi(now) > self._threshold

    def reset(self, now: float) -> None:
        self._last = now
        self._gaps.clear()
        self._sum = self._squares = 0

    def _add(self, gap: int) -> None:
        self._gaps.append(gap)
        self._sum += gap
        self._squares += gap * gap
        if len(self._gaps) > self._window:
            oldest = self._gaps.popleft()
            self._sum -= oldest
            self._squares -= oldest * oldest

    def _fit(self) -> tuple[float, float]:
        count = len(self._gaps)
        if not count:
            return self._interval, self._min_deviation
        scale = count * _MICROSECONDS
        deviation = math.sqrt(count * self._squares - self._sum * self._sum) / scale
        return max(self._sum / scale, self._interval), max(deviation, self._min_deviation)


def _require_positive(**values: float) -> None:
    for name, value in values.items():
        if not 0 < value < math.inf:
            raise Invalid(f"{name} must be finite and above zero, got {value}")
