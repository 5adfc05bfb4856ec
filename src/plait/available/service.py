"""A server's available objects: serves clients' calls, and wires the parts together."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

from plait.available import flakes, reads, writes
from plait.available import messages as m
from plait.available.causality import Context, Delta, server_name, server_of, time_of
from plait.available.draft import Draft
from plait.available.exchange import Exchange
from plait.available.files import Files
from plait.available.replica import Replica
from plait.available.store import Store
from plait.available.upkeep import Upkeep
from plait.clocks.vector import VectorTime
from plait.errors import Corrupt, Error, Invalid, NotNow, TooLarge, Unavailable
from plait.log.order import Order
from plait.log.state import State
from plait.runtime.seams import Disk, Runtime
from plait.storage.blocks import NewerFormat
from plait.storage.limits import Limits
from plait.storage.sidecar import PREFIX
from plait.wire.messages import Call, Failure

CATCH_UP_SECONDS = 0.25  # for a client that comes from a server which was further on
LEAVE_SECONDS = 2.0
LEAVE_CHECK_SECONDS = 0.01
HAND_OVER_ROUNDS = 3
REPLY_BYTES = 2 << 20  # and one more result

logger = logging.getLogger("plait")

Outcome = m.Result | Error | None  # None, if it is still to be read
_WRITES = (m.Add, m.Insert, m.Put, m.Remove, m.TakeIds)


async def open_store(runtime: Runtime, disk: Disk, limits: Limits, token: int) -> Store:
    replica = Replica()
    files = Files(runtime, disk, replica, limits)
    try:
        await files.load()
    except NewerFormat:
        raise
    except Corrupt as damage:
        raise Corrupt(
            f"among the files {PREFIX}*, {damage}; move them away to start without this server's copy of the"
            " available objects, which a cluster's other servers then send again"
        ) from None
    return Store(runtime, token, files, replica)


class Available:
    def __init__(self, store: Store, state: State, order: Order, runtime: Runtime, *, alone: bool) -> None:
        self._store = store
        self._replica = store.replica
        self._state = state
        self._order = order
        self._runtime = runtime
        self._alone = alone
        self._leaving = False
        self._flakes = flakes.Flakes()
        self.exchange = Exchange(store, state, order, runtime)
        self._upkeep = Upkeep(store, self.exchange, self._has_joined)

    # Its life

    async def run(self) -> None:
        """Until it is cancelled. If it raises, nothing more may be served."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._store.run())
            tasks.create_task(self._upkeep.run())
            if not self._alone:
                tasks.create_task(self.exchange.run())

    async def stop(self) -> None:
        """Turn writers away, and give another server a moment to fetch the last writes."""
        self._leaving = True
        with suppress(NotNow):  # the disk is full
            await self._store.commit(lambda draft: None)
        loop, seen = asyncio.get_running_loop(), self._replica.seen
        deadline = loop.time() + LEAVE_SECONDS
        while self.exchange.side() > 1 and not self.exchange.taken.includes(seen) and loop.time() < deadline:
            await asyncio.sleep(LEAVE_CHECK_SECONDS)

    async def hand_over(self, ask: Callable[[str, Call[Any]], Awaitable[Any]]) -> None:
        """If this server has been removed, give its writes to another before it ends."""
        self._leaving = True
        me = self._state.servers.get(self._state.me)
        if not (me and me.role == "removed" and self._replica.seen.time.counts):
            return
        trouble = None
        for server in sorted(self._state.members(), key=lambda server: not server.up) * HAND_OVER_ROUNDS:
            try:
                await self.exchange.push(partial(ask, server.address))
                return
            except Unavailable as error:
                trouble = error
        logger.error(
            "this server may have writes to available objects that no other has (%s);"
            " start it once more to hand them over, before its directory is emptied",
            trouble,
        )

    # Clients' calls

    async def everything(self) -> Delta:
        await self._store.readable()
        return self._replica.delta(Context())

    async def write(self, operations: list[m.Operation]) -> list[Outcome]:
        """The first half of a call."""
        if sum(map(m.weight, operations)) > m.MAX_KEYS_PER_CALL:
            raise TooLarge(f"a call may touch {m.MAX_KEYS_PER_CALL} keys at most")
        if not self._alone and self._state.me not in self._state.servers:
            return [NotNow("this server has not joined its cluster yet", "consensus")] * len(operations)
        if not self._alone:
            await self.exchange.begin()
        needs = [op.needs for op in operations if isinstance(op, m.Get | m.Scan | m.Remove)]
        if needs and not await self._store.until(lambda: all(map(self._reaches, needs)), CATCH_UP_SECONDS):
            self._upkeep.doubted = True
        if not any(isinstance(operation, _WRITES) for operation in operations):
            return [None] * len(operations)
        try:
            return await self._store.commit(partial(self._write_all, operations))
        except NotNow as full:
            return [full if isinstance(operation, _WRITES) else None for operation in operations]

    async def read(self, operations: list[m.Operation], outcomes: list[Outcome]) -> m.Results:
        """The second half."""
        await self._store.readable()
        results: list[m.Result | Failure | None] = []
        size = 0
        for operation, outcome in zip(operations, outcomes, strict=True):
            if outcome is None and (size < REPLY_BYTES or isinstance(operation, _WRITES)):
                try:
                    outcome = self._read(operation)
                    size += reads.size_in_reply(outcome)
                except Error as refusal:
                    outcome = refusal
            results.append(Failure.of(outcome) if isinstance(outcome, Error) else outcome)
        return m.Results(results, self._replica.seen, self._replica.forgotten)

    def _write_all(self, operations: list[m.Operation], draft: Draft) -> list[Outcome]:
        outcomes: list[Outcome] = []
        for operation in operations:
            try:
                outcomes.append(self._write(draft, operation) if isinstance(operation, _WRITES) else None)
            except Error as refusal:
                outcomes.append(refusal)
        return outcomes

    def _write(self, draft: Draft, operation: m.Add | m.Insert | m.Put | m.Remove | m.TakeIds) -> Outcome:
        me = self._state.servers.get(self._state.me)
        if self._leaving or (me and me.role != "active" and not isinstance(operation, m.TakeIds)):
            raise NotNow("this server is stopping or being drained, and takes no writes", "replicas")
        if isinstance(operation, m.TakeIds):
            return m.Result(
                ids=self._flakes.take(draft, self._slot(), operation.count, self._runtime.now_ms())
            )
        target = operation.target
        self._check(target, operation.needs if isinstance(operation, m.Remove) else None, draft.exists)
        match operation, target.kind:
            case m.Add() as add, "counter":
                writes.add(draft, target, add.amount)
                return None
            case m.Insert() as insert, "set":
                return m.Result(writes.insert(draft, target, insert.keys))
            case m.Put() as put, "map":
                version = writes.put(draft, put, self._runtime.now_ms(), self.exchange.side())
                return m.Result(time_of([version]), stamp=version.stamp)
            case m.Remove() as remove, _:
                time = writes.remove(draft, target, remove.keys, remove.replacing)
                return None if target.kind == "counter" else m.Result(time)
        raise Invalid(f"{target} has no such operation")

    def _read(self, operation: m.Operation) -> m.Result:
        replica = self._replica
        match operation:
            case m.Add() | m.Remove():  # a counter is read now, so that it matches the reply's context
                return reads.get(replica, operation.target, b"")
            case m.Get():
                self._check(operation.target, operation.needs, replica.exists)
                return reads.get(replica, operation.target, operation.key)
            case m.Scan():
                self._check(operation.target, operation.needs, replica.exists)
                return reads.scan(replica, operation.target, operation.after)
        return reads.list_objects(replica)

    def _check(self, target: m.Target, needs: VectorTime | None, exists: Callable[[str], bool]) -> None:
        if target.min_servers > 1 and (side := self.exchange.side()) < target.min_servers:
            raise NotNow(
                f"{target} needs {target.min_servers} servers (min_servers), and only {side} can be reached",
                "replicas",
            )
        if needs and not self._reaches(needs):
            raise NotNow(
                f"this client has seen writes to {target} that no server within its reach has yet;"
                " `accept_older()` lets it go on without them",
                "replicas",
            )
        writes.check_kind(target, exists)

    def _reaches(self, needs: VectorTime) -> bool:
        """What only a removed server had may never come."""
        seen = self._replica.seen
        if seen.reaches(needs):
            return True
        gone = [server_name(s.token) for s in self._state.servers.values() if s.role == "removed"]
        return all(seen.covers(run, count) or server_of(run) in gone for run, count in needs.counts.items())

    def _slot(self) -> int:
        me = self._state.me
        if me >= flakes.SLOTS and any(
            s.id < me and (me - s.id) % flakes.SLOTS == 0 for s in self._state.members()
        ):
            raise NotNow(f"server {me} would make the same flake ids as an older one", "replicas")
        return me % flakes.SLOTS

    def _has_joined(self) -> bool:
        me = self._state.servers.get(self._state.me)
        return self._alone or bool(me and me.incarnation == self._order.incarnation)
