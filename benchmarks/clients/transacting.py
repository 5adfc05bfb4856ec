"""What a transaction is in the benchmarks. A load's records are transactions, each with its own value."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter

from benchmarks.clients.base import Stopwatch, Timing
from benchmarks.load import Load


def producers(load: Load) -> int:
    return int(load.settings["producers"])


def time_producers(commits: Sequence[Callable[[bytes], object]], load: Load) -> Timing:
    """A thread for each. Its function commits one transaction, which has the value in every partition."""
    values = list(load.values())

    def work(number: int) -> None:
        for value in values[number :: len(commits)]:
            sent_at = perf_counter()
            commits[number](value)
            watch.acknowledged(sent_at)

    with ThreadPoolExecutor(len(commits)) as pool:
        watch = Stopwatch()
        list(pool.map(work, range(len(commits))))
        return watch.stop()
