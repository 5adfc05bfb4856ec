"""Backups of servers in this process."""

import asyncio
from contextlib import closing, contextmanager
from itertools import count

import plait
from plait.backup import contents, pruning, restoring, taking
from plait.backup.folder import Folder, maker_of
from plait.runtime.disk import LocalDisk
from plait.runtime.system import SystemRuntime
from plait.storage.limits import Limits
from tests.backup.memory import MemoryBucket
from tests.embedded import open_log


class Vault:
    """A bucket, and directories to restore it to."""

    def __init__(self, path):
        self.bucket = MemoryBucket()
        self.folder = Folder(self.bucket)
        self._paths = (path / f"restored-{number}" for number in count())

    async def taking(self, log, timeout=30, **options):
        async with plait.aconnect(log.address, timeout=timeout) as client:
            return await taking.take(client._live(), self.bucket, **options)

    def take(self, log, **options):
        return asyncio.run(self.taking(log, **options))

    def names(self):
        return asyncio.run(self.folder.names())

    def verify(self, name=None):
        asyncio.run(contents.verify(self.folder, asyncio.run(self.folder.choose(name))))

    def prune(self, keep, unfinished_before_ms=0):
        return asyncio.run(pruning.prune(self.folder, keep, unfinished_before_ms))

    def restore(self, data, name=None):
        manifest = asyncio.run(self.folder.choose(name))
        with closing(LocalDisk(data)) as disk:
            asyncio.run(restoring.restore(SystemRuntime(), self.folder, manifest, disk, Limits()))

    @contextmanager
    def restored(self, name=None, **limits):
        self.restore(data := next(self._paths), name)
        with open_log(data, **limits) as log:
            yield log

    def interpose(self, call, prefix, action):
        """Have `action` awaited once, ahead of the first such call to the bucket."""

        async def before(made, key):
            if made == call and key.startswith(prefix):
                del self.bucket.before
                await action()

        self.bucket.before = before


def borrowed(manifest):
    return [piece for piece in manifest.pieces if maker_of(piece.key) != manifest.name]


def values(log, *topics):
    return [record.value for record in log.read(*topics)]
