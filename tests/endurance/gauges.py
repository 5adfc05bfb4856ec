"""Samples what must not grow for ever, and judges whether it has levelled off."""

import asyncio
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from statistics import median
from time import monotonic
from typing import TextIO

import psutil

import plait
from tests.cluster.nemesis.stage import Stage

SAMPLE_SECONDS = 3
PARTS = 6  # of a run
GROWTH = 1.1
# What each may grow by besides. Finalized shards have no bound while their records are kept.
SLACK = {"memory in MiB": 2, "file handles": 5, "size in KiB": 512, "open shards": 3}


class Gauges:
    def __init__(self, stage: Stage, output: TextIO) -> None:
        self._stage = stage
        self._output = output
        self._series: dict[tuple[str, str], list[float]] = defaultdict(list)  # by owner and quantity

    async def sample(self) -> None:
        """Until it is cancelled."""
        cluster = self._stage.cluster
        while True:
            for server in cluster.servers:
                if server.pid:
                    with suppress(psutil.Error):
                        process = psutil.Process(server.pid)
                        self._note(server.host, "memory in MiB", process.memory_info().rss / 2**20)
                        self._note(server.host, "file handles", process.num_fds())
            for member in cluster.etcd:
                with suppress(OSError, HTTPException, KeyError):
                    self._note("etcd", "size in KiB", await asyncio.to_thread(_size, member.address) / 1024)
            with suppress(plait.Unavailable):
                states = [shard.state for shard in await self._stage.admin.shards()]
                self._note("cluster", "open shards", states.count("open"))
                self._note("cluster", "finalized shards", states.count("finalized"))
            await asyncio.sleep(SAMPLE_SECONDS)

    def violations(self) -> Iterator[str]:
        """It prints the median of each part of the run."""
        for (owner, quantity), samples in sorted(self._series.items()):
            row = " ".join(f"{level:6.0f}" for level in levels(samples))
            print(f"{owner:8} {quantity:17} {row}")
            if quantity in SLACK and not has_levelled_off(samples, SLACK[quantity]):
                yield f"{owner}'s {quantity} did not level off: {row}"
        yield from (f"no sample of {name}" for name in SLACK.keys() - {name for _, name in self._series})

    def _note(self, owner: str, quantity: str, value: float) -> None:
        self._series[owner, quantity].append(value)
        print(f"{monotonic():.0f},{owner},{quantity},{value:.1f}", file=self._output, flush=True)


def levels(samples: Sequence[float]) -> list[float]:
    parts = (samples[n * len(samples) // PARTS : (n + 1) * len(samples) // PARTS] for n in range(PARTS))
    return [median(part) for part in parts if part]


def has_levelled_off(samples: Sequence[float], slack: float) -> bool:
    """The last part must not be much above all those of the first two thirds."""
    found = levels(samples)
    return len(found) == PARTS and found[-1] <= GROWTH * max(found[: PARTS * 2 // 3]) + slack


def _size(url: str) -> int:
    with closing(HTTPConnection(url.removeprefix("http://"), timeout=1)) as connection:
        connection.request("POST", "/v3/maintenance/status", "{}")
        return int(json.load(connection.getresponse())["dbSizeInUse"])
