"""A linearizable store that stands in for etcd, and one server's way to it."""

import asyncio
from collections import Counter
from collections.abc import Callable, Mapping
from random import Random

from plait.errors import Unavailable
from plait.runtime.seams import T
from tests.simulation.network import Network

NAME = "etcd"  # in the network's blocked directions
CALL_SECONDS = 1.0
MAX_LATENESS_SECONDS = 4.0


class Etcd:
    def __init__(self, network: Network, random: Random, seen: Counter[str]) -> None:
        self.data: dict[bytes, bytes] = {}
        self.revisions = 0  # since the last compaction
        self.latency_seconds = random.choice([0.0005, 0.002, 0.01])
        self.has_quorum = True
        self.is_full = False  # it refuses swaps, and nothing else
        self.doubt_chance = 0.0  # that a call is held up, or its answer lost
        self.replaced = False  # it has been wiped or restored
        self._network = network
        self._random = random
        self._seen = seen

    def replace(self, backup: Mapping[bytes, bytes]) -> None:
        self.data, self.replaced = dict(backup), True

    async def call(self, source: str, step: Callable[[], T]) -> T:
        """The step runs outside the caller's process, so it outlives a crash or a pause."""
        loop, network, random = asyncio.get_running_loop(), self._network, self._random
        answer = loop.create_future()
        mishap = random.choice(["late", "unanswered"]) if random.random() < self.doubt_chance else None

        def arrive() -> None:
            if self.has_quorum and (source, NAME) not in network.blocked:
                revisions, result = self.revisions, step()
                lost = mishap == "unanswered" or (NAME, source) in network.blocked
                if self.revisions > revisions:
                    self._seen["etcd write whose answer was lost"] += lost
                    self._seen["etcd write after its caller gave up"] += answer.done()
                if not lost:
                    loop.call_later(self._delay(), lambda: answer.done() or answer.set_result(result))

        def give_up() -> None:
            if not answer.done():
                cause = "no etcd endpoint is reachable" if self.has_quorum else "etcd has no quorum"
                answer.set_exception(Unavailable(cause, "consensus"))

        lateness = random.uniform(0, MAX_LATENESS_SECONDS) if mishap == "late" else 0
        network.kernel.call_later(self._delay() + lateness, arrive)
        troubled = mishap or not self.has_quorum  # then a refusal may come at once
        timer = loop.call_later(random.choice([0.01, CALL_SECONDS]) if troubled else CALL_SECONDS, give_up)
        try:
            return await answer
        finally:
            timer.cancel()

    def _delay(self) -> float:
        return self._random.expovariate(1 / self.latency_seconds)


class EtcdConnection:
    """Implements `KeyValues`."""

    def __init__(self, etcd: Etcd, source: str) -> None:
        self._etcd = etcd
        self._source = source

    async def range(self, start: bytes, end: bytes | None, limit: int) -> list[tuple[bytes, bytes]]:
        def read() -> list[tuple[bytes, bytes]]:
            return [(key, self._etcd.data[key]) for key in self._keys(start, end)[:limit]]

        return await self._etcd.call(self._source, read)

    async def swap(self, key: bytes, expected: bytes | None, puts: Mapping[bytes, bytes]) -> bool:
        def write() -> bool:
            if holds := self._holds(key, expected):
                self._etcd.data.update(puts)
                self._etcd.revisions += 1
            return holds

        if self._etcd.is_full:
            await self._etcd.call(self._source, lambda: None)
            raise Unavailable("etcd is out of space", "consensus")
        return await self._etcd.call(self._source, write)

    async def delete(self, start: bytes, end: bytes) -> None:
        def write() -> None:
            for key in self._keys(start, end):
                del self._etcd.data[key]
            self._etcd.revisions += 1

        await self._etcd.call(self._source, write)

    async def compact(self) -> None:
        await self._etcd.call(self._source, lambda: setattr(self._etcd, "revisions", 0))

    async def close(self) -> None:
        pass

    def _holds(self, key: bytes, expected: bytes | None) -> bool:
        return self._etcd.data.get(key) == expected

    def _keys(self, start: bytes, end: bytes | None) -> list[bytes]:
        return sorted(key for key in self._etcd.data if start <= key and (end is None or key < end))
