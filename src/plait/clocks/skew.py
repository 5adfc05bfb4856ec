"""How far a peer's wall clock is from ours, judged from round trips."""

from collections import deque

from plait.errors import Invalid

ROUNDING_MS = 1  # both wall clocks are read in whole milliseconds


class SkewEstimator:
    """Trusts the quickest of the last `window` round trips, which leaves the least room for error."""

    def __init__(self, window: int = 32) -> None:
        if window < 1:
            raise Invalid(f"window must be at least 1, got {window}")
        self._samples: deque[tuple[float, float]] = deque(maxlen=window)

    def sample(self, sent_wall_ms: float, remote_wall_ms: float, round_trip_seconds: float) -> None:
        """Note our wall clock at a request, the peer's in its reply, and the monotonic time between."""
        if not round_trip_seconds >= 0:
            raise Invalid(f"a round trip cannot be negative, got {round_trip_seconds}")
        half_ms = round_trip_seconds * 500
        skew, uncertainty = remote_wall_ms - sent_wall_ms - half_ms, half_ms + ROUNDING_MS
        if (best := self.estimate()) and abs(skew - best[0]) > uncertainty + best[1]:
            self._samples.clear()  # both cannot be true, so one of the clocks has jumped
        self._samples.append((skew, uncertainty))

    def estimate(self) -> tuple[float, float] | None:
        """(skew_ms, uncertainty_ms), or None without samples. Positive skew: the peer is ahead."""
        return min(reversed(self._samples), key=lambda sample: sample[1], default=None)
