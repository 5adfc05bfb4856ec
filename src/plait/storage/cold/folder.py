"""A server's own folder in the bucket, and its claim on it. Only the holder of that claim writes or deletes.

Two servers never choose one folder, but a data directory may have been copied. So a directory that is not
where it was gives up its folder, and takes a new one. A copy of the whole disk is found out too: each use
renews the claim under a higher number, and whoever meets one that it did not make gives up the folder.
That may be the original, so the collector gives it time to fetch its parts. A disk that turns up in
another place may well be a snapshot, so it marks the folder, and then that time has no end.
"""

import asyncio
import logging
import re
import zlib
from collections.abc import Awaitable, Callable
from contextlib import closing
from functools import partial

import msgspec
from msgspec.structs import replace

from plait.errors import Corrupt
from plait.runtime.bucket import Bucket
from plait.runtime.seams import Disk, Runtime
from plait.storage.blocks import FILE_HEADER_BYTES, BlockFile, DamagedHeader, Kind, encode_file, write_file
from plait.storage.journal import running_out_of_space

CLAIM_NAME = "bucket"
_CLAIM_KEY = re.compile(r".*/claims/(\d+)-([0-9a-f]{16})")
_NOTICE = 0  # as a token. The number beside it is a time, which exceeds any count of renewals.
_EMPTY = encode_file(Kind.CLAIM, 0, [((), b"")])

logger = logging.getLogger("plait")


class Claim(msgspec.Struct, frozen=True):
    """It is on the disk before it is in the bucket."""

    bucket: str
    directory: int  # the data directory's identity
    folder: str
    number: int
    token: int
    site: int = 0  # the bucket's
    spared: dict[int, int] = {}  # segments that have no stub, by number, and until when their parts stay
    whereabouts: int = 0  # a checksum of the disk's
    has_left: bool = False  # and has said so in its first folder


def first_folder(owner: int) -> str:
    return f"cold/{owner:016x}"


def keep_key(folder: str) -> str:
    """Only an operator deletes this mark, since nobody else can know that no original needs the folder."""
    return f"{folder}/keep/mark"


def left_key(first: str) -> str:
    """Its server has taken another folder, so two clusters may know a server of this name."""
    return f"{first}/left/mark"


def read_claim(disk: Disk) -> Claim | None:
    """Blocks. None if it is missing or damaged, which costs only a new folder."""
    try:
        with closing(BlockFile.open(disk, CLAIM_NAME, Kind.CLAIM)) as file:
            block = file.read(FILE_HEADER_BYTES)
    except (FileNotFoundError, DamagedHeader):
        return None
    try:
        return msgspec.msgpack.decode(block.trailer, type=Claim) if block else None
    except msgspec.DecodeError as error:
        raise Corrupt(f"the file {CLAIM_NAME!r} cannot be understood: {error}") from None


class Folder:
    def __init__(self, bucket: Bucket, disk: Disk, runtime: Runtime, owner: int, claim: Claim | None) -> None:
        self._bucket = bucket
        self._disk = disk
        self._random = random = runtime.random
        self._first = first_folder(owner)
        self._renewing = asyncio.Lock()
        # Raises BucketError unless this server is still in its cluster, if it has one.
        self.confirm_membership: Callable[[], Awaitable[None]] | None = None
        self._whereabouts = zlib.crc32(disk.whereabouts().encode(errors="surrogateescape")) + 1
        self._claim = claim or Claim("", disk.identity(), self._first, 0, random.getrandbits(64))
        self._claim = replace(self._claim, bucket=str(bucket), site=bucket.site)
        if self._claim.directory != disk.identity():
            self._give_up("this data directory has been copied or moved")

    @property
    def name(self) -> str:
        return self._claim.folder

    @property
    def is_first(self) -> bool:
        return self.name == self._first

    @property
    def spared(self) -> dict[int, int]:
        return self._claim.spared

    async def renew(self, spared: dict[int, int] | None = None) -> None:
        """On return, `name` is this server's alone. Raises BucketError or DiskFull."""
        async with self._renewing:
            if spared is not None:
                self._claim = replace(self._claim, spared=spared)
            while not await self._renew():
                self._give_up("a copy of this data directory has used the bucket")

    async def give_notice(self, folder: str, until_ms: int) -> int:
        """Outbid any holder of another folder, so that it leaves. Returns from when that may be emptied."""
        claims = (await self.claims(folder)).values()
        ends = [number for number, token in claims if token == _NOTICE]
        if claims and not ends:
            await self._put(folder, until_ms, _NOTICE)
        return min([until_ms, *ends]) if claims else 0

    async def has_mark(self, key: str) -> bool:
        return bool([found async for found in self._bucket.list(key.rpartition("/")[0])])

    async def claims(self, folder: str | None = None) -> dict[str, tuple[int, int]]:
        keys = [found.key async for found in self._bucket.list(f"{folder or self.name}/claims")]
        return {key: (int(match[1]), int(match[2], 16)) for key in keys if (match := _CLAIM_KEY.match(key))}

    async def _renew(self) -> bool:
        claim, seen = self._claim, await self.claims()
        if await self._must_leave(seen):
            return False
        if not (self.is_first or claim.has_left):
            await self._bucket.put(left_key(self._first), _EMPTY)
        if claim.whereabouts not in (0, self._whereabouts):
            await self._bucket.put(keep_key(self.name), _EMPTY)
        claim = replace(claim, whereabouts=self._whereabouts, has_left=not self.is_first)
        if (claim.number, claim.token) in seen.values():  # if not, its last attempt may still arrive
            claim = replace(claim, number=claim.number + 1, token=self._random.getrandbits(64))
        with running_out_of_space():
            encoded = msgspec.msgpack.encode(claim)
            await self._disk.run(partial(write_file, self._disk, CLAIM_NAME, Kind.CLAIM, 0, [encoded]))
        self._claim = claim
        key = await self._put(self.name, claim.number, claim.token)
        if await self._must_leave(seen := await self.claims()):
            return False
        await self._bucket.delete([other for other in seen if other != key])
        return True

    async def _put(self, folder: str, number: int, token: int) -> str:
        key = f"{folder}/claims/{number}-{token:016x}"
        await self._bucket.put(key, _EMPTY)
        return key

    async def _must_leave(self, seen: dict[str, tuple[int, int]]) -> bool:
        """A notice may be from its own cluster. Then nobody needs its data, or would clear a new folder."""
        if self.confirm_membership and any(token == _NOTICE for _, token in seen.values()):
            await self.confirm_membership()
        return self._is_contested(seen)

    def _is_contested(self, seen: dict[str, tuple[int, int]]) -> bool:
        mine = (self._claim.number, self._claim.token)
        return any(other[0] >= mine[0] and other != mine for other in seen.values())

    def _give_up(self, reason: str) -> None:
        old, token = self.name, self._random.getrandbits(64)
        folder = f"{self._first}-{token:016x}"
        self._claim = Claim(str(self._bucket), self._disk.identity(), folder, 0, token, self._bucket.site)
        logger.warning(
            "%s, so this server leaves %s/%s as it is, and copies its cold data to %s",
            reason,
            self._bucket,
            old,
            self.name,
        )
