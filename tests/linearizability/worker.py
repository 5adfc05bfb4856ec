"""A client process, which appends its calls to a file until SIGTERM.

python -m tests.linearizability.worker FILE SERVERS reader|writer PACE
"""

import asyncio
import signal
import sys
from pathlib import Path
from random import Random
from time import monotonic

from msgspec import json

import plait
from tests.linearizability.available import AvailableWorkload
from tests.linearizability.history import Recorder
from tests.linearizability.workloads import Action, Workload

ERA_SECONDS = 5
LAG_SECONDS = 0.5
LEASE_SECONDS = 1.5
CALLS_PER_SECOND = 15  # of each task


async def work(path: Path, servers: str, pace: float, *, only_reads: bool) -> None:
    random, stop = Random(), asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)

    async def keep_trying(actions: list[Action]) -> None:
        while not stop.is_set():
            await workload.attempt(actions)
            await asyncio.sleep(random.expovariate(CALLS_PER_SECOND * pace))

    # Not awaited, since that would fail while every server is down.
    log = plait.aconnect(servers, timeout=random.choice([1, 3]), lease=LEASE_SECONDS)
    with path.open("ab", buffering=0) as file:
        recorder = Recorder(random, monotonic, lambda call: file.write(b"\n" + json.encode(call)))
        workload = Workload(log, recorder, random, ERA_SECONDS, LAG_SECONDS)
        tasks = workload.tasks(only_reads=only_reads)
        if not only_reads:
            tasks.append(AvailableWorkload(log, recorder, random).actions())
        async with asyncio.TaskGroup() as group:
            watching = group.create_task(workload.watch())
            await asyncio.gather(*map(keep_trying, tasks))
            watching.cancel()
    await log.close()


if __name__ == "__main__":
    asyncio.run(work(Path(sys.argv[1]), sys.argv[2], float(sys.argv[4]), only_reads=sys.argv[3] == "reader"))
