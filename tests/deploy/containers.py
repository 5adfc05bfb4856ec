"""Runs a container's command without Docker: on a host of its own, as the image's user, with its mounts."""

import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PATH = f"{Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/bin"

_DOCKERFILE = (ROOT / "deploy/Dockerfile").read_text().replace("\\\n", "")
_IMAGE = dict(re.findall(r"^([A-Z]+) (.*)", _DOCKERFILE, re.MULTILINE))
USER = int(_IMAGE["USER"].partition(":")[0])
ENTRYPOINT, CMD = json.loads(_IMAGE["ENTRYPOINT"]), json.loads(_IMAGE["CMD"])
ENV = dict(pair.split("=") for pair in _IMAGE["ENV"].split())
VOLUME = _IMAGE["VOLUME"]


def volume(path):
    if not path.exists():
        path.mkdir(mode=0o700)
        os.chown(path, USER, USER)
    return path


@dataclass
class Container:
    """`enter` puts a command on its host. `mounts` has, by target, the source and whether it is read-only."""

    name: str
    enter: list[str]
    hosts: Path
    command: list[str]
    environment: dict[str, str]
    mounts: dict[str, tuple[Path, bool]]
    process: subprocess.Popen | None = None

    def prefix(self):
        box = ["bwrap", "--unshare-uts", "--hostname", self.name, "--dev", "/dev", "--proc", "/proc"]
        for path in ("/usr", "/bin", "/lib", "/lib64", sys.base_prefix, sys.prefix, ROOT / "src"):
            box += ["--perms", "0755", "--dir", path, "--ro-bind-try", path, path]
        for target, (source, read_only) in ({"/etc/hosts": (self.hosts, True)} | self.mounts).items():
            box += ["--dir", Path(target).parent, "--ro-bind" if read_only else "--bind", source, target]
        user = ["setpriv", f"--reuid={USER}", f"--regid={USER}", "--clear-groups", "--no-new-privs"]
        variables = [f"{name}={value}" for name, value in (self.environment | {"PATH": PATH}).items()]
        return [*self.enter, *map(str, box), "--remount-ro", "/", *user, "env", "-i", *variables]

    def start(self):
        self.process = subprocess.Popen([*self.prefix(), *self.command], stdin=subprocess.DEVNULL)

    def stop(self):
        [child] = Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children").read_text().split()
        subprocess.run(["kill", child], check=True)
        assert (status := self.process.wait(30)) == 0, f"{self.name} stopped with status {status}"

    def run(self, *command):
        return subprocess.run(
            [*self.prefix(), *(command or self.command)], stdin=subprocess.DEVNULL
        ).returncode
