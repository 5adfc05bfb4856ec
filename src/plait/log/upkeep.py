"""The log's background work."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from typing import Any

from plait.errors import Error
from plait.log import retention
from plait.log.archive import Archive
from plait.log.collector import Collector
from plait.log.copies import Copies
from plait.log.local import Local
from plait.log.order import Order
from plait.log.rewrite import Rewriter
from plait.log.scrub import scrub
from plait.log.state import NO_SERVER
from plait.log.sweeper import Sweeper
from plait.log.timeouts import Timeouts
from plait.ordering.changes import Change, EndTransaction
from plait.storage.store import Store
from plait.wire.topics import Retention

# Age is checked this many times in a retention period, and at least once a minute.
CHECKS_PER_RETENTION = 20
MAX_RETENTION_CHECK_MS = 60_000
SCRUB_REST = 10  # between two passes, as a multiple of the first one's time


class Upkeep:
    def __init__(self, local: Local, archive: Archive, order: Order) -> None:
        self._local = local
        self._state = local.ledger.state
        self._archive = archive
        self._order = order
        self._copies = Copies(local, archive, order)
        self._rewriters: dict[Store, Rewriter] = {}
        self._sweeper = Sweeper(local, archive, order, self._copies, self._rewriter)
        self._checked: dict[int, tuple[Retention, int]] = {}  # by topic: its policy, and which check was last

    def chores(self) -> list[Coroutine[Any, Any, None]]:
        steps = (self._expire, self._tend_files, self._copies.copy_short_shards, self._tend_journal)
        chores = [*map(self._repeat, steps), self._scrub(), self._time_out_transactions(), self._age_cache()]
        tier = self._local.holdings.main.tier
        return [*chores, Collector(self._local, self._order, tier).run()] if tier else chores

    async def _repeat(self, step: Callable[[], Awaitable[None]]) -> None:
        while True:
            await asyncio.sleep(self._local.limits.upkeep_seconds)
            await step()

    async def _tend_journal(self) -> None:
        self._local.scribe.upkeep()

    async def _age_cache(self) -> None:
        """The rewrite alone reads the index of every run, so the cache would else grow with the log."""
        while True:
            await asyncio.sleep(self._local.limits.index_idle_seconds)
            self._local.holdings.main.cache.forget_idle()

    async def _expire(self) -> None:
        now_ms = self._local.runtime.now_ms()
        before, self._checked = self._checked, {}
        trims = []
        for topic in [topic for topic in self._state.topics.values() if topic.retention != Retention()]:
            policy = topic.retention
            period_ms = min((policy.ms or 0) // CHECKS_PER_RETENTION + 1, MAX_RETENTION_CHECK_MS)
            self._checked[topic.id] = (policy, now_ms // period_ms)
            by_age = before.get(topic.id) != self._checked[topic.id]
            with suppress(Error):  # damage has been reported, and all else passes
                trim = await retention.expired(self._state, self._archive, topic, now_ms, by_age=by_age)
                if trim.starts:
                    trims.append(trim)
        await self._propose(trims)

    async def _time_out_transactions(self) -> None:
        """Those that have a judge are its machine's to abort."""
        state, timeouts = self._state, Timeouts(self._state, judge=None)
        while True:
            await asyncio.sleep(self._local.limits.upkeep_seconds)
            if (overdue := timeouts.overdue()) and state.sequencer in (state.me, NO_SERVER):
                await self._propose([EndTransaction(transaction, commit=False) for transaction in overdue])

    async def _propose(self, changes: Sequence[Change]) -> None:
        """What fails is proposed again at the next look."""
        for result in await asyncio.gather(*map(self._order.propose, changes), return_exceptions=True):
            if isinstance(result, BaseException) and not isinstance(result, Error):
                raise result

    async def _tend_files(self) -> None:
        """One task does all that replaces or removes files, so none of it can cross."""
        busy = True
        while busy:
            busy = await self._tend_stores()
            await self._sweeper.sweep(self._tend_stores)

    async def _tend_stores(self) -> bool:
        """Returns whether there may be more to do."""
        holdings, busy = self._local.holdings, False
        await self._copies.drop_spent_annexes()
        stores: dict[Store, int | None] = {store: shard for shard, store in holdings.annexes.items()}
        stores[holdings.main] = None
        self._rewriters = {store: self._rewriter(store) for store in stores}
        for store, annexed in stores.items():
            await self._copies.mend(store, annexed)
            busy |= await self._rewriters[store].step()
        return busy

    def _rewriter(self, store: Store) -> Rewriter:
        if store not in self._rewriters:
            local = self._local
            self._rewriters[store] = Rewriter(local.runtime, self._state, store, local.scribe, local.limits)
        return self._rewriters[store]

    async def _scrub(self) -> None:
        loop, took = asyncio.get_running_loop(), 0.0
        while True:
            await asyncio.sleep(max(self._local.limits.scrub_seconds, SCRUB_REST * took))
            began = loop.time()
            await scrub(self._local)
            took = loop.time() - began
