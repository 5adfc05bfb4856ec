"""Removes old backups, and the pieces that no backup needs. Backups and other prunes may run meanwhile."""

from collections import Counter
from contextlib import suppress
from typing import NamedTuple

from plait.backup.folder import BACKUPS, PENDING, PIECES, Folder, maker_of
from plait.errors import Corrupt, NotFound
from plait.runtime.bucket import MissingObject


class Pruned(NamedTuple):
    backups: list[str]
    unfinished: list[str]
    freed_bytes: int


async def prune(folder: Folder, keep: int, unfinished_before_ms: int) -> Pruned:
    """Keeps the newest `keep`, and removes nothing unless they have all their pieces."""
    assert keep > 0
    names, pending = await folder.names(), await folder.names(PENDING)
    if not (names or pending):
        raise NotFound(f"{folder} holds no backup")
    sizes = await folder.sizes()  # a piece that comes later is left alone
    try:
        for name in names[-keep:]:
            with suppress(MissingObject):  # another prune was quicker
                folder.check_present(await folder.manifest(name), sizes)
    except Corrupt as damage:
        raise Corrupt(
            f"nothing was pruned, since backup {name} should stay but cannot be used: {damage}"
        ) from None
    unfinished = []
    for name in pending:
        with suppress(MissingObject):
            if (await folder.intent(name)).time_ms < unfinished_before_ms:
                unfinished.append(name)
    old = names[:-keep]
    await folder.bucket.delete([*(f"{BACKUPS}/{n}" for n in old), *(f"{PENDING}/{n}" for n in unfinished)])
    needed, running = await _in_use(folder)
    spent = [key for key in sizes if key not in needed and maker_of(key) not in running]
    made = Counter(map(maker_of, sizes))
    half_written = [f"{PIECES}/{name}/{made[name]}" for name in unfinished if name not in names]
    await folder.bucket.delete([*spent, *(key for key in half_written if key not in needed)])
    return Pruned(old, [name for name in unfinished if name not in names], sum(sizes[key] for key in spent))


async def _in_use(folder: Folder) -> tuple[set[str], list[str]]:
    """The pieces that backups name, and the backups that are running, once two looks agree on them."""

    async def look() -> tuple[list[str], list[str]]:
        return await folder.names(PENDING), await folder.names()  # an intent outlasts its manifest's coming

    while True:
        running, finished = seen = await look()
        needed: set[str] = set()
        with suppress(MissingObject):
            for name in running:
                needed.update((await folder.intent(name)).borrowed)
            for name in finished:
                needed.update(piece.key for piece in (await folder.manifest(name)).pieces)
            if await look() == seen:
                return needed, running
