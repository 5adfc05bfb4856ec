"""A server's use of its bucket: what all its stores share to read and write cold segments."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial

from plait.errors import Corrupt, Error, Invalid
from plait.runtime.bucket import Bucket, BucketError, MissingObject
from plait.runtime.seams import Disk, Runtime
from plait.storage.batches import Batches
from plait.storage.blocks import Kind, NewFile
from plait.storage.cold.downloads import Downloads
from plait.storage.cold.folder import Folder, read_claim
from plait.storage.cold.formats import Pointer, part_key, read_pointer
from plait.storage.cold.reader import read_cold
from plait.storage.cold.writer import ColdWriter
from plait.storage.index import Entry
from plait.storage.journal import DiskFull, running_out_of_space
from plait.storage.limits import Limits
from plait.storage.segments import Segment

DEFAULT_AFTER_MS = 24 * 3600 * 1000
PROBED_SEGMENTS = 3


@dataclass(frozen=True, slots=True)
class BucketSettings:
    bucket: Bucket
    after_ms: int | None = DEFAULT_AFTER_MS  # None brings all cold data back


class Tier:
    def __init__(self, settings: BucketSettings, runtime: Runtime, folder: Folder, limits: Limits) -> None:
        self.bucket = settings.bucket
        self.after_ms = settings.after_ms
        self.folder = folder
        self.downloads = Downloads(settings.bucket, limits)
        self._runtime = runtime
        self._limits = limits
        # These three go by a segment's number in the bucket.
        self.pointers: dict[int, Pointer] = {}
        self.writing: set[int] = set()
        self.stored: set[int] = set()  # all that may have objects
        self.surveyed = False  # the folder has been claimed, and holds what it should
        self.keeps_removed = False  # parts stay for the sake of an original, until an operator lets them go
        self.write_trouble: str | None = None

    @property
    def trouble(self) -> str | None:
        return self.write_trouble or self.downloads.trouble

    @property
    def ready(self) -> bool:
        """Whether background work may use the bucket. If not, it would only wait, and hold up other work."""
        return self.surveyed and not self.trouble

    def is_old(self, appended_ms: int) -> bool:
        return self.after_ms is not None and appended_ms <= self._runtime.now_ms() - self.after_ms

    def made_cold(self, run: Segment) -> Segment:
        """No number is used twice, so a late write or deletion in the bucket cannot hit another segment."""
        return run._replace(cold=self._runtime.random.getrandbits(63) | 1)

    async def pointer(self, disk: Disk, segment: Segment) -> Pointer:
        if segment.cold not in self.pointers:
            self.pointers[segment.cold] = await disk.run(partial(read_pointer, disk, segment))
        return self.pointers[segment.cold]

    async def read(
        self, disk: Disk, segment: Segment, lists: Sequence[Sequence[Entry]], *, patient: bool
    ) -> list[Batches]:
        try:
            pointer = await self.pointer(disk, segment)
        except Corrupt as damage:
            return [damage] * len(lists)
        return await read_cold(self.downloads, disk, pointer, segment, lists, patient=patient)

    async def write(
        self,
        disk: Disk,
        segment: Segment,
        salt: int,
        stays: Callable[[int], bool],
        fill: Callable[[ColdWriter], Awaitable[None]],
    ) -> None:
        """Publish a cold segment. After an Error or DiskFull only objects are left, which are collected."""
        folder = self.folder.name
        with running_out_of_space():
            stub = await disk.run(partial(NewFile, disk, segment.name, Kind.STUB, salt))
        self.writing.add(segment.cold)
        self.stored.add(segment.cold)
        writer = ColdWriter(self.bucket, disk, folder, segment, stub, self._limits.cold_part_bytes, stays)
        try:
            with closing(writer), running_out_of_space():
                await fill(writer)
                await writer.finish()
            await self.folder.renew()
            if self.folder.name != folder:  # its new holder takes these parts for orphans
                raise BucketError(f"the folder {folder} of the bucket {self.bucket} has passed to a copy")
        except (DiskFull, Error) as error:
            if isinstance(error, BucketError):
                self.write_trouble = str(error)
            await disk.run(stub.close)
            raise
        else:
            await disk.run(stub.publish)
        finally:
            self.writing.remove(segment.cold)


async def open_tier(
    settings: BucketSettings | None,
    runtime: Runtime,
    disk: Disk,
    owner: int,
    cold: Sequence[tuple[Disk, Segment]],
    limits: Limits,
) -> Tier | None:
    """Raises Invalid unless the bucket is that of the `cold` segments. A known bucket need not answer."""
    claim = await disk.run(partial(read_claim, disk)) if settings or cold else None
    known = f"the bucket {claim.bucket}" if claim else "a bucket"
    if settings is None:
        if cold:
            raise Invalid(f"{disk} has moved old data to {known}, so it needs --bucket with that URL")
        return None
    tier = Tier(settings, runtime, Folder(settings.bucket, disk, runtime, owner, claim), limits)
    if cold and not (claim and (claim.bucket, claim.site) == (str(tier.bucket), tier.bucket.site)):
        given = "the one at this endpoint" if claim and claim.bucket == str(tier.bucket) else tier.bucket
        reason = "does not have it"
        try:
            if await _has_any(tier, cold[:PROBED_SEGMENTS]):
                return tier
        except BucketError as error:
            reason = f"may not have it ({error})"
        raise Invalid(
            f"{disk} has moved old data to {known}, and {given} {reason};"
            " give --bucket the old URL, or copy the objects over first"
        )
    return tier


async def _has_any(tier: Tier, cold: Sequence[tuple[Disk, Segment]]) -> bool:
    for disk, segment in cold:
        with suppress(Corrupt, MissingObject):
            await tier.bucket.get(part_key((await tier.pointer(disk, segment)).folder, segment, 0), 0, 1)
            return True
    return False
