"""The server's side of a backup: it holds records in place, and hands them out a page at a time."""

from msgspec import msgpack

from plait.available.causality import Delta
from plait.available.exchange import end_of, page_of
from plait.available.service import Available
from plait.errors import Conflict, Corrupt, Error
from plait.log import backups, shards
from plait.log.log import Log
from plait.log.queries import Selection
from plait.ordering import changes
from plait.storage.index import pack_row
from plait.wire import backups as m

STATE_PAGE_BYTES = 1 << 20


class BackupFront:
    def __init__(self, log: Log, available: Available) -> None:
        self._log = log
        self._state = log.state
        self._available = available
        self._holding = shards.Holding(log.state)
        self._transfers: dict[int, Delta] = {}  # of available objects, by backup

    async def change(self, request: m.HoldForBackup | m.ReleaseBackup) -> int | None:
        order, backup = self._log.order, request.backup
        self._transfers = {key: d for key, d in self._transfers.items() if key in self._state.backup_holds}
        if isinstance(request, m.ReleaseBackup):
            await order.propose(changes.ReleaseBackup(backup))
            return None
        result = await order.propose(changes.HoldBackup(backup, request.position, request.tables))
        if isinstance(result, Error):
            raise result
        if backup not in self._state.backup_holds:
            raise Conflict("the backup's hold has lapsed")
        return self._state.backup_holds[backup].cut

    async def page(self, request: m.GetStateForBackup | m.ScanForBackup | m.GetAvailableForBackup) -> object:
        if isinstance(request, m.GetAvailableForBackup):
            return await self._available_page(request)
        await self._log.order.reach(request.cut)
        if isinstance(request, m.ScanForBackup):
            return await self._scan(request)
        still = memoryview(self._log.stills.get(request.backup))
        return m.StatePage(self._state.me, len(still), still[request.at : request.at + STATE_PAGE_BYTES])

    async def _scan(self, request: m.ScanForBackup) -> m.RecordsPage:
        state = self._state
        if request.backup not in state.backup_ids or request.end > state.head.tail:
            raise Corrupt("the server's data was replaced or rolled back since the backup began")
        topics: list[int] | None = request.topics
        if request.others:
            topics = sorted(state.topics_by_number.keys() - request.topics) if request.topics else None
        holding = self._holding.beyond([None], request.start)
        found, end, *_ = await self._log.archive.scan(holding, Selection(topics), request.start, request.end)
        rows, data = b"".join([pack_row(entry) for entry, _ in found]), b"".join([b for _, b in found])
        return m.RecordsPage(end, rows, memoryview(data), state.head.cut, backups.settled_position(state))

    async def _available_page(self, request: m.GetAvailableForBackup) -> bytes:
        delta = self._transfers.pop(request.backup, None)
        if not request.start:
            delta = await self._available.everything()
        if delta is None:
            raise Conflict("the server has restarted, or the backup's hold has lapsed")
        page = page_of(request.backup, delta, request.start)
        if end_of(page) < page.total:
            others = list(self._transfers.items())[1 - backups.MAX_BACKUP_HOLDS :]
            self._transfers = dict([*others, (request.backup, delta)])
        return msgpack.encode(page)
