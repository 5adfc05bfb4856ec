"""What a server has counted since it started. Rates come from the difference between two readings."""

from msgspec import Struct

from plait.wire.messages import Request

# 0.1 ms to 13 s, each twice the last.
BOUNDS_SECONDS = tuple(0.0001 * 2**n for n in range(18))


class Counts(Struct):
    """`records` and `bytes` are of acknowledged appends, and `refusals` counts batches by their error.

    `durations` has how many append requests took up to each of BOUNDS_SECONDS and more than the one before,
    and last how many took longer. `append_seconds` is their sum.
    """

    durations: list[int]
    append_seconds: float = 0.0
    records: int = 0
    bytes: int = 0
    refusals: dict[str, int] = {}
    connections: int = 0
    received_bytes: int = 0
    sent_bytes: int = 0
    uptime_seconds: float = 0.0
    ready: bool = False


class GetCounts(Request[Counts]):
    """Answered at once, whatever state the cluster is in."""
