"""Each server keeps a pull open at every other, which is answered with what it lacks.

It begins once the server has available objects, or is asked about them. Until then they cost nothing.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec.structs import replace

from plait.available import messages as m
from plait.available.causality import Context, Delta, Dot, is_run
from plait.available.replica import SLICE_KEYS, Work, size_of
from plait.available.store import Store
from plait.errors import Corrupt, Invalid, NotNow, Unavailable
from plait.log.order import Order
from plait.log.state import State
from plait.runtime.seams import Runtime
from plait.wire.messages import Call

PAGE_BYTES = 512 << 10  # and one more version
PULL_WAIT_SECONDS = 2.0
PULL_PAUSE_SECONDS = 0.02  # so that one delta carries many of a busy server's writes
RETRY_SECONDS = 0.25
GREETING_SECONDS = 1.0
TRANSFER_SECONDS = 20.0  # how long a transfer is kept after its last page
MAX_DOTS = 1 << 62  # of one run

Ask = Callable[[Call[Any]], Awaitable[Any]]


class _Transfer(NamedTuple):
    id: int
    delta: Delta
    expires: float


def page_of(transfer: int, delta: Delta, start: int) -> m.Page:
    versions, end, size = delta.versions, start, 0
    while end < len(versions) and size < PAGE_BYTES:
        size += size_of((versions[end],)) + len(versions[end].object.encode())
        end += 1
    return m.Page(transfer, start, len(versions), replace(delta, versions=versions[start:end]))


def end_of(page: m.Page) -> int:
    return page.start + len(page.delta.versions)


def check(delta: Delta) -> Work:
    """A dot that came to name two writes would break the replica at every start, and spread to the others."""
    if not all(is_run(run) and count < MAX_DOTS for run, count in delta.seen.time.counts.items()):
        raise Corrupt("another server sent writes to available objects that no server can have made")
    dots: set[Dot] = set()
    for done, version in enumerate(delta.versions, 1):
        dots.add(dot := version.dot)
        if len(dots) < done or not delta.seen.covers(*dot):
            raise Corrupt("another server sent writes to available objects that contradict each other")
        if done % SLICE_KEYS == 0:
            yield


class Exchange:
    def __init__(self, store: Store, state: State, order: Order, runtime: Runtime) -> None:
        self._store = store
        self._replica = store.replica
        self._state = state
        self._order = order
        self._random = runtime.random
        self._loop = asyncio.get_running_loop()
        self._peers: list[int] = []
        self._answering: set[int] = set()
        self._heard: dict[int, Context] = {}  # what each had seen, all of which is here now
        self._outgoing: dict[int, _Transfer] = {}  # by the server that pulls
        self._incoming: _Transfer | None = None
        self._long_pull = asyncio.Lock()  # bounds memory, and spares fetching the same from two servers
        self._needed = asyncio.Event()
        self._greeted = asyncio.Event()  # the peers have had their first chance to answer
        self.taken = Context()  # what some other server is known to have

    def side(self) -> int:
        """How many servers are in touch, with this one."""
        return 1 + sum(map(self._order.reachable, self._answering))

    def heard_from_all(self) -> list[Context] | None:
        """What every other server had seen, if all have told this run since the members last changed."""
        peers = self._members()
        return [self._heard[peer] for peer in peers] if self._heard.keys() == set(peers) else None

    async def begin(self) -> None:
        """Returns when `side` can be believed."""
        self._needed.set()
        await self._greeted.wait()

    async def run(self) -> None:
        if not self._replica.seen.time.counts:
            await self._needed.wait()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._greet())
            pulling: dict[int, asyncio.Task[None]] = {}
            while True:
                peers = self._members()
                for peer in peers:
                    if peer not in pulling:
                        pulling[peer] = tasks.create_task(self._keep_pulling(peer))
                for peer in [peer for peer in pulling if peer not in peers]:
                    pulling.pop(peer).cancel()
                    self._answering.discard(peer)
                now = self._loop.time()
                self._outgoing = {peer: out for peer, out in self._outgoing.items() if out.expires > now}
                if self._incoming and self._incoming.expires <= now:
                    self._incoming = None
                await asyncio.sleep(RETRY_SECONDS)

    async def answer(self, call: Call[Any]) -> object:
        replica = self._replica
        self._needed.set()
        match call:
            case m.Pull():
                self.taken = self.taken.merge(call.seen)
                wait = PULL_WAIT_SECONDS if call.wait else 0
                if not await self._store.until(lambda: not call.seen.includes(replica.seen), wait):
                    return m.Page(0, 0, 0, Delta(call.seen, replica.seen, replica.forgotten, False, []))
                return self._page(call.server, self._random.getrandbits(63), replica.delta(call.seen), 0)
            case m.PullMore():
                transfer = self._outgoing.get(call.server)
                if not transfer or transfer.id != call.transfer or call.start < 0:
                    raise NotNow("the transfer has been dropped", "replicas")
                return self._page(call.server, transfer.id, transfer.delta, call.start)
            case m.GetSeen():
                return replica.seen
            case m.Push():
                await self._receive(call.page)
                return None
        raise Invalid(f"this server does not serve {type(call).__name__}")

    async def push(self, ask: Ask) -> None:
        """Give one server all that it lacks. Raises Unavailable if that fails."""
        seen = await ask(m.GetSeen())
        if not seen.includes(self._replica.seen):
            transfer, delta = self._random.getrandbits(63), self._replica.delta(seen)
            await ask(m.Push(page := page_of(transfer, delta, 0)))
            while end_of(page) < page.total:
                await ask(m.Push(page := page_of(transfer, delta, end_of(page))))

    async def _greet(self) -> None:
        deadline = self._loop.time() + GREETING_SECONDS
        while self._loop.time() < deadline and any(
            peer not in self._answering and self._order.reachable(peer) for peer in self._members()
        ):
            await asyncio.sleep(GREETING_SECONDS / 500)
        self._greeted.set()

    def _members(self) -> list[int]:
        peers = [server.id for server in self._state.members() if server.token != self._state.owner]
        if peers != self._peers:  # one that has gone may have passed things on since the others were heard
            self._peers, self._heard = peers, {}
        return peers

    def _page(self, server: int, transfer: int, delta: Delta, start: int) -> m.Page:
        page = page_of(transfer, delta, start)
        self._outgoing.pop(server, None)
        if end_of(page) < page.total and server in self._state.servers:
            self._outgoing[server] = _Transfer(transfer, delta, self._loop.time() + TRANSFER_SECONDS)
        return page

    async def _keep_pulling(self, peer: int) -> None:
        while True:
            pause = RETRY_SECONDS
            if self._order.reachable(peer):
                with suppress(Unavailable, Corrupt):
                    await self._pull(peer)
                    pause = PULL_PAUSE_SECONDS
            else:
                self._answering.discard(peer)
            await asyncio.sleep(pause)

    async def _pull(self, peer: int) -> None:
        me, heard = self._state.me, self._heard
        wait = peer in self._answering and peer in heard
        page = await self._order.ask(peer, m.Pull(me, self._replica.seen, wait))
        self._answering.add(peer)
        delta = page.delta
        if end_of(page) == page.total:
            await self._merge(delta)
        else:
            async with self._long_pull:
                while end_of(page) < page.total and not self._replica.seen.includes(delta.seen):
                    page = await self._order.ask(peer, m.PullMore(me, page.transfer, end_of(page)))
                    delta.versions += page.delta.versions
                await self._merge(delta)
        heard[peer] = delta.seen

    async def _receive(self, page: m.Page) -> None:
        delta, before = page.delta, self._incoming
        end = end_of(page)
        if page.start:
            if not before or (before.id, len(before.delta.versions)) != (page.transfer, page.start):
                raise NotNow("the transfer has been dropped", "replicas")
            delta = before.delta
            delta.versions += page.delta.versions
        self._incoming = None
        if end < page.total:
            self._incoming = _Transfer(page.transfer, delta, self._loop.time() + TRANSFER_SECONDS)
        elif self._replica.seen.includes(delta.base):
            await self._merge(delta)
        else:
            raise NotNow("the transfer was made for another replica", "replicas")

    async def _merge(self, delta: Delta) -> None:
        if not self._replica.seen.includes(delta.seen):
            for _ in check(delta):
                await asyncio.sleep(0)
            await self._store.commit(lambda draft: draft.merge(delta))
