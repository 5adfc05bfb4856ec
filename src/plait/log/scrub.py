"""Reads every stored block now and then, so that damage is found while another copy is still good."""

import asyncio
from contextlib import closing, suppress
from functools import partial

from plait.errors import Corrupt
from plait.log.local import Local
from plait.runtime.seams import Disk
from plait.storage.blocks import FILE_HEADER_BYTES, BlockFile, unreadable
from plait.storage.cold.formats import check_stub
from plait.storage.segments import Segment
from plait.storage.store import Store

STEP_BYTES = 1 << 20
STEP_BLOCKS = 200
REST = 50  # it rests this many times as long as it works


async def scrub(local: Local) -> None:
    for store in local.holdings.stores():
        for segment in store.segments:
            with suppress(Corrupt):  # from its index; the store has reported it
                await (_scrub_stub if segment.cold else _scrub)(local, store, segment)


async def _scrub_stub(local: Local, store: Store, segment: Segment) -> None:
    """Its parts are left alone, since every read of them is paid for."""
    loop = asyncio.get_running_loop()
    began = loop.time()
    try:
        await store.disk.run(partial(check_stub, store.disk, segment))
    except Corrupt as damage:
        if store in local.holdings.stores():
            store.report(segment, damage)
    await asyncio.sleep(min(REST * (loop.time() - began), 1))


async def _scrub(local: Local, store: Store, segment: Segment) -> None:
    loop = asyncio.get_running_loop()
    at, end = FILE_HEADER_BYTES, None
    while segment in store.segments and segment not in store.damage and store in local.holdings.stores():
        with store.view() as view:
            place = view.segments.index(segment)
            if place < view.open:
                end = end or await view.file_bytes(place)
            elif store is local.holdings.main and not local.scribe.rolling:
                end = end or local.scribe.journal.end
            if end is None or at >= end:
                return
            began = loop.time()
            try:
                at = await store.disk.run(partial(_check, store.disk, segment, at, end))
            except Corrupt as damage:
                store.report(segment, damage)
        await asyncio.sleep(min(REST * (loop.time() - began), 1))


def _check(disk: Disk, segment: Segment, at: int, end: int) -> int:
    """Check some blocks, and return where the next begins."""
    stop = min(end, at + STEP_BYTES)
    try:
        with closing(BlockFile.open(disk, segment.name, segment.kind)) as file:
            for _ in range(STEP_BLOCKS):
                if (at := file.require(at).end) >= stop:
                    break
    except OSError as error:
        raise unreadable(segment.name, error) from error
    return at
