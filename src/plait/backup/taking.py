"""Takes a backup: most records with nothing held, and then the rest and the state at one held cut.

What was copied early stays true of any later cut, since a restore leaves out what that cut has removed.
Compacted topics are the exception, so they are copied under the hold.
"""

import asyncio
from collections.abc import Awaitable, Callable
from itertools import count

from plait.available.replica import Replica
from plait.backup import reuse
from plait.backup.folder import Folder
from plait.backup.formats import Batches, Lane, Manifest, Piece
from plait.backup.source import Disturbed, Hold
from plait.backup.uploads import Uploads
from plait.client.session import Session
from plait.errors import Corrupt
from plait.log.backups import settled_position
from plait.log.state import State
from plait.runtime.bucket import Bucket, MissingObject
from plait.runtime.seams import T
from plait.storage.blocks import NewerFormat
from plait.storage.index import ROW
from plait.wire.backups import NOTHING_HELD, RecordsPage, ScanForBackup

PIECE_BYTES = 8 << 20
ATTEMPTS = 5
RETRY_SECONDS = 1.0

# Told how far the copy has come, and where it is going, in positions.
Progress = Callable[[int, int], object]


async def take(
    session: Session, bucket: Bucket, *, full: bool = False, progress: Progress = lambda done, total: None
) -> Manifest:
    """After an Error, the folder's backups are as they were."""
    folder, runtime = Folder(bucket), session.options.runtime
    first_hold, first = await _undisturbed(lambda: _look(session))
    await folder.claim(first.cluster_id)
    notes: list[str] = []
    base = await _newest(folder, notes)
    if full:
        base = None
    uploads = Uploads(folder, await folder.new_name(runtime))
    try:
        await uploads.begin(runtime.now_ms(), base.pieces if base else ())
        # A prune that has missed the intent has removed the manifest before this look.
        if base and base.name not in await folder.names():
            base = None
        taking = _Taking(session, uploads, base, first_hold, first, progress)
        await taking.catch_up()
        manifest = await _undisturbed(taking.finish)
        manifest.notes += notes
        await uploads.publish(manifest)
    except BaseException:
        await uploads.abandon()
        raise
    return manifest


async def _look(session: Session) -> tuple[int, State]:
    async with Hold.taken(session, NOTHING_HELD, tables=False) as hold:
        return hold.id, await hold.state()


async def _newest(folder: Folder, notes: list[str]) -> Manifest | None:
    for name in (await folder.names())[-1:]:
        try:
            folder.check_present(base := await folder.manifest(name), await folder.sizes())
            return base
        except NewerFormat:
            raise
        except (Corrupt, MissingObject) as damage:
            notes.append(f"everything was copied anew, since backup {name} cannot be used: {damage}")
    return None


async def _undisturbed(attempt: Callable[[], Awaitable[T]]) -> T:
    for number in count(1):
        try:
            return await attempt()
        except Disturbed:
            if number == ATTEMPTS:
                raise
        await asyncio.sleep(RETRY_SECONDS)
    raise AssertionError


class _Taking:
    def __init__(
        self,
        session: Session,
        uploads: Uploads,
        base: Manifest | None,
        first_hold: int,
        first: State,
        progress: Progress,
    ) -> None:
        self._session = session
        self._uploads = uploads
        self._base = base
        self._first_hold = first_hold
        self._first = first
        self._progress = progress
        self._records = _Copy(uploads, reuse.records_lane(base, first))

    async def catch_up(self) -> None:
        """Copy decided records until few are left, so that the hold is short."""
        records, tables = self._records, reuse.table_topics(self._first)
        cut, end = self._first.head.cut, settled_position(self._first)
        before = 1 << 63
        while True:
            copied = 0
            goal = ScanForBackup(self._first_hold, cut, tables, True, 0, end)
            while records.position < goal.end:
                page = await self._page(records, goal)
                copied, cut, end = copied + len(page.data), page.cut, page.settled
            if copied < PIECE_BYTES or 2 * copied > before:  # or the writers are nearly as fast
                return
            before = copied

    async def finish(self) -> Manifest:
        async with Hold.taken(self._session, self._records.position, tables=True) as hold:
            state = await hold.state()
            if self._first_hold not in state.backup_ids:
                raise Corrupt("the server's data was replaced or rolled back since the backup began")
            topics = reuse.table_topics(state)
            records = await self._copy(self._records, state, hold, topics, others=True)
            hold.position = NOTHING_HELD
            await hold.renew()
            tables = Lane()
            if topics:
                copy = _Copy(self._uploads, reuse.tables_lane(self._base, state))
                tables = await self._copy(copy, state, hold, topics, others=False)
            replica, missed = await hold.available(state)
            await hold.renew()
        head, checkpoint = state.head, state.checkpoint()
        return Manifest(
            name=self._uploads.name,
            log_id=state.cluster_id,
            hold=hold.id,
            cut=head.cut,
            tail=head.tail,
            time_ms=head.time_ms,
            topics=len(state.visible_topics()),
            state=await self._uploads.add(checkpoint, len(checkpoint)),
            table_topics=topics,
            records=records,
            tables=tables,
            available=await self._add_available(replica),
            notes=[
                f"{address} could not be asked, so writes to available objects that only it has are left out"
                for address in missed
            ],
        )

    async def _copy(
        self, copy: "_Copy", state: State, hold: Hold, topics: list[int], *, others: bool
    ) -> Lane:
        """Batches that may yet be aborted go into pieces of their own, which no later cut takes over."""

        async def up_to(end: int, copy: _Copy) -> Lane:
            goal = ScanForBackup(hold.id, state.head.cut, topics, others, 0, end)
            while copy.position < end:
                await self._page(copy, goal)
                hold.position = max(hold.position, copy.position)
            return await copy.lane()

        settled = await up_to(settled_position(state), copy)
        whole = await up_to(state.head.tail, _Copy(self._uploads, settled))
        return Lane(whole.pieces, settled.settled, settled.whole_bytes or whole.raw_bytes)

    async def _page(self, copy: "_Copy", goal: ScanForBackup) -> RecordsPage:
        goal.start = copy.position
        page = await self._session.servers.any.call(goal)
        await copy.add(page)
        self._progress(copy.position, goal.end)
        return page

    async def _add_available(self, replica: Replica) -> list[Piece]:
        if not replica.seen.time.counts:
            return []
        known = self._base.available if self._base else []
        return [await self._uploads.add(step, 0, known=known) for step in replica.as_steps(PIECE_BYTES)]


class _Copy:
    """Goes on with a lane."""

    def __init__(self, uploads: Uploads, lane: Lane) -> None:
        self._uploads = uploads
        self._pieces = list(lane.pieces)
        self._whole_bytes = lane.whole_bytes
        self._rows, self._data = bytearray(), bytearray()
        self.position = lane.settled

    async def add(self, page: RecordsPage) -> None:
        for _ in Batches(page.rows, page.data).checked("the server's reply"):
            pass
        self._rows += page.rows
        self._data += page.data
        self.position = page.end
        if len(self._rows) + len(self._data) >= PIECE_BYTES:
            await self._flush()

    async def lane(self) -> Lane:
        await self._flush()
        return Lane(list(self._pieces), self.position, self._whole_bytes)

    async def _flush(self) -> None:
        if self._rows:
            batches, start = (
                Batches(bytes(self._rows), memoryview(self._data)),
                ROW.unpack_from(self._rows)[0],
            )
            self._rows, self._data = bytearray(), bytearray()
            self._pieces.append(await self._uploads.add(batches, len(batches.data), start))
