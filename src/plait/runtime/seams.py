"""What Plait asks of a machine."""

import asyncio
import errno
import os
import ssl
from collections.abc import Callable, Sequence
from random import Random
from typing import Protocol, TypeVar

T = TypeVar("T")
Buffer = bytes | bytearray | memoryview


class HungUpOnTls(OSError):
    def __init__(self) -> None:
        super().__init__("it hung up on TLS, so it may have no certificate")


def is_out_of_space(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def reason_of(error: Exception) -> str:
    """Why a connection failed, in a few words."""
    if isinstance(error, ssl.SSLError):  # its errno is OpenSSL's own
        words = getattr(error, "verify_message", None) or getattr(error, "reason", None) or "TLS has failed"
        return words.replace("_", " ").lower() if words.isupper() else words.rstrip(".")
    number = getattr(error, "errno", None) or 0
    return os.strerror(number).lower() if number > 0 else str(error) or "timed out"


class File(Protocol):
    """An open file. Calls block and raise OSError. Nothing is durable before `sync`."""

    def read(self, at: int, size: int) -> bytes:
        """Return fewer than `size` bytes only at the end of the file."""

    def write(self, at: int, pieces: Sequence[Buffer]) -> None:
        """Write all the pieces end to end. After an error, any prefix of them may be in the file."""

    def allocate(self, size: int) -> None:
        """Grow to `size` with zeros, and take the space now so that writes there cannot run out."""

    def truncate(self, size: int) -> None: ...

    def size(self) -> int: ...

    def sync(self) -> None:
        """After an error, unsynced bytes may be lost though reads still show them."""

    def close(self) -> None: ...


class Disk(Protocol):
    """One flat, locked directory. New, renamed and removed names are durable after `sync_names`."""

    def open(self, name: str, *, write: bool = False) -> File: ...

    def create(self, name: str) -> File:
        """Open an empty file for writing, in place of any of that name."""

    def names(self) -> list[str]: ...

    def rename(self, old: str, new: str) -> None: ...

    def remove(self, name: str) -> None: ...

    def sync_names(self) -> None: ...

    def space(self) -> tuple[int, int]:
        """Free and total bytes."""

    def identity(self) -> int:
        """A number that the directory keeps when it is renamed, and that a copy is unlikely to have."""

    def whereabouts(self) -> str:
        """The host and the mount point. A snapshot of the disk keeps `identity`, but seldom these."""

    async def run(self, job: Callable[[], T], *, brief: bool = False) -> T:
        """Run a job that makes the blocking calls above, without holding up the event loop.

        A `brief` job is small enough that it may run at once, on the loop, while the disk is fast.
        """

    def close(self) -> None:
        """Wait for running jobs, close the files still open, and give up the lock."""


class Listener(Protocol):
    @property
    def port(self) -> int: ...

    def close(self) -> None: ...


class Runtime(Protocol):
    @property
    def random(self) -> Random: ...

    def now_ms(self) -> int:
        """The wall clock, which may jump."""

    async def listen(self, host: str, port: int, accept: Callable[[], asyncio.Protocol]) -> Listener: ...

    async def connect(self, host: str, port: int, protocol: asyncio.Protocol) -> None:
        """Connect `protocol`, or raise OSError."""
