"""This server's own part of the log: its files, its state, and those who wait for them to change."""

from dataclasses import dataclass, replace

from plait.errors import Unavailable
from plait.log.backups import Stills
from plait.log.catalog import ChangeResult
from plait.log.holdings import Holdings
from plait.log.ledger import Ledger
from plait.log.recovery import recover, reindex
from plait.log.scribe import Scribe
from plait.log.watchers import DECISIONS, EVERYTHING, Watchers
from plait.ordering.cut import Cut
from plait.runtime.seams import Disk, Runtime
from plait.storage.cache import IndexCache
from plait.storage.cold.tier import BucketSettings, open_tier
from plait.storage.journal import RESERVED_SHARE, DiskFull
from plait.storage.limits import Limits
from plait.storage.store import Store


@dataclass(frozen=True)
class Local:
    runtime: Runtime
    limits: Limits
    ledger: Ledger
    holdings: Holdings
    scribe: Scribe
    watchers: Watchers
    stills: Stills

    @classmethod
    async def open(
        cls, runtime: Runtime, disk: Disk, limits: Limits, bucket: BucketSettings | None = None
    ) -> "Local":
        # The rewrite must be able to copy a segment within the space that is kept for it.
        reserve = min(limits.disk_reserve_bytes, disk.space()[1] // RESERVED_SHARE)
        if reserve < limits.disk_reserve_bytes:
            limits = replace(limits, segment_bytes=min(limits.segment_bytes, reserve // 2))
        try:
            segments, replayed, journal = await disk.run(lambda: recover(disk, runtime, limits))
        except DiskFull:
            raise Unavailable(f"there is no room for a new log in {disk}", "replicas") from None
        store = Store(disk, segments, replayed.index, reindex, IndexCache(limits.index_cache_bytes))
        holdings = Holdings(replayed.ledger.state, store, replayed.ledger.recent, limits)
        await holdings.open_annexes()
        cold = [(store.disk, segment) for store, segment in holdings.cold_segments()]
        holdings.use(await open_tier(bucket, runtime, disk, replayed.ledger.state.owner, cold, limits))
        scribe = Scribe(runtime, store, replayed.ledger, journal, replayed.steps, limits)
        return cls(
            runtime, limits, replayed.ledger, holdings, scribe, Watchers(), Stills(replayed.ledger.state)
        )

    def apply(self, cut: Cut) -> list[ChangeResult]:
        index = self.holdings.main.open_index
        rows = len(index)
        results = self.ledger.apply(cut, index)
        if cut.proposals:
            self.stills.after_cut()
        if cut.proposals and cut.reconfigures:  # a topic may be gone, or a partition moved
            self.watchers.wake_all()
        elif self.watchers.has_readers:
            if self.ledger.state.last_decision_cut == cut.number:
                self.watchers.wake([DECISIONS])
            if cut.advances:
                topics = self.ledger.state.topics_by_number
                names = [topics[number].name for number in cut.topic_ends if number in topics]
                self.watchers.wake([*index.keys_from(rows), *names, EVERYTHING])
        return results
