"""Files that hold keys and passwords."""

import logging
import os
import stat
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Generic, TypeVar

from plait.errors import Error, Invalid
from plait.runtime.seams import reason_of

LOOK_SECONDS = 1.0

logger = logging.getLogger("plait")

T = TypeVar("T")


def check_private(path: str | Path, what: str) -> None:
    with suppress(OSError):  # whoever reads it will say why it cannot
        if (mode := Path(path).stat().st_mode) & stat.S_IROTH and stat.S_ISREG(mode):
            raise Invalid(f"every user of this machine can read {what} in {path}; run `chmod o-r` on it")


def read_secret(path: str | Path, what: str) -> str:
    check_private(path, what)
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise Invalid(f"cannot read {what} in {path}: {reason_of(error)}") from None
    except UnicodeError:
        raise Invalid(f"{what} in {path} is not UTF-8") from None


def read_password(path: str | Path, what: str = "the password") -> str:
    return read_secret(path, what).rstrip("\r\n")


def write_whole(path: Path, data: bytes, *, private: bool = True) -> None:
    """A reader sees the old file or the new one, and nobody else ever sees a private one."""
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=f".{path.name}.", delete=False) as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    if not private:
        Path(file.name).chmod(0o644)
    Path(file.name).replace(path)


class Reloaded(Generic[T]):
    """What `load` makes of some files. It is made again when they change, and kept if that fails."""

    def __init__(self, paths: Sequence[str | None], load: Callable[[], T]) -> None:
        self._paths = [Path(path) for path in paths if path]
        self._load = load
        self._looked, self._seen = time.monotonic(), self._stamps()
        self._value = load()
        self.failure: str | None = None

    def __call__(self) -> T:
        if (now := time.monotonic()) - self._looked >= LOOK_SECONDS:
            self._looked = now
            if (stamps := self._stamps()) != self._seen or self.failure:
                self._seen = stamps
                self._reload()
        return self._value

    def _reload(self) -> None:
        try:
            self._value, self.failure = self._load(), None
            logger.info("reloaded %s", ", ".join(map(str, self._paths)))
        except Error as error:
            if self.failure != str(error):
                logger.warning("%s; what was loaded before stays in use", error)
            self.failure = str(error)

    def _stamps(self) -> list[tuple[int, int]] | None:
        try:
            return [(found.st_ino, found.st_ctime_ns) for found in map(Path.stat, self._paths)]
        except OSError:
            return None
