"""`plait truncate`."""

from contextlib import closing
from pathlib import Path

from plait.cli.output import say
from plait.log.truncation import truncate_at_damage
from plait.runtime.disk import LocalDisk
from plait.runtime.system import SystemRuntime


def truncate(dir: Path, /) -> None:
    """
    Args:
        dir: The data directory of a single server that refuses to start because its journal is damaged.
    """
    with closing(LocalDisk(dir, create=False)) as disk:
        tail, kept_as = truncate_at_damage(disk, SystemRuntime())
    say(f"the log now ends at position {tail}; what came after it is only in {dir / kept_as}")
