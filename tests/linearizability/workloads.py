"""What a client does to objects, each call recorded. The simulation and real processes run the same code."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import aclosing, suppress
from random import Random

from msgspec import json

from plait.client.aio import AsyncLog
from plait.errors import Conflict, LockLost, OutcomeUnknown, Unavailable
from tests.linearizability.history import Call, Recorder

LEDGER = "transfers"  # a topic
ACCOUNTS = range(4)
REGISTERS = ("counter", "reference", "map", "set")
LAST_KEY = "last"
GLANCE_SECONDS = 0.02  # how often a holder looks at `lost`
PAUSE_SECONDS = 0.07  # a glance that comes this late shows that its process was held up

Action = Callable[[], Awaitable[object]]


class Workload:
    """Registers are new in each era, since every call in doubt doubles the checker's search of one."""

    def __init__(
        self, log: AsyncLog, recorder: Recorder, random: Random, era_seconds: float, lag_seconds: float = 0
    ) -> None:
        """`lag_seconds` is how late a busy machine may set `lost`."""
        self._log = log
        self._record = recorder
        self._random = random
        self._era_ns = round(era_seconds * 1e9)
        self._lag_ns = round(lag_seconds * 1e9)
        self._seen: dict[str, int] = {}  # by register
        self._old_fence = 0
        self._map = log.map("map")
        self._queue = log.queue("queue", max_deliveries=3)

    def tasks(self, *, only_reads: bool) -> list[list[Action]]:
        """For each task, the actions to choose from.

        A client that only reads stays with a deposed server, which a failed write would make it leave.
        """
        if only_reads:
            return [[self.read], [self.read, self.read_guarded, self.audit]]
        return [
            *[[self.read, self.write, self.swap, self.add_or_delete]] * 2,
            [self.hold, self.hold, self.write_with_old_fence, self.read_guarded],
            [self.put, self.take],
            [self.transfer, self.transfer, self.audit],
        ]

    async def attempt(self, actions: list[Action]) -> str | None:
        """One of them, now and then cancelled. Returns the name of any error that a fault may cause."""
        random = self._random
        try:
            async with asyncio.timeout(random.expovariate(100) if random.random() < 0.05 else None):
                await random.choice(actions)()
        except (TimeoutError, Conflict, LockLost, Unavailable, OutcomeUnknown) as error:
            return "Unavailable" if isinstance(error, Unavailable) else type(error).__name__
        return None

    # Counters, references, maps and sets

    async def read(self, name: str | None = None) -> None:
        name = name or self._register(eras_ago=self._random.choice([0, 0, 0, 1]))
        kind, log = name.split()[0], self._log
        with self._record.calling("register", name, "read") as call:
            if kind == "map":
                value = await self._map.get(name)
            elif kind == "set":
                value = await log.set("set").contains(name)
            else:
                value = await getattr(log, kind)(name).get()
            call.result = [self._saw(name, int(value or 0))]

    async def write(self) -> None:
        name, value = self._register(["reference", "map"]), self._record.unique()
        with self._record.calling("register", name, "write", value):
            await (self._map.put(name, value) if "map" in name else self._log.reference(name).set(value))
        self._saw(name, value)

    async def swap(self) -> None:
        name = self._register()
        kind, old, new = name.split()[0], self._seen.get(name, 0), self._record.unique()
        old, new = (0, 1) if kind == "set" else (old, new)
        with self._record.calling("register", name, "swap", old, new) as call:
            if kind == "map":
                swapped = await self._map.compare_and_set(name, old or None, new)
            elif kind == "set":
                swapped = await self._log.set("set").add(name)
            elif kind == "counter":
                swapped = await self._log.counter(name).compare_and_set(old, new)
            else:
                swapped = await self._log.reference(name).compare_and_set(old or None, new)
            call.result = [swapped]
        self._saw(name, new if swapped else old)

    async def add_or_delete(self) -> None:
        name = self._register(["counter", "counter", "counter", "map", "set"])
        if "counter" in name:
            amount = self._random.randint(1, 1 << 30)
            with self._record.calling("register", name, "add", amount) as call:
                call.result = [self._saw(name, await self._log.counter(name).add(amount))]
        else:
            with self._record.calling("register", name, "delete") as call:
                delete = self._map.delete if "map" in name else self._log.set("set").discard
                call.result = [await delete(name)]

    async def watch(self) -> None:
        """From the map's first change, until `conclude` makes its last."""
        watcher, number = str(self._record.unique()), 0
        async with aclosing(self._map.watch(0)) as changes:
            async for change in changes:
                self._record.note("watch", watcher, change.key, number, change.position, change.value or 0)
                number += 1
                if change.key == LAST_KEY:
                    return

    def _register(self, kinds: Iterable[str] = REGISTERS, eras_ago: int = 0) -> str:
        return f"{self._random.choice(list(kinds))} {self._record.now() // self._era_ns - eras_ago}"

    def _saw(self, name: str, value: int) -> int:
        self._seen[name] = value
        return value

    # The lock

    async def hold(self, timeout: float | None = None) -> None:
        """Its release is recorded as coming at any time after the holder last had reason to feel safe."""
        record, random = self._record, self._random
        acquire = record.begin("lock", "lock", "acquire")
        async with self._log.lock("lock").hold(timeout or random.choice([0, 0.3, 3])) as held:
            release = record.begin("lock", "lock", "release", held.fence)
            release.began = acquire.began
            record.save(release)
            record.finish(acquire, held.fence)
            glancing = asyncio.create_task(self._glance(held.lost, release))
            try:
                await self._write_guarded(held.fence)
                await asyncio.sleep(random.choice([0, 0, 0.05, 0.05, 2]) * random.random())
                await self._write_guarded(held.fence)
            finally:
                glancing.cancel()
                self._old_fence = held.fence

    async def write_with_old_fence(self) -> None:
        await self._write_guarded(self._old_fence)

    async def read_guarded(self) -> None:
        with self._record.calling("lock", "lock", "read") as call:
            call.result = [await self._log.map("guarded").get("key", 0)]

    async def _glance(self, lost: asyncio.Event, release: Call) -> None:
        record = self._record
        before = now = record.now()
        while now - before < PAUSE_SECONDS * 1e9 and not lost.is_set():
            release.began = max(release.began, before - self._lag_ns)
            record.save(release)
            await asyncio.sleep(GLANCE_SECONDS)
            before, now = now, record.now()

    async def _write_guarded(self, fence: int) -> None:
        if not fence:
            return
        value = self._record.unique()
        with self._record.calling("lock", "lock", "write", fence, value) as call:
            try:
                if self._random.random() < 0.7:
                    await self._log.map("guarded").put("key", value, fence=fence)
                else:
                    await self._log.atomically(lambda tx: tx.map("guarded").put("key", value), fence=fence)
                call.result = [True]
            except LockLost:
                call.result = [False]

    # The queue

    async def put(self) -> None:
        with self._record.calling("queue", "queue", "put", item := self._record.unique()):
            await self._queue.put(item)

    async def take(self) -> None:
        """It acknowledges most items, and fails at the others."""
        record, random = self._record, self._random
        with suppress(InterruptedError):
            async with (taking := self._queue.take(random.choice([0, 0.3]))) as item:
                record.note("queue", "queue", "delivery", item, taking.deliveries)
                await asyncio.sleep(random.choice([0, 0, 0, 0.5]) * random.random())
                if random.random() < 0.3:
                    raise InterruptedError
                record.save(call := record.begin("queue", "queue", "acknowledge", item, taking.deliveries))
            record.finish(call)

    # The bank. Its accounts are two keys of a map and two counters, and begin at 0.

    async def transfer(self) -> None:
        source, target = self._random.sample(ACCOUNTS, 2)
        amount = self._random.randint(1, 1 << 20)

        async def move(tx) -> None:
            before = [await _balance(tx, source), await _balance(tx, target)]
            await _set_balance(tx, source, before[0] - amount)
            await _set_balance(tx, target, before[1] + amount)
            for partition in (0, 1):
                tx.append(LEDGER, json.encode([call.id, *before]), partition=partition)

        with self._record.calling("bank", "bank", "transfer", source, target, amount) as call:
            await self._log.atomically(move)

    async def audit(self) -> None:
        async def look(tx) -> list[int]:
            return [await _balance(tx, account) for account in ACCOUNTS]

        with self._record.calling("bank", "bank", "audit") as call:
            call.result = await self._log.atomically(look)

    # Once the faults have healed and the other clients have ended

    async def conclude(self, calls: Iterable[Call]) -> None:
        """Use the lock again, and read all that is left."""
        record = self._record
        await self.hold(timeout=60)
        await self.read_guarded()
        await asyncio.gather(*map(self.read, sorted({c.subject for c in calls if c.model == "register"})))
        await self.audit()
        async for entry in self._log.read(LEDGER):
            record.note("ledger", str(entry.partition), "entry", *json.decode(entry.value))
        await self._map.put(LAST_KEY, 1)
        await self.watch()
        for queue in (self._queue, self._queue.dead_letters):
            while await queue.size():
                with suppress(TimeoutError):  # a dead client's lease has yet to end
                    async with queue.take(0.5) as item:
                        record.note("queue", "queue", "left", item)


async def _balance(tx, account: int) -> int:
    return await (tx.map("accounts").get(account, 0) if account % 2 else tx.counter(f"a{account}").get())


async def _set_balance(tx, account: int, to: int) -> None:
    await (tx.map("accounts").put(account, to) if account % 2 else tx.counter(f"a{account}").set(to))
