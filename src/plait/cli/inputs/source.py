"""A file or a pipe, read in large pieces without holding a slow writer's lines back."""

import os
import select
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager
from io import FileIO

from plait.cli.failures import BadInput, Unreadable, describe

STDIN = "-"
PIECE_BYTES = 2 << 20
# A pipe holds little, so one read of it would make for small appends. These bound the wait for more.
PAUSE_SECONDS = 0.002
GATHER_SECONDS = 0.05


class Source:
    def __init__(self, path: str) -> None:
        self._target = 0 if path == STDIN else path
        self.name = "standard input" if path == STDIN else path
        with self.blamed():
            found = os.stat(self._target)  # noqa: PTH116 (it may be a descriptor)
        if stat.S_ISDIR(found.st_mode):
            raise Unreadable(f"{self.name}: is a directory")
        self.rereadable = stat.S_ISREG(found.st_mode)
        self.is_terminal = path == STDIN and os.isatty(0)
        self.size = found.st_size
        self.bytes_read = 0

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Put this source's name to a failure."""
        try:
            yield
        except BadInput as error:
            raise Unreadable(f"{self.name}, {error}") from None
        except OSError as error:
            reason = describe(OSError(error.errno, error.strerror))
            raise Unreadable(f"{self.name}: {reason}") from None

    def pieces(self, *, rewind: bool = False) -> Iterator[bytes]:
        """With `rewind`, a redirected standard input is left where it was, to be read again."""
        self.bytes_read = 0
        with FileIO(self._target, closefd=self._target != 0) as file:
            start = file.tell() if rewind else 0
            ended = False
            while not ended:
                piece, ended = _gather(file)
                self.bytes_read += len(piece)
                yield piece
            if rewind:
                file.seek(start)


def _gather(file: FileIO) -> tuple[bytes, bool]:
    """What comes without a pause, and whether the input ended after it."""
    parts: list[bytes] = []
    room = PIECE_BYTES
    select.select([file], [], [])
    deadline = time.monotonic() + GATHER_SECONDS
    while part := os.read(file.fileno(), room):
        parts.append(part)
        room -= len(part)
        if not room or time.monotonic() > deadline or not select.select([file], [], [], PAUSE_SECONDS)[0]:
            break
    return b"".join(parts), not part
