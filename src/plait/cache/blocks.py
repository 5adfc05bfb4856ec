"""Blocks of content on disk, shared by one user's processes.

A block's file is named by a hash of its store, path, version and number, so it never needs invalidating.
"""

import fcntl
import logging
import os
import secrets
import stat
import time
from array import array
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from hashlib import blake2b
from pathlib import Path

from google_crc32c import extend
from google_crc32c import value as crc32c

FORMAT = 1  # a block's file is its content, and then a CRC of its name and that
CRC_BYTES = 4
SHARDS = 256
PAGE_BYTES = 4096  # that a file takes at least
SAMPLE_FILES = 1000  # among which an eviction picks the oldest
EVICTED_SHARE = 0.1
TOUCH_SECONDS = 10.0  # how exactly a block's last use is noted
LOCK_SECONDS = 0.2  # a process that is paused with the lock must not stop the others' reads

logger = logging.getLogger("plait.cache")


class Blocks:
    """Nothing here raises: a block that cannot be read or kept is fetched from the store."""

    def __init__(self, parent: Path, max_bytes: int) -> None:
        self.folder = parent / f"blocks-v{FORMAT}-{os.getuid()}"
        self._prefix = str(self.folder)
        self._max_bytes = max_bytes
        self._warned = False
        self._usable = False
        self._patience = LOCK_SECONDS
        if max_bytes:
            with self._degrading():
                self._make_folder()
                self._usable = True

    def get(self, version: bytes, number: int, size: int) -> bytes | None:
        if not self._usable:
            return None
        digest, path = self._locate(version, number)
        try:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                data, crc = os.read(descriptor, size), os.read(descriptor, CRC_BYTES)
                if time.time() - os.fstat(descriptor).st_mtime > TOUCH_SECONDS:
                    with suppress(OSError):
                        os.utime(descriptor)
            finally:
                os.close(descriptor)
        except OSError:
            return None
        return data if len(data) == size and crc == _crc(digest, data) else None

    def has(self, version: bytes, number: int) -> bool:
        return self._usable and os.access(self._locate(version, number)[1], os.R_OK)

    def put(self, version: bytes, number: int, data: memoryview) -> None:
        size = _on_disk(len(data) + CRC_BYTES)
        if not self._usable or size > self._max_bytes:
            return
        digest, path = self._locate(version, number)
        draft = Path(f"{path}.{secrets.token_hex(4)}")  # if its writer dies, it is evicted like a block
        with self._degrading():
            if not draft.parent.is_dir():
                self._make_folder()
                draft.parent.mkdir(0o700, exist_ok=True)
            try:
                with ExitStack() as opened:
                    with self._usage() as usage:
                        self._make_room(usage, size)
                        usage[digest[0]] += size
                        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
                        file = opened.enter_context(os.fdopen(descriptor, "wb"))
                        os.ftruncate(descriptor, len(data) + CRC_BYTES)  # so that a recount includes it
                    file.write(data)
                    file.write(_crc(digest, data))
                draft.replace(path)
            except (BlockingIOError, FileNotFoundError):
                pass  # the lock is busy, or the draft has been evicted already
            except OSError:
                draft.unlink(missing_ok=True)
                raise

    def _locate(self, version: bytes, number: int) -> tuple[bytes, str]:
        digest = blake2b(version + number.to_bytes(8), digest_size=20).digest()
        name = digest.hex()
        return digest, f"{self._prefix}/{name[:2]}/{name[2:]}"

    def _make_folder(self) -> None:
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        found = self.folder.lstat()
        if found.st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode):
            raise PermissionError(f"{self.folder} is not this user's own folder")
        if found.st_mode & 0o077:
            self.folder.chmod(0o700)

    @contextmanager
    def _usage(self) -> Iterator["array[int]"]:
        """The bytes in each shard, under a lock. An eviction corrects those that it looks at."""
        descriptor = os.open(self.folder / "usage", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            self._lock(descriptor)
            stored, usage = os.read(descriptor, 8 * SHARDS + CRC_BYTES), array("q")
            if len(stored) > CRC_BYTES and stored[-CRC_BYTES:] == _crc(b"", stored[:-CRC_BYTES]):
                usage.frombytes(stored[:-CRC_BYTES])
            else:
                usage.extend(sum(size for _, size, _ in self._files(shard)) for shard in range(SHARDS))
            yield usage
            os.pwrite(descriptor, usage.tobytes() + _crc(b"", usage.tobytes()), 0)
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing would not do it, if a fork has a copy
            os.close(descriptor)

    def _lock(self, descriptor: int) -> None:
        """Once it has waited in vain, it does not wait again until it has found the lock free."""
        deadline = time.monotonic() + self._patience
        while True:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    self._patience = 0.0
                    raise
                time.sleep(0.001)
            else:
                self._patience = LOCK_SECONDS
                return

    def _make_room(self, usage: "array[int]", size: int) -> None:
        """Names are hashes, so a few shards are a fair sample, and the cost does not grow with the cache."""
        while sum(usage) + size > self._max_bytes:
            sample: list[tuple[float, int, str, int]] = []
            first = secrets.randbelow(SHARDS)
            for shard in (*range(first, SHARDS), *range(first)):
                files = self._files(shard)
                usage[shard] = sum(taken for _, taken, _ in files)
                sample += [(*file, shard) for file in files]
                if len(sample) >= SAMPLE_FILES:
                    break
            if sum(usage) + size > self._max_bytes:
                for _, taken, path, shard in sorted(sample)[: 1 + int(EVICTED_SHARE * len(sample))]:
                    Path(path).unlink(missing_ok=True)
                    usage[shard] -= taken

    def _files(self, shard: int) -> list[tuple[float, int, str]]:
        files = []
        with suppress(FileNotFoundError), os.scandir(f"{self._prefix}/{shard:02x}") as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    found = entry.stat()
                    files.append((found.st_mtime, _on_disk(found.st_size), entry.path))
        return files

    @contextmanager
    def _degrading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._warned:
                self._warned = True
                logger.warning(
                    "content cannot be kept in %s, so it comes from the store: %s", self.folder, error
                )


def _crc(digest: bytes, data: bytes | memoryview) -> bytes:
    return int(extend(crc32c(digest), data)).to_bytes(CRC_BYTES)


def _on_disk(size: int) -> int:
    return -(-size // PAGE_BYTES) * PAGE_BYTES
