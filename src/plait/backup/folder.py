"""A folder of backups in a bucket. No object in it is ever overwritten.

owner              the log that it belongs to
backups/NAME       a manifest
pending/NAME       an intent, from before a backup's first piece until after its manifest
pieces/NAME/N      what that backup added
"""

import re
from datetime import UTC, datetime
from typing import TypeVar

from plait.backup.formats import Intent, Manifest, Owner, Piece, digest_of, seal, unseal
from plait.errors import Conflict, Corrupt, NotFound
from plait.runtime.bucket import Bucket, MissingObject
from plait.runtime.seams import Runtime

OWNER, BACKUPS, PENDING, PIECES = "owner", "backups", "pending", "pieces"

_NAME = r"\d{6,}-\d{8}T\d{6}Z-[0-9a-f]{8}"
_PIECE = re.compile(rf"{PIECES}/{_NAME}/\d+")

T = TypeVar("T")


def maker_of(piece_key: str) -> str:
    return piece_key.split("/")[1]


def _rank(name: str) -> tuple[int, str]:
    return int(name.partition("-")[0]), name


class Folder:
    def __init__(self, bucket: Bucket) -> None:
        self.bucket = bucket

    def __str__(self) -> str:
        return str(self.bucket)

    async def claim(self, log_id: str) -> None:
        """With two logs in one folder, a restore could take the wrong one, and a prune all of one."""
        await self.bucket.put_if_absent(OWNER, seal(Owner(log_id)))
        if (owner := (await self._read(OWNER, Owner)).log_id) != log_id:
            raise Conflict(
                f"{self} holds the backups of the log {owner}, and this is the log {log_id}; give each its"
                " own folder (a restored log is a new one)"
            )

    async def names(self, kind: str = BACKUPS) -> list[str]:
        """Oldest first, by their numbers and not by any clock."""
        names = [found.key.removeprefix(f"{kind}/") async for found in self.bucket.list(kind)]
        return sorted((name for name in names if re.fullmatch(_NAME, name)), key=_rank)

    async def new_name(self, runtime: Runtime) -> str:
        number = max((_rank(name)[0] for name in await self.names()), default=0) + 1
        time = datetime.fromtimestamp(runtime.now_ms() // 1000, UTC)
        return f"{number:06}-{time:%Y%m%dT%H%M%SZ}-{runtime.random.getrandbits(32):08x}"

    async def sizes(self) -> dict[str, int]:
        """Of all the pieces, by key."""
        return {key: size async for key, size in self.bucket.list(PIECES) if _PIECE.fullmatch(key)}

    async def choose(self, wanted: str | None) -> Manifest:
        """The backup of this name or number, or else the newest."""
        names, pending = await self.names(), await self.names(PENDING)

        def matching(some: list[str]) -> list[str]:
            return [n for n in some if wanted is None or wanted in (n, n.partition("-")[0], str(_rank(n)[0]))]

        if found := matching(names):
            if wanted is not None and len(found) > 1:
                raise Conflict(f"several backups have the number {wanted}; name one of {', '.join(found)}")
            return await self.manifest(found[-1])
        if unfinished := matching(pending):
            raise NotFound(
                f"backup {unfinished[-1]} in {self} is unfinished: it is running, or was interrupted"
            )
        raise NotFound(f"{self} holds no backup" + (f" {wanted!r:.100}" if wanted is not None else ""))

    async def manifest(self, name: str) -> Manifest:
        manifest = await self._read(f"{BACKUPS}/{name}", Manifest)
        if manifest.name != name:
            raise Corrupt(f"{self}/{BACKUPS}/{name} has been renamed: it describes backup {manifest.name}")
        return manifest

    async def intent(self, name: str) -> Intent:
        return await self._read(f"{PENDING}/{name}", Intent)

    def check_present(self, manifest: Manifest, sizes: dict[str, int]) -> None:
        for piece in manifest.pieces:
            if (size := sizes.get(piece.key)) != piece.size:
                flaw = "is missing" if size is None else f"has {size} bytes, and should have {piece.size}"
                raise Corrupt(f"{self}/{piece.key} {flaw}")

    async def piece(self, piece: Piece, kind: type[T]) -> T:
        name = f"{self}/{piece.key}"
        try:
            sealed = await self.bucket.get(piece.key, 0, piece.size)
        except MissingObject:
            raise Corrupt(f"{name} is missing") from None
        contents = unseal(sealed, kind, name)
        if digest_of(sealed) != piece.digest:
            raise Corrupt(f"{name} has been replaced by another object")
        return contents

    async def _read(self, key: str, kind: type[T]) -> T:
        return unseal(await self.bucket.get(key), kind, f"{self}/{key}")
