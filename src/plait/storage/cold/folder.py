"""A server's own folder in the bucket, and its claim on it. Only the holder of that claim writes or deletes.

Two servers never choose one folder, but a data directory may have been copied. So a directory that is not
where it was gives up its folder, and takes a new one. A copy of the whole disk is found out too: each use
renews the claim under a higher number, and whoever meets one that it did not make gives up the folder.
"""

import asyncio
import logging
import re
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

logger = logging.getLogger("plait")


class Claim(msgspec.Struct, frozen=True):
    """It is on the disk before it is in the bucket."""

    bucket: str
    directory: int  # the data directory's identity
    folder: str
    number: int
    token: int


def first_folder(owner: int) -> str:
    return f"cold/{owner:016x}"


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
        self._claim = claim or Claim("", disk.identity(), self._first, 0, random.getrandbits(64))
        self._claim = replace(self._claim, bucket=str(bucket))
        if self._claim.directory != disk.identity():
            self._give_up("this data directory has been copied or moved")

    @property
    def name(self) -> str:
        return self._claim.folder

    @property
    def is_first(self) -> bool:
        return self.name == self._first

    async def renew(self) -> None:
        """On return, `name` is this server's alone. Raises BucketError or DiskFull."""
        async with self._renewing:
            while not await self._renew():
                self._give_up("a copy of this data directory has used the bucket")

    async def claims(self) -> dict[str, tuple[int, int]]:
        keys = [found.key async for found in self._bucket.list(f"{self.name}/claims")]
        return {key: (int(match[1]), int(match[2], 16)) for key in keys if (match := _CLAIM_KEY.match(key))}

    async def _renew(self) -> bool:
        claim, seen = self._claim, await self.claims()
        if self._is_contested(seen):
            return False
        if (claim.number, claim.token) in seen.values():  # if not, its last attempt may still arrive
            claim = replace(claim, number=claim.number + 1, token=self._random.getrandbits(64))
        with running_out_of_space():
            encoded = msgspec.msgpack.encode(claim)
            await self._disk.run(partial(write_file, self._disk, CLAIM_NAME, Kind.CLAIM, 0, [encoded]))
        self._claim = claim
        key = f"{self.name}/claims/{claim.number}-{claim.token:016x}"
        await self._bucket.put(key, encode_file(Kind.CLAIM, 0, [((), b"")]))
        if self._is_contested(seen := await self.claims()):
            return False
        await self._bucket.delete([other for other in seen if other != key])
        return True

    def _is_contested(self, seen: dict[str, tuple[int, int]]) -> bool:
        mine = (self._claim.number, self._claim.token)
        return any(other[0] >= mine[0] and other != mine for other in seen.values())

    def _give_up(self, reason: str) -> None:
        old, token = self.name, self._random.getrandbits(64)
        self._claim = Claim(str(self._bucket), self._disk.identity(), f"{self._first}-{token:016x}", 0, token)
        logger.warning(
            "%s, so this server leaves %s/%s as it is, and copies its cold data to %s",
            reason,
            self._bucket,
            old,
            self.name,
        )
