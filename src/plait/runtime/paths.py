"""Paths as people write them."""

from os import PathLike
from pathlib import Path

from plait.errors import Invalid


def expanded(path: str | PathLike[str]) -> Path:
    """With the home folder in place of a leading `~` or `~USER`."""
    try:
        return Path(path).expanduser()
    except (RuntimeError, ValueError):
        raise Invalid(f"{str(path)!r:.300} begins with a home folder that is not known") from None
