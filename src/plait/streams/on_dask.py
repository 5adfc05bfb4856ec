"""Runs workers as long tasks on a Dask cluster, whose machines must have Plait and the job's imports."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from msgspec import msgpack

from plait import Invalid, Unavailable
from plait.streams.launching import Handle, Launch, work

try:
    import distributed
except ImportError:
    raise Invalid("--dask needs the dask extra: pip install 'plait[dask]'") from None

CONNECT_SECONDS = 10


class _Task:
    """It ends when its future is given up, as happens when the launcher dies."""

    def __init__(self, future: Any) -> None:
        self._future = future

    def ended(self) -> tuple[str, bool] | None:
        if not self._future.done():
            return None
        if self._future.status == "error":
            return f"failed on Dask: {self._future.exception()!r}", True
        return "ended", False

    def stop(self) -> None:
        self._future.cancel()

    close = stop


@contextmanager
def starter(address: str) -> Iterator[Callable[[Launch], Handle]]:
    try:
        client = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise Unavailable(f"there is no Dask scheduler at {address}: {error}") from None
    placed: list[tuple[str, Any]] = []

    def start(launch: Launch) -> Handle:
        """On the Dask worker that has the fewest of ours."""
        placed[:] = [(where, future) for where, future in placed if not future.done()]
        taken, key = [where for where, _ in placed], f"plait-{launch.orders.id}"
        where = min(sorted(client.nthreads()), key=taken.count, default="")
        preferred = {"workers": [where], "allow_other_workers": True} if where else {}
        placed.append((where, future := client.submit(_work, msgpack.encode(launch), key=key, **preferred)))
        return _Task(future)

    with client:
        yield start


def _work(data: bytes) -> None:
    worker = distributed.get_worker()
    tasks, key = worker.state.tasks, worker.get_current_task()
    distributed.secede()  # so that it takes none of the worker's threads
    work(data, lambda: key not in tasks or tasks[key].state not in ("executing", "long-running"))
