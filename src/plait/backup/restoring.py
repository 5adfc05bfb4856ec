"""Makes a data directory from a backup."""

from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial

from plait.available.files import Files
from plait.available.replica import Replica
from plait.backup.contents import Contents, Found, Progress
from plait.backup.folder import Folder
from plait.backup.formats import Manifest
from plait.backup.rebirth import make_new_log
from plait.errors import Conflict, Error, Invalid, Unavailable
from plait.log.recovery import reindex
from plait.log.rewrite import in_blocks
from plait.log.state import State
from plait.runtime.seams import Disk, Runtime
from plait.storage.blocks import Kind, write_file
from plait.storage.cache import IndexCache
from plait.storage.index import OpenIndex
from plait.storage.journal import DiskFull, Journal, create_segment, running_out_of_space
from plait.storage.limits import Limits
from plait.storage.runs import RunWriter, write_run
from plait.storage.segments import RESTORING_NAME, Segment
from plait.storage.store import Store

SORTED_BYTES = 16 << 20  # this much at a time is sorted by partition
CLOCK_SKEW_MS = 5000
_OF_THE_FILE_SYSTEM = {"lost+found"}


async def restore(
    runtime: Runtime,
    folder: Folder,
    manifest: Manifest,
    disk: Disk,
    limits: Limits,
    progress: Progress = lambda done, total: None,
) -> State:
    """After an Error the directory is as it was. After a crash, no server starts on it."""
    if names := set(disk.names()) - _OF_THE_FILE_SYSTEM:
        what = "holds an unfinished restore; delete its files" if RESTORING_NAME in names else "is not empty"
        raise Conflict(f"{disk} {what}; a restore needs a new or empty directory")
    if (behind_ms := manifest.time_ms - runtime.now_ms()) > CLOCK_SKEW_MS:
        raise Invalid(
            f"this machine's clock is {behind_ms // 1000} s before the time of the backup; set it first, or"
            " lock fences and flake ids could repeat"
        )
    contents = Contents(folder, manifest, progress)
    state = await contents.state()
    make_new_log(state, runtime)
    try:
        with running_out_of_space():
            await disk.run(partial(write_file, disk, RESTORING_NAME, Kind.MARK, 0, ()))
            await _write(runtime, contents, state, disk, limits)
    except (Error, DiskFull, OSError) as error:
        with suppress(OSError):
            await disk.run(partial(_empty, disk))
        if isinstance(error, DiskFull):
            raise Unavailable(f"there is no room for the backup in {disk}", "replicas") from None
        raise
    await disk.run(partial(_unmark, disk))
    return state


async def _write(runtime: Runtime, contents: Contents, state: State, disk: Disk, limits: Limits) -> None:
    runs = await _write_runs(runtime, contents.batches(state), disk, limits)
    files = Files(runtime, disk, Replica(), limits)
    async for step in contents.available():
        await files.append(step, may_use_reserve=True)
    segment, salt = Segment(runs, runs, state.head.tail), runtime.random.getrandbits(64)

    def write_journal() -> None:
        [end] = create_segment(disk, segment, salt, [((), state.checkpoint())], limits)
        Journal.resume(disk, segment, end, None, limits).sync_mark()

    await disk.run(write_journal)


async def _write_runs(runtime: Runtime, batches: AsyncIterator[Found], disk: Disk, limits: Limits) -> int:
    """Returns how many."""
    store = Store(disk, (), OpenIndex(), reindex, IndexCache(0))
    coming = await anext(batches, None)

    async def fill(writer: RunWriter) -> None:
        nonlocal coming
        size = count = 0
        while coming and size < limits.segment_bytes and count < limits.segment_batches:
            some: list[Found] = []
            most = min(size + SORTED_BYTES, limits.segment_bytes)
            while coming and size < most and count < limits.segment_batches:
                some.append(coming)
                size, count = size + coming[0].size, count + 1
                coming = await anext(batches, None)
            some.sort(key=lambda found: found[0].key)
            for block in in_blocks(some, lambda found: found[0].size, limits):
                await disk.run(partial(writer.add, *zip(*block, strict=True)))

    runs = 0
    while coming:
        run = Segment(runs, runs, coming[0].position if runs else 0, generation=1)
        await write_run(store, run, runtime.random.getrandbits(64), fill)
        runs += 1
    return runs


def _empty(disk: Disk) -> None:
    for name in set(disk.names()) - _OF_THE_FILE_SYSTEM - {RESTORING_NAME}:
        disk.remove(name)
    _unmark(disk)


def _unmark(disk: Disk) -> None:
    disk.sync_names()
    disk.remove(RESTORING_NAME)
    disk.sync_names()
