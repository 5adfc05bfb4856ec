"""Applies the cuts in order, without gaps: from the sequencer when it can, and else from the box."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from plait.errors import NotNow, Unavailable
from plait.log.catalog import ChangeResult
from plait.log.ledger import Snapshot
from plait.log.local import Local
from plait.log.scribe import Step
from plait.ordering.box import Box, BoxHead
from plait.ordering.cut import Cut

POLL_SECONDS = 1.0
TROUBLED_POLL_SECONDS = 0.2
REACH_SECONDS = 2.0
MAX_CUTS_AHEAD = 10_000
MAX_UNJOURNALED_CUTS = 50_000
RECOVER = "nothing was dropped; run `plait recover`"

logger = logging.getLogger("plait")

T = TypeVar("T")
# Told of each cut and what its proposals did; or, with None, that the state has skipped ahead.
Applied = Callable[[Cut | None, list[ChangeResult]], None]


class Follower:
    def __init__(
        self, local: Local, box: Box, snapshot: Callable[[], Awaitable[tuple[int, bytes]]], applied: Applied
    ) -> None:
        self._local = local
        self._state = local.ledger.state
        self._box = box
        self._snapshot = snapshot
        self._applied = applied
        self._loop = asyncio.get_running_loop()
        self._ahead: dict[int, Cut] = {}
        self._progress = asyncio.Event()
        self._wanted = asyncio.Event()
        self._readers: list[asyncio.Future[None]] = []
        self._failure: Exception | None = None
        self.unjournaled: list[Step] = []
        self.durable_cut = self._state.head.cut
        self.trouble: str | None = None  # with the box
        self.trouble_since = 0.0
        self.halted: str | None = None
        self.eager = False  # the sequencer cannot be counted on to send cuts

    @property
    def broken(self) -> bool:
        """A cut could not be applied, so the state in memory is not to be trusted."""
        return self._failure is not None

    def lasting_trouble(self, seconds: float) -> str | None:
        return self.trouble if self._loop.time() - self.trouble_since >= seconds else None

    def offer(self, cut: Cut) -> None:
        """A cut that is known to be committed."""
        if 0 < cut.number - self._state.head.cut <= MAX_CUTS_AHEAD:
            self._ahead[cut.number] = cut
            self.resume()
            if cut.number > self._state.head.cut and not self._local.scribe.rolling:
                self.poll()

    def resume(self) -> None:
        state = self._state
        while not (self._local.scribe.rolling or self.broken) and (
            cut := self._ahead.pop(state.head.cut + 1, None)
        ):
            if cut.previous != state.head.id:
                self._halt(f"etcd's cut {cut.number} belongs to another history than this server's")
                self._ahead.clear()
                return
            self._step(cut)
        self._progress.set()

    def poll(self) -> None:
        self._wanted.set()

    async def fresh(self) -> None:
        """Waits for a read of the box that begins after this call. Many callers share one."""
        reader: asyncio.Future[None] = self._loop.create_future()
        self._readers.append(reader)
        self._wanted.set()
        await reader

    async def reach(self, cut: int) -> None:
        if self._state.head.cut >= cut:
            return
        try:
            async with asyncio.timeout(REACH_SECONDS):
                while self._state.head.cut < cut:
                    if self._state.head.cut + 1 not in self._ahead:
                        self.poll()
                    self._progress.clear()
                    await self._progress.wait()
        except TimeoutError:
            raise NotNow(
                f"the server is at cut {self._state.head.cut}, behind cut {cut}", "sequencer"
            ) from None

    async def run(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(
                    TROUBLED_POLL_SECONDS if self.trouble or self.eager else POLL_SECONDS
                ):
                    await self._wanted.wait()
            self._wanted.clear()
            readers, self._readers = self._readers, []
            error = None
            try:
                await self.catch_up()
            except Unavailable as cause:
                error = cause
                # Also those that came meanwhile: they might time out on the next read, and learn no cause.
                readers, self._readers = readers + self._readers, []
            if self._failure:
                raise self._failure
            for reader in readers:
                if reader.done():
                    continue
                if error:
                    reader.set_exception(NotNow(str(error), error.layer))
                else:
                    reader.set_result(None)
            if error:  # a refusal can come at once, and callers ask again at once
                await asyncio.sleep(TROUBLED_POLL_SECONDS / 4)

    async def catch_up(self) -> None:
        state = self._state
        mine = state.head.cut, state.head.id
        head = await self.from_box(self._box.head())
        if objection := _disagreement(head, state.cluster_id, *mine):
            self._halt(objection)
            raise NotNow(str(self.halted), "consensus")
        assert head
        while state.head.cut < head.cut and not self.broken:
            if self._local.scribe.rolling:
                await self._outlast_roll()
                continue
            before = state.head.cut
            cuts = await self.from_box(self._box.cuts_after(before, head.cut))
            if cuts and cuts[0].number == before + 1:
                self._ahead.update((cut.number, cut) for cut in cuts if cut.number > state.head.cut)
                self.resume()
                if state.head.cut == before and not self._local.scribe.rolling and not self.broken:
                    raise NotNow(str(self.halted), "consensus")
            elif state.head.cut == before:
                await self.skip_ahead()
        if self.halted:
            logger.warning("etcd agrees with this server again, so it resumes")
            self.halted = None

    async def skip_ahead(self) -> None:
        cut, checkpoint = await self._snapshot()
        if cut > self._state.head.cut and not self._local.scribe.rolling:
            self._step(Snapshot(checkpoint))
            self._ahead = {number: ahead for number, ahead in self._ahead.items() if number > cut}
            self.resume()
        if self._failure:
            raise self._failure

    async def from_box(self, call: Awaitable[T]) -> T:
        """Make a call to the box, and note how it went."""
        try:
            result = await call
        except Unavailable as error:
            if self.trouble is None:
                self.trouble_since = self._loop.time()
                logger.warning("%s", error)
            self.trouble = str(error)
            raise
        if self.trouble:
            logger.warning("etcd answers again")
            self.trouble = None
        return result

    def condense(self) -> None:
        """On a full disk, keep the cuts that wait to be written from filling the memory as well."""
        me = self._state.servers.get(self._state.me)
        if len(self.unjournaled) > MAX_UNJOURNALED_CUTS and me and not me.up:
            steps = self.unjournaled
            mine = [
                n for n, step in enumerate(steps, 1) if isinstance(step, Cut) and step.number <= me.down_cut
            ]
            self.unjournaled = [*steps[: max(mine, default=0)], Snapshot(self._state.checkpoint())]

    async def _outlast_roll(self) -> None:
        self._progress.clear()
        try:
            async with asyncio.timeout(REACH_SECONDS):
                await self._progress.wait()
        except TimeoutError:
            raise NotNow("the server's disk is slow, so it cannot catch up", "replicas") from None

    def _step(self, step: Step) -> None:
        try:
            if isinstance(step, Cut):
                results = self._local.apply(step)
                self.unjournaled.append(step)
                self._applied(step, results)
            else:
                self._local.ledger.adopt(step, self._local.holdings.main.open_index)
                self.unjournaled.append(step)
                self._local.watchers.wake_all()
                self._applied(None, [])
        except Exception as failure:  # it may come while serving a peer, yet it must stop the server
            self._failure = failure
            self.poll()

    def _halt(self, cause: str) -> None:
        if self.halted is None:
            logger.error("halting: %s; %s", cause, RECOVER)
        self.halted = f"{cause}; {RECOVER}"


def _disagreement(head: BoxHead | None, cluster_id: str, cut: int, cut_id: int) -> str | None:
    if head is None:
        return f"etcd is empty, but this server has applied cut {cut}"
    if head.cluster_id != cluster_id:
        return f"etcd now belongs to another cluster ({head.cluster_id})"
    if head.cut < cut:
        return f"etcd has gone back to before cut {cut}, which this server has applied"
    if head.cut == cut and head.id != cut_id:
        return f"etcd's cut {cut} belongs to another history than this server's"
    return None
