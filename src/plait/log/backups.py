"""What keeps the records of one cut in place while a backup copies them."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from plait.errors import Conflict, Error, NotNow
from plait.log.state import NO_SERVER, BackupHold, State, Topic
from plait.ordering.changes import Change, HoldBackup, ReleaseBackup
from plait.storage.limits import Limits
from plait.wire.backups import BACKUP_HOLD_SECONDS, NOTHING_HELD

MAX_BACKUP_HOLDS = 8
REMEMBERED_BACKUP_HOLDS = 256


def hold(state: State, change: HoldBackup) -> bool:
    """A hold only ever narrows, so a late copy of the change does no harm."""
    if found := state.backup_holds.get(change.id):
        found.position, found.renewed_cut = max(found.position, change.position), state.head.cut
        return True
    if change.id in state.backup_ids:
        raise Conflict("the backup's hold has lapsed")
    if len(state.backup_holds) >= MAX_BACKUP_HOLDS:
        raise NotNow(f"{MAX_BACKUP_HOLDS} other backups are running", "replicas")
    state.backup_holds[change.id] = BackupHold(state.head.cut, state.head.cut, change.position, change.tables)
    state.backup_ids = [*state.backup_ids[1 - REMEMBERED_BACKUP_HOLDS :], change.id]
    return True


def check_may_remove(state: State, topic: Topic, below: int) -> None:
    for held in state.backup_holds.values():
        if below > (0 if held.tables and topic.is_table else held.position):
            raise NotNow(f"a backup is still copying topic {topic.name!r}", "replicas")


def pauses_compaction(state: State) -> bool:
    """A record that is written or committed after the backup's cut must not supersede one before it."""
    return any(held.tables for held in state.backup_holds.values())


def settled_position(state: State) -> int:
    """Every record below it is committed or aborted."""
    return min(state.head.tail, min((t.since for t in state.transactions.values()), default=NOTHING_HELD))


class Stills:
    """This server's state as of the cut that began each hold. Only a replica knows a partition's end."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._stills: dict[int, bytes] = {}

    def after_cut(self) -> None:
        state = self._state
        if state.backup_holds or self._stills:
            self._stills = {key: still for key, still in self._stills.items() if key in state.backup_holds}
            for key, held in state.backup_holds.items():
                if held.cut == state.head.cut:
                    self._stills[key] = state.checkpoint()

    def get(self, backup: int) -> bytes:
        if backup not in self._stills:
            raise Conflict("the server has restarted or skipped ahead, or the backup's hold has lapsed")
        return self._stills[backup]


async def release_lapsed(
    state: State, propose: Callable[[Change], Awaitable[object]], limits: Limits
) -> None:
    """For ever. A hold is timed from the first look that finds its renewal, so no wall clock matters."""
    loop = asyncio.get_running_loop()
    deadlines: dict[tuple[int, int], float] = {}
    while True:
        await asyncio.sleep(limits.upkeep_seconds)
        now, renewals = loop.time(), [(key, held.renewed_cut) for key, held in state.backup_holds.items()]
        deadlines = {renewal: deadlines.get(renewal, now + BACKUP_HOLD_SECONDS) for renewal in renewals}
        for (key, _), deadline in deadlines.items():
            if deadline <= now and state.sequencer in (state.me, NO_SERVER):
                with suppress(Error):  # the next look tries again
                    await propose(ReleaseBackup(key))
