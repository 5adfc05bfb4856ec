"""Keeps the bucket in step with the data directory: deletes what no stub names, and notices what is lost.

A server cannot tell whether it has started from its own disk or from a snapshot, whose original needs the
same parts. So those that it finds at its start outlast a grace period, in which the other can fetch them.
While the folder is marked to be kept, they stay for good.
"""

import asyncio
import logging
from collections import Counter
from contextlib import closing, suppress

from plait.errors import Corrupt, Error
from plait.log.local import Local
from plait.log.order import Order
from plait.runtime.bucket import BucketError
from plait.storage.cold.folder import first_folder, keep_key, left_key
from plait.storage.cold.formats import parts_folder
from plait.storage.cold.reader import missing
from plait.storage.cold.tier import Tier
from plait.storage.journal import DiskFull
from plait.storage.segments import Segment, cold_number, cold_numbers
from plait.storage.store import Store

KEYS_AT_A_TIME = 1000
REST_AFTER_FAILED_WRITE = 5  # times the usual

logger = logging.getLogger("plait")


class Collector:
    def __init__(self, local: Local, order: Order, tier: Tier) -> None:
        self._local = local
        self._state = local.ledger.state
        self._order = order
        self._tier = tier
        tier.folder.confirm_membership = self._confirm_membership
        self._survey_at = 0.0
        self._cleared: set[int] = set()  # removed servers, since the last survey
        self._troubled = False
        self._inherited: set[int] = set()  # the segments that were in the folder at the start
        self._grace_ends_at = 0.0
        self._kept = False  # as of the last survey

    async def run(self) -> None:
        tier = self._tier
        with closing(tier.downloads):
            while True:
                self._tell()
                try:
                    await self._step()
                except BucketError as error:
                    tier.write_trouble = str(error)
                except DiskFull:
                    tier.write_trouble = f"the disk is too full to note the use of the bucket {tier.bucket}"
                self._tell()
                rest = REST_AFTER_FAILED_WRITE if tier.write_trouble and not tier.downloads.trouble else 1
                await asyncio.sleep(rest * self._local.limits.upkeep_seconds)

    def _tell(self) -> None:
        tier = self._tier
        if tier.trouble and not self._troubled:
            logger.warning("%s; old data stays where it is meanwhile", tier.trouble)
        elif self._troubled and not tier.trouble:
            logger.warning("the bucket %s works again", tier.bucket)
        self._troubled = bool(tier.trouble)

    async def _step(self) -> None:
        tier, now = self._tier, asyncio.get_running_loop().time()
        if tier.downloads.trouble:
            await tier.folder.claims()
            tier.downloads.trouble = None
        if now >= self._survey_at or not tier.surveyed:
            await tier.folder.renew()
            await self._survey()
            self._survey_at = now + self._local.limits.cold_survey_seconds
        elif tier.write_trouble:
            await tier.folder.renew()
        tier.write_trouble = None
        await self._delete_orphans()
        await self._clear_removed_servers()

    async def _survey(self) -> None:
        """List the folder. That finds what a crash left, and a write that came after its deletion."""
        tier, folder, before = self._tier, self._tier.folder.name, self._cold()
        if not (tier.surveyed or tier.writing):
            await tier.bucket.tidy(parts_folder(folder))
        sizes: Counter[int] = Counter()
        async for found in tier.bucket.list(parts_folder(folder)):
            if number := cold_number(found.key.split("/")[-2]):
                sizes[number] += found.size
        self._kept = await tier.folder.has_mark(keep_key(folder))
        tier.stored.update(sizes)
        if not tier.surveyed:
            self._inherited.update(sizes)
            self._grace_ends_at = asyncio.get_running_loop().time() + self._local.limits.cold_grace_seconds
            if sizes and not self._kept:
                logger.info(
                    "if this disk is a snapshot, and its original may stay stopped for %.0f days,"
                    " put any object at %s/%s to keep what that needs",
                    self._local.limits.cold_grace_seconds / 86400,
                    tier.bucket,
                    keep_key(folder),
                )
        self._cleared.clear()
        expected = []
        for store, segment in before:
            with suppress(Corrupt):  # the scrub reports it
                pointer = await tier.pointer(store.disk, segment)
                if pointer.folder == folder and segment in store.segments:
                    expected.append(segment.cold)
                    if sizes[segment.cold] != pointer.size:
                        where = f"{tier.bucket}/{parts_folder(folder, segment.cold)}"
                        reason = f"{where} has {sizes[segment.cold]} of its {pointer.size} bytes"
                        store.report(segment, missing(segment, reason))
        # If it is another bucket of the same name, to write there would split the log between the two.
        tier.surveyed = not expected or any(map(sizes.__contains__, expected))
        if not tier.surveyed:
            raise BucketError(
                f"the bucket {tier.bucket} has none of this server's cold data: it has been emptied,"
                " or the endpoint is wrong"
            )

    async def _delete_orphans(self) -> None:
        tier, disk = self._tier, self._local.holdings.main.disk
        # Once it is no longer being written, a segment either has its stub or never will.
        orphans = tier.stored - tier.writing - {segment.cold for _, segment in self._cold()}
        kept = orphans & self._inherited if self._kept else set()
        tier.keeps_removed = bool(kept)
        orphans -= kept
        noted, now_ms = tier.folder.spared, self._local.runtime.now_ms()
        waiting = {number for number, until_ms in noted.items() if until_ms > now_ms}
        if orphans - waiting:
            orphans -= cold_numbers(await disk.run(disk.names))
        if not orphans - waiting:
            return
        # The end of the grace is noted on the disk, or each restart would put it off.
        end_ms = now_ms + round(1000 * (self._grace_ends_at - asyncio.get_running_loop().time()))
        ends = {number: noted.get(number, end_ms) for number in orphans & self._inherited}
        spared = {number: until_ms for number, until_ms in ends.items() if until_ms > now_ms}
        due = orphans - spared.keys()
        self._inherited -= due
        await tier.folder.renew(spared)
        folder = tier.folder.name
        for number in sorted(due):
            await self._delete(parts_folder(folder, number))
            tier.stored.remove(number)
            tier.pointers.pop(number, None)

    async def _confirm_membership(self) -> None:
        notice = f"the folder {self._tier.bucket}/{self._tier.folder.name} is to be deleted"
        try:
            await self._order.fresh()
        except Error as error:
            raise BucketError(f"{notice}, and this server may have been removed: {error}") from None
        if (me := self._state.servers.get(self._state.me)) and me.role == "removed":
            raise BucketError(f"{notice}, since this server has been removed")

    async def _clear_removed_servers(self) -> None:
        """The others have copied what those held."""
        state = self._state
        if state.me in [server.id for server in state.members()]:
            for server in list(state.servers.values()):
                if server.role == "removed" and server.id not in self._cleared:
                    await self._clear(first_folder(server.token))
                    self._cleared.add(server.id)

    async def _sign_of_a_twin(self) -> str | None:
        """Why there may be a second cluster with the same servers, of which one is a copy of the other."""
        tier = self._tier
        for first in [first_folder(server.token) for server in self._state.servers.values()]:
            for key in (keep_key(first), left_key(first)):
                if await tier.folder.has_mark(key):
                    return f"the bucket has {key}"
        return None if tier.folder.is_first else "this server has changed its folder"

    async def _clear(self, folder: str) -> None:
        """In a twin of this cluster, the folder's server may be alive and well."""
        tier, now_ms = self._tier, self._local.runtime.now_ms()
        if sign := await self._sign_of_a_twin():
            if await tier.folder.claims(folder):
                logger.warning(
                    "this cluster may be a copy or have one, since %s; delete %s/%s, the folder of a"
                    " removed server, if no other cluster needs it",
                    sign,
                    tier.bucket,
                    folder,
                )
            return
        grace_ms = round(1000 * self._local.limits.cold_grace_seconds)
        if await tier.folder.give_notice(folder, now_ms + grace_ms) <= now_ms:
            await self._delete(folder)

    async def _delete(self, folder: str) -> None:
        bucket, keys = self._tier.bucket, []
        async for found in bucket.list(folder):
            keys.append(found.key)
            if len(keys) == KEYS_AT_A_TIME:
                await bucket.delete(keys)
                keys = []
        await bucket.delete(keys)
        await bucket.tidy(folder)

    def _cold(self) -> list[tuple[Store, Segment]]:
        return self._local.holdings.cold_segments()
