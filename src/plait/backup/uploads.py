"""Writes one backup's objects: its intent, its pieces, and last its manifest."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from plait.backup.folder import BACKUPS, PENDING, PIECES, Folder
from plait.backup.formats import Intent, Manifest, Piece, digest_of, seal
from plait.errors import Conflict, Error
from plait.runtime.bucket import MissingObject


class Uploads:
    """One piece goes up while the next is gathered."""

    def __init__(self, folder: Folder, name: str) -> None:
        self.name = name
        self._folder = folder
        self._bucket = folder.bucket
        self._intent = f"{PENDING}/{name}"
        self._keys: list[str] = []
        self._in_flight: asyncio.Task[None] | None = None
        self._published = False  # or it may be

    async def begin(self, time_ms: int, borrowed: Sequence[Piece]) -> None:
        await self._bucket.put(self._intent, seal(Intent(time_ms, [piece.key for piece in borrowed])))

    async def add(
        self, contents: object, raw_bytes: int, start: int = 0, known: Sequence[Piece] = ()
    ) -> Piece:
        """One of the `known` pieces stands in for it, if that has the same contents."""
        sealed = seal(contents)
        digest = digest_of(sealed)
        if same := next((piece for piece in known if piece.digest == digest), None):
            return same
        await self._drain()
        self._keys.append(key := f"{PIECES}/{self.name}/{len(self._keys)}")
        self._in_flight = asyncio.create_task(self._bucket.put(key, sealed))
        return Piece(key, len(sealed), digest, raw_bytes, start)

    async def publish(self, manifest: Manifest) -> None:
        """A prune removes an intent before it looks for manifests, so it sees the one or the other."""
        await self._drain()
        await self._check_intent()
        self._published = True
        await self._bucket.put(f"{BACKUPS}/{self.name}", seal(manifest))
        try:
            await self._check_intent()
        except Conflict:
            await self._bucket.delete([f"{BACKUPS}/{self.name}"])
            self._published = False
            raise
        used = {piece.key for piece in manifest.pieces}
        with suppress(Error):  # a prune removes what is left
            await self._bucket.delete([*(key for key in self._keys if key not in used), self._intent])

    async def abandon(self) -> None:
        with suppress(Error):
            await self._drain()
        if not self._published:
            with suppress(Error):
                await self._bucket.delete([*self._keys, self._intent])

    async def _drain(self) -> None:
        upload, self._in_flight = self._in_flight, None
        if upload:
            await upload

    async def _check_intent(self) -> None:
        try:
            await self._folder.intent(self.name)
        except MissingObject:
            raise Conflict(
                "a prune took this backup for an interrupted one, since it ran so long; run it again, and"
                " give `plait backup prune` a longer --unfinished"
            ) from None
