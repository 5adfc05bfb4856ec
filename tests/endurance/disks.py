"""A small file system for each server, which can fill up, and whose files can be damaged."""

import os
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from random import Random

from tests.cluster.nemesis.cluster import Node

DISK_BYTES = 512 << 20


class Disks:
    """They are in memory, and end with the run's mount namespace."""

    def __init__(self, folder: Path, servers: Sequence[Node]) -> None:
        self._folder = folder
        self._mounts = {server: folder / f"{server.host}.disk" for server in servers}
        for server, mount in self._mounts.items():
            mount.mkdir()
            subprocess.run(["mount", "-n", "-t", "tmpfs", f"-osize={DISK_BYTES}", "tmpfs", mount], check=True)
            self.data(server).mkdir()
            (folder / server.host).symlink_to(self.data(server))

    def data(self, server: Node) -> Path:
        return self._mounts[server] / "data"

    def fill(self, server: Node, leaving: int) -> None:
        mount = self._mounts[server]
        with (mount / "ballast").open("ab") as ballast:
            while (excess := shutil.disk_usage(mount).free - leaving) > 0:
                try:
                    os.posix_fallocate(ballast.fileno(), ballast.seek(0, os.SEEK_END), excess)
                except OSError:  # the server took some meanwhile
                    continue

    def free(self) -> None:
        for mount in self._mounts.values():
            (mount / "ballast").unlink(missing_ok=True)

    def empty(self, server: Node) -> None:
        shutil.rmtree(self.data(server))
        self.data(server).mkdir()

    def keep(self) -> None:
        """Copy the data to where it outlasts the run."""
        for server in self._mounts:
            shutil.copytree(self.data(server), self._folder / f"{server.host}.kept")

    def unmount(self) -> None:
        subprocess.run(["umount", "-n", *self._mounts.values()], check=True)


def flip_a_bit(path: Path, random: Random) -> int:
    """Returns where. It spares the zeros that a journal has set aside, and what may be a torn write."""
    with path.open("r+b") as file:
        content = file.read().rstrip(b"\0")
        file.seek(at := random.randrange(len(content) * 9 // 10))
        file.write(bytes([content[at] ^ 1 << random.randrange(8)]))
    return at
