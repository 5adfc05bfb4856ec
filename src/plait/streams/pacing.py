"""Sets the limit on an epoch's rows: high enough to spread its fixed costs, and no higher."""

import math

FIRST_EPOCH_ROWS, MAX_EPOCH_ROWS = 64, 1 << 18
MAX_GROWTH, MAX_SHRINKING = 32, 8
# Below this, the engine's own cost is mostly fixed, so only slow code of the user's is a reason to shrink.
SMALL_EPOCH_ROWS = 1 << 14
# An epoch should work for about this long, or for this many times its fixed cost.
EPOCH_SECONDS, WORK_PER_FIXED_COST = 0.4, 4


class Pace:
    def __init__(self, max_rows: int = FIRST_EPOCH_ROWS) -> None:
        self.max_rows = max_rows
        self._last: tuple[int, float] | None = None  # the limit of the last full epoch, and its work
        self._fixed_seconds = 0.0  # of work: a large state is slow to search, for however few rows

    def learn(self, worked: float, user_seconds: float, commit_seconds: float) -> None:
        """From an epoch that the limit cut short."""
        this = (self.max_rows, worked)
        (few, short), (many, long) = sorted([self._last or this, this])
        if many >= 2 * few:
            self._fixed_seconds = min(max(short - (long - short) * few / (many - few), 0), short, long)
        self._last = this
        wanted = max(WORK_PER_FIXED_COST * max(commit_seconds, self._fixed_seconds), EPOCH_SECONDS)
        room = wanted / max(worked if self.max_rows > SMALL_EPOCH_ROWS else user_seconds, 1e-6)
        if room > 1 or room < 1 / 2:
            growth = min(max(room, 1 / MAX_SHRINKING), MAX_GROWTH)
            self.max_rows = min(math.ceil(self.max_rows * growth), MAX_EPOCH_ROWS)

    def shrink(self) -> None:
        self.max_rows = max(self.max_rows // MAX_SHRINKING, 1)
