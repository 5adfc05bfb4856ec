"""A namespace's calls. Renewals of leases are not logged: a timer only decides when to log an expiry."""

import asyncio
import heapq
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, TypeVar

from plait.errors import Error, Invalid, LockLost, NotFound, Trimmed
from plait.log.log import Log
from plait.log.state import Topic
from plait.log.watchers import Watchers
from plait.machines.host import Cargo
from plait.machines.objects.followers import UNHEARD_OF, Awaited, Progress, matches
from plait.machines.objects.machine import GRANT_BYTES, Command, Expire, Objects
from plait.machines.objects.table import Change
from plait.machines.service import Service
from plait.machines.uptime import Uptime
from plait.runtime.seams import Runtime
from plait.wire import objects as o
from plait.wire.messages import Failure, Once

WAIT_SECONDS = 1.0  # of a call that waits; its client then asks again, and so learns of any move
PROMISE_SECONDS = 0.5
REPLY_BYTES = 2 << 20
OBJECTS_PER_PAGE = 5000

T = TypeVar("T")


class ObjectService(Service):
    CALLS = o.ObjectCall

    def __init__(self, log: Log, runtime: Runtime, topic: Topic) -> None:
        self.machine = Objects(topic.number)
        super().__init__(log, runtime, topic, self.machine, Command)
        self._space = self.machine.space
        self._watchers = Watchers()
        self._expiry = asyncio.Lock()
        self._promised: dict[str, list[float]] = {}  # by queue: when writers were told of room
        self._uptime = Uptime()
        self._renewed: dict[int, float] = {}  # by lease
        self._expiring: set[int] = set()
        self._progress: dict[tuple[str, int], Progress] = {}  # of followers, by map and fence
        self.host.applied = self._applied

    async def answer(self, call: o.ObjectCall[Any], once: Once | None) -> object:
        space, host = self._space, self.host
        if isinstance(call, o.Submit):
            return await self._submit(call, once)
        await host.fresh()
        if space.leases.all and space.leases.predate(host.log.state.restored_ms):
            await host.submit(Expire([]))  # any command ends them
        if not isinstance(call, o.Renew | o.Listen):
            await self._expire_keys()
        match call:
            case o.Query():
                return self._read(call.ops)
            case o.Renew():
                space.leases.get(call.lease)
                if call.lease in self._expiring:
                    raise LockLost("the client's lease has expired")
                self._renewed[call.lease] = self._uptime.seconds()
                return None
            case o.Listen():
                return await self._wait(
                    call.lease, lambda: space.leases.get(call.lease).grants(call.after, GRANT_BYTES)
                )
            case o.Await():
                return await self._wait(call.name, lambda: self._is_open(call))
            case o.Watch():
                return await self._watch(call)
            case o.AwaitFollowers():
                return await self._await_followers(call)
            case o.Inspect():
                if call.name is not None and call.name not in space.objects:
                    raise NotFound(f"there is no consistent object {call.name!r}")
                later = (name for name in space.objects if name > call.after)
                names = [call.name] if call.name else heapq.nsmallest(OBJECTS_PER_PAGE, later)
                return [space.describe(space.objects[name]) for name in names]
        raise Invalid(f"this server does not serve {type(call).__name__}")

    async def decide(self, call: o.ObjectCall[Any], once: Once | None, cargo: Cargo) -> object:
        if isinstance(call, o.Submit) and call.transaction:
            return await self._submit(call, once, cargo)
        return await super().decide(call, once, cargo)

    async def _submit(
        self, call: o.Submit, once: Once | None, cargo: Cargo | None = None
    ) -> o.Results | None:
        await self._expire_keys()
        if call.transaction:
            await self.host.log.order.reach(call.transaction.cut)
        results: o.Results | None = await self.host.submit(call, once, call.transaction, cargo)
        if call.transaction is None:
            for op in call.ops if self._promised else ():
                if isinstance(op, o.Enqueue) and (promised := self._promised.get(op.name)):
                    promised.pop(0)
                    self._watchers.wake([op.name])
        elif results:
            with suppress(Error):  # the verdict stands, and the judge goes on until it is in a cut
                await self.judge.settle(call.transaction)
        return results

    def claimed(self, lease: int, numbers: Iterable[int] | None = None) -> set[str]:
        """The objects that a lease holds or waits for: by these claims, or else by any."""
        claims = found.claims if (found := self._space.leases.all.get(lease)) else {}
        return {claims[number].name for number in (claims if numbers is None else numbers)}

    async def keep_time(self) -> None:
        leases = self._space.leases.all
        while True:
            await self._uptime.tick()
            if self.host.loaded:
                now = self._uptime.seconds()
                self._promised = {
                    name: times
                    for name, times in self._promised.items()
                    if times and now - times[0] < PROMISE_SECONDS
                }
                self._renewed = {lease: self._renewed.get(lease, now) for lease in leases}
                self._progress = {
                    k: p for k, p in self._progress.items() if k[1] in self._space.leases.fences
                }
                self._expiring = {
                    lease for lease, at in self._renewed.items() if (now - at) * 1000 > leases[lease].ms
                }
                if self._expiring or self._space.tables.has_due(self.host.runtime.now_ms()):
                    self.host.tell(Expire(sorted(self._expiring)))

    async def _expire_keys(self) -> None:
        """Time reaches the machine only as a command, so that a key which one read misses stays gone."""
        now_ms = self.host.runtime.now_ms()
        while self._space.tables.has_due(now_ms):
            async with self._expiry:
                if self._space.tables.has_due(now_ms):
                    await self.host.submit(Expire([]))
            now_ms = min(now_ms, self.host.runtime.now_ms())

    def _read(self, ops: list[o.Read | o.ReadIf]) -> o.Results:
        reply, room = o.Results([], {}, []), REPLY_BYTES
        for op in ops:
            try:
                result = self._space.read(op)
            except Error as refusal:
                result, reply.failures[len(reply.results)] = None, Failure.of(refusal)
            reply.results.append(result)
            if (room := room - _size(result)) <= 0:
                break
        return reply

    def _is_open(self, call: o.Await) -> bool:
        found = self._space.find(call.name, call.kind)
        if call.kind == "latch":
            return found is not None and not found.remaining
        if found is None or found.capacity is None:
            return True
        if found.size + len(self._promised.get(call.name, ())) >= found.capacity:
            return False
        self._promised.setdefault(call.name, []).append(
            self._uptime.seconds()
        )  # so that only one is woken for it
        return True

    async def _watch(self, call: o.Watch) -> o.Changes:
        space, start = self._space, call.start

        def wanted() -> list[Change]:
            nonlocal start
            while page := self._changes(call, start):
                start = page[-1][0] + 1
                if some := [change for change in page if matches(change[1], call.prefixes)]:
                    return some
            return []

        if call.follower is not None:
            space.leases.check_fence(call.follower)
        changes = wanted()
        if call.follower is not None:
            self._progress[call.name, call.follower] = Progress(call.start, call.prefixes)
            self._watchers.wake([call.name + o.FOLLOWERS_SUFFIX])
        if call.wait and not changes:
            changes = await self._wait(call.name, wanted)
        more = bool(changes) and space.find(call.name, call.kind).changes[-1][0] >= start
        return o.Changes(changes, start if more else space.tables.position, more)

    async def _await_followers(self, call: o.AwaitFollowers) -> bool:
        space, name = self._space, call.name + o.FOLLOWERS_SUFFIX
        table, followers = space.find(call.name, "map"), space.find(name, "semaphore")
        if table is None or followers is None:
            return True
        awaited, behind = Awaited(table, call.keys), [claim.fence for claim in followers.holders.values()]

        def all_done() -> bool:
            while behind and (
                behind[-1] not in space.leases.fences
                or awaited.is_met_by(self._progress.get((call.name, behind[-1]), UNHEARD_OF))
            ):
                behind.pop()
            return not behind

        return await self._wait(name, all_done)

    def _changes(self, call: o.Watch, start: int) -> list[Change]:
        table, position = self._space.find(call.name, call.kind), self._space.tables.position
        if start > position:
            raise Invalid(f"position {start} has not been given yet; the next is {position}")
        if start < (kept := table.changes_from if table else self._space.deleted_at(call.name)):
            why = "it was deleted, or " if kept == self._space.deleted_at(call.name) else ""
            raise Trimmed(
                f"{call.name!r} has no changes before position {kept}: {why}they are no longer kept",
                kept,
            )
        return table.changes_since(start) if table else []

    async def _wait(self, subject: str | int, outcome: Callable[[], T]) -> T:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + WAIT_SECONDS
        while not (found := outcome()) and (seconds := deadline - loop.time()) > 0:
            await self._watchers.wait((subject,), seconds)
        return found

    def _applied(self) -> None:
        machine, tables = self.machine, self._space.tables
        if machine.news or tables.changed:
            self._watchers.wake([*machine.news, *tables.changed])
            machine.news, tables.changed = {}, {}


def _size(result: object) -> int:
    if isinstance(result, bytes):
        return len(result) + 5
    return sum(map(_size, result)) if isinstance(result, (list, tuple)) else 9
