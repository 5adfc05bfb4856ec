"""The real disk."""

import errno
import fcntl
import os
import socket
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from plait.errors import Unavailable
from plait.runtime.page_cache import BULK_BYTES, BulkWrite, PageCache
from plait.runtime.seams import Buffer, File, T
from plait.runtime.workers import Workers
from plait.runtime.writing import DirectWriter, write_cached

DISK_THREADS = 6
# Given up when the process has no descriptor left, which clients or the host program can bring about.
SPARE_DESCRIPTORS = 16
# Handing a job to a thread and back costs about as much as a sync on a fast disk.
FAST_JOB_SECONDS = 0.0005
# A job that takes between these counts as the first, so that a fast disk's odd slow one changes nothing.
HICCUP_SECONDS, STALL_SECONDS = 0.0015, 0.02


def _sync(descriptor: int, *, names: bool = False) -> None:
    if sys.platform == "darwin":
        fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)  # plain fsync stops at the drive's cache there
    elif names:
        os.fsync(descriptor)
    else:
        os.fdatasync(descriptor)


def make_directory(path: Path) -> None:
    if path.is_dir():
        return
    make_directory(path.parent)
    path.mkdir(mode=0o700, exist_ok=True)
    sync_path(path.parent)


def sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        _sync(descriptor, names=True)
    finally:
        os.close(descriptor)


class LocalFile:
    """With `direct`, it is a file that is added to in commits, each one write and one sync."""

    def __init__(
        self,
        name: str,
        descriptor: int,
        cache: PageCache,
        direct: DirectWriter | None,
        closed: Callable[["LocalFile"], None],
    ) -> None:
        self._name = name
        self._descriptor = descriptor
        self._cache = cache
        self._direct = direct
        self._unsynced: BulkWrite | None = None
        self._closed = closed

    def read(self, at: int, size: int) -> bytes:
        if at:  # a look at its header makes nobody a reader
            self._cache.note_read(self._name)
        return os.pread(self._descriptor, size, at)

    def write(self, at: int, pieces: Sequence[Buffer]) -> None:
        size = sum(map(len, pieces))
        if size <= BULK_BYTES or not self._direct:
            write_cached(self._descriptor, at, pieces, size)
        elif self._direct.works and self._cache.should_pass(self._name, size):
            self._direct.write(self._descriptor, at, pieces)
        else:
            began = time.thread_time()
            write_cached(self._descriptor, at, pieces, size)
            self._unsynced = BulkWrite(self._name, at + size, size, time.thread_time() - began)

    def allocate(self, size: int) -> None:
        start = self.size()
        if size <= start:
            return
        if sys.platform == "darwin":
            self.write(start, [bytes(size - start)])
        else:
            os.posix_fallocate(self._descriptor, start, size - start)

    def truncate(self, size: int) -> None:
        os.ftruncate(self._descriptor, size)

    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    def sync(self) -> None:
        write, self._unsynced, began = self._unsynced, None, time.perf_counter()
        _sync(self._descriptor)
        if write:
            self._cache.synced(write, time.perf_counter() - began)

    def close(self) -> None:
        os.close(self._descriptor)
        self._closed(self)


class LocalDisk:
    """A data directory, locked against other servers until it is closed."""

    def __init__(self, path: Path, *, create: bool = True) -> None:
        if create:
            make_directory(path)
        self._path = path
        self._directory = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(self._directory, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._directory)
            raise Unavailable(f"{path} is in use by another Plait process", "replicas") from None
        self._threads = Workers(DISK_THREADS, "plait-disk")
        self._brief_job_seconds = 0.0  # a moving average
        self._files: set[LocalFile] = set()
        self._cache = PageCache(self._release_pages)
        self._direct = DirectWriter()
        self._listing = threading.Lock()
        self._spares: list[int] = []
        self._restock()
        _locked.add(self)

    def __str__(self) -> str:
        return str(self._path)

    def open(self, name: str, *, write: bool = False) -> File:
        return self._open(name, os.O_RDWR, self._direct) if write else self._open(name, os.O_RDONLY)

    def create(self, name: str) -> File:
        return self._open(name, os.O_RDWR | os.O_CREAT | os.O_TRUNC)

    def names(self) -> list[str]:
        with self._listing:  # it has one read position
            names = self._with_descriptor(lambda: os.listdir(self._directory))  # noqa: PTH208
        self._restock()
        return names

    def rename(self, old: str, new: str) -> None:
        os.rename(old, new, src_dir_fd=self._directory, dst_dir_fd=self._directory)

    def remove(self, name: str) -> None:
        os.unlink(name, dir_fd=self._directory)

    def sync_names(self) -> None:
        _sync(self._directory, names=True)

    def space(self) -> tuple[int, int]:
        usage = os.fstatvfs(self._directory)
        return usage.f_bavail * usage.f_frsize, usage.f_blocks * usage.f_frsize

    def identity(self) -> int:
        return os.fstat(self._directory).st_ino

    def whereabouts(self) -> str:
        path = self._path.resolve()
        return f"{socket.gethostname()}:{next(filter(os.path.ismount, [path, *path.parents]))}"

    async def run(self, job: Callable[[], T], *, brief: bool = False) -> T:
        if brief and self._brief_job_seconds < FAST_JOB_SECONDS:
            return self._timed(job)
        return await self._threads.run((lambda: self._timed(job)) if brief else job)

    def _timed(self, job: Callable[[], T]) -> T:
        start = time.perf_counter()
        result = job()
        seconds = time.perf_counter() - start
        counted = seconds if seconds > STALL_SECONDS else min(seconds, HICCUP_SECONDS)
        self._brief_job_seconds += (counted - self._brief_job_seconds) / 16
        return result

    def close(self) -> None:
        self._threads.close()
        for file in list(self._files):
            file.close()
        self._unlock()
        while self._spares:
            os.close(self._spares.pop())

    def _with_descriptor(self, call: Callable[[], T]) -> T:
        while True:
            try:
                return call()
            except OSError as error:
                if error.errno not in (errno.EMFILE, errno.ENFILE):
                    raise
                try:
                    os.close(self._spares.pop())
                except IndexError:
                    raise error from None

    def _open(self, name: str, flags: int, direct: DirectWriter | None = None) -> File:
        descriptor = self._with_descriptor(lambda: os.open(name, flags, 0o600, dir_fd=self._directory))
        file = LocalFile(name, descriptor, self._cache, direct, self._forget)
        self._files.add(file)
        return file

    def _release_pages(self, name: str, end: int) -> None:
        if sys.platform != "darwin":
            with suppress(OSError):  # it is only advice, and the file may be gone
                descriptor = os.open(name, os.O_RDONLY, dir_fd=self._directory)
                try:
                    os.posix_fadvise(descriptor, 0, end, os.POSIX_FADV_DONTNEED)
                finally:
                    os.close(descriptor)

    def _forget(self, file: LocalFile) -> None:
        self._files.remove(file)
        self._restock()

    def _restock(self) -> None:
        with suppress(OSError):
            while len(self._spares) < SPARE_DESCRIPTORS:
                self._spares.append(os.open(os.devnull, os.O_RDONLY))

    def _unlock(self) -> None:
        if self in _locked:
            _locked.remove(self)
            os.close(self._directory)


_locked: weakref.WeakSet[LocalDisk] = weakref.WeakSet()


def _leave_locks_to_parent() -> None:
    for disk in list(_locked):
        disk._unlock()


os.register_at_fork(after_in_child=_leave_locks_to_parent)
