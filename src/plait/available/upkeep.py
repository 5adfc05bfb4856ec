"""Keeps metadata bounded: forgets tombstones, and retires this server's earlier runs."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from itertools import islice

from plait.available import writes
from plait.available.causality import Context, time_of
from plait.available.draft import Draft
from plait.available.exchange import Exchange
from plait.available.replica import Work
from plait.available.store import Store
from plait.clocks.vector import VectorTime
from plait.errors import NotNow

UPKEEP_SECONDS = 1.0
# Past this many, the oldest go though a server has not seen them. It is then sent everything.
MAX_TOMBSTONES = 20_000


class Upkeep:
    """`has_joined` says whether the cluster has accepted this run, and so refuses older copies."""

    def __init__(self, store: Store, exchange: Exchange, has_joined: Callable[[], bool]) -> None:
        self._store = store
        self._replica = store.replica
        self._exchange = exchange
        self._has_joined = has_joined
        self._folded: tuple[str, int] = ("", 0)  # a dot that follows all those of the earlier runs
        self.doubted = False  # a client has seen writes that are not here

    async def run(self) -> None:
        while True:
            with suppress(NotNow):  # the disk is full
                await self._retire_runs()
                if self._replica.tombstones:
                    await self._store.commit(self._forget_tombstones)
            await asyncio.sleep(UPKEEP_SECONDS)

    def _forget_tombstones(self, draft: Draft) -> Work:
        tombstones = self._replica.tombstones.values()
        surplus = time_of(islice(tombstones, max(0, len(tombstones) - MAX_TOMBSTONES)))
        everywhere: dict[str, int] = {}
        if (heard := self._exchange.heard_from_all()) is not None:
            for run, last in time_of(tombstones).counts.items():
                everywhere[run] = min([last, *(s.time.count(run) for s in heard if not s.has_retired(run))])
        yield from draft.forget(Context(surplus.merge(VectorTime(everywhere))))

    async def _retire_runs(self) -> None:
        """Once every peer has been heard, this server has all that is left of its earlier runs.

        It then makes a dot, and whoever has seen that has seen those too, so a floor can stand for them.
        The floor waits until all have, or else they would have to be sent everything.
        """
        store, seen = self._store, self._replica.seen
        if not (seen.time.counts or self.doubted) or not self._has_joined():
            return
        run = store.name_run(seen)
        if seen.floors.get(store.me) == run or self._exchange.heard_from_all() is None:
            return
        if self._folded[0] != run:
            await store.commit(writes.fold_counters)
            self._folded = await store.commit(lambda draft: draft.take_dots(1))
        heard = self._exchange.heard_from_all()
        if heard is not None and all(theirs.covers(*self._folded) for theirs in heard):
            await store.commit(self._raise_floor)

    def _raise_floor(self, draft: Draft) -> Work:
        run, number = self._folded
        retired = Context(VectorTime({run: number}), {self._store.me: run})
        draft.seen = draft.seen.merge(retired)
        yield from draft.forget(retired)
