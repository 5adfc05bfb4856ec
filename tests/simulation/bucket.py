"""A store of objects that stands in for S3, and one server's way to it."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from random import Random

from plait.runtime.bucket import BucketError, Listed, MissingObject
from plait.runtime.seams import Buffer, T
from plait.storage.cold.downloads import PATIENCE_SECONDS
from tests.simulation.network import Network

NAME = "bucket"  # in the network's blocked directions
TIMEOUT_SECONDS = PATIENCE_SECONDS + 2
MAX_LATENESS_SECONDS = 4.0
KEYS_PER_PAGE = 7


class Objects:
    def __init__(self, network: Network, random: Random, seen: Counter[str]) -> None:
        self.data: dict[str, bytes] = {}
        self.latency_seconds = random.choice([0.001, 0.005, 0.02])
        self.refuses = False
        self.is_silent = False
        self.doubt_chance = 0.0  # that a call is held up, or its answer lost
        self.calls: Counter[str] = Counter()
        self.failures = 0  # calls that failed, or were slow enough for a reader to give up
        self._network = network
        self._random = random
        self._seen = seen

    def under(self, folder: str) -> dict[str, bytes]:
        return {key: data for key, data in self.data.items() if not folder or key.startswith(f"{folder}/")}

    async def call(self, source: str, verb: str, step: Callable[[], T]) -> T:
        """The step runs outside the caller's process, so it outlives a crash or a pause."""
        loop, network, random = asyncio.get_running_loop(), self._network, self._random
        answer = loop.create_future()
        mishap = random.choice(["late", "unanswered"]) if random.random() < self.doubt_chance else None
        self.calls[verb] += 1

        def arrive() -> None:
            if not (self.refuses or self.is_silent or (source, NAME) in network.blocked):
                result = step()
                if verb in ("write", "delete"):
                    self._seen["bucket write whose answer was lost"] += mishap == "unanswered"
                    self._seen["bucket write after its caller gave up"] += answer.done()
                if mishap != "unanswered":
                    loop.call_later(self._delay(), lambda: answer.done() or answer.set_result(result))

        def give_up() -> None:
            if not answer.done():
                self.failures += 1
                answer.set_exception(BucketError(f"cannot {verb} in the bucket: it did not answer"))

        lateness = random.uniform(0, MAX_LATENESS_SECONDS) if mishap == "late" else 0
        network.kernel.call_later(self._delay() + lateness, arrive)
        timer = loop.call_later(0.01 if mishap or self.refuses else TIMEOUT_SECONDS, give_up)
        slow = loop.call_later(PATIENCE_SECONDS / 2, lambda: setattr(self, "failures", self.failures + 1))
        try:
            return await answer
        finally:
            slow.cancel()
            timer.cancel()

    def _delay(self) -> float:
        return self._random.expovariate(1 / self.latency_seconds)


class BucketConnection:
    """Implements `Bucket`."""

    site = 0

    def __init__(self, objects: Objects, source: str, name: str = "s3://simulated") -> None:
        self._objects = objects
        self._source = source
        self._name = name

    def __str__(self) -> str:
        return self._name

    async def put(self, key: str, data: Buffer) -> None:
        whole = bytes(data)
        await self._call("write", lambda: self._objects.data.update({key: whole}))

    async def put_if_absent(self, key: str, data: Buffer) -> bool:
        def write() -> bool:
            absent = key not in self._objects.data
            self._objects.data.setdefault(key, bytes(data))
            return absent

        return await self._call("write", write)

    async def get(self, key: str, at: int = 0, size: int | None = None) -> bytes:
        data = await self._call("read", lambda: self._objects.data.get(key))
        if data is None:
            raise MissingObject(f"the bucket {self} has no object {key}")
        return data[at:][:size]

    async def list(self, folder: str = "") -> AsyncIterator[Listed]:
        """Each page is as of its own moment."""
        after = ""

        def page() -> list[Listed]:
            found = self._objects.under(folder).items()
            return sorted(Listed(key, len(data)) for key, data in found if key > after)[:KEYS_PER_PAGE]

        while True:
            listed = await self._call("list", page)
            for found in listed:
                yield found
            if len(listed) < KEYS_PER_PAGE:
                return
            after = listed[-1].key

    async def delete(self, keys: Sequence[str]) -> None:
        for key in keys:
            await self._call("delete", lambda key=key: self._objects.data.pop(key, None))

    async def tidy(self, folder: str) -> None:
        pass

    async def _call(self, verb: str, step: Callable[[], T]) -> T:
        return await self._objects.call(self._source, verb, step)
