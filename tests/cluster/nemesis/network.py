"""Hosts in network namespaces on one bridge, and the partitions between them."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterable

CLIENTS = "clients"  # this process, in the bridge's own namespace
PROGRAMS = ("unshare", "mount", "ip", "nft", "etcd")
# With its own mounts and process ids too, so that however the run ends, the kernel removes all of it.
_UNSHARE = ("unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc")


def obstacle() -> str | None:
    """Why a run is not possible on this machine."""
    if missing := [program for program in PROGRAMS if not shutil.which(program)]:
        return f"{', '.join(missing)} must be installed"
    if os.geteuid():
        return "making network namespaces needs root"
    trial = subprocess.run([*_UNSHARE, "nft", "list", "ruleset"], capture_output=True, text=True)
    return f"namespaces cannot be made here: {trial.stderr.strip()}" if trial.returncode else None


def isolate() -> None:
    """Start this program anew in namespaces of its own. `--isolated` tells it that this is done."""
    os.execvp(_UNSHARE[0], [*_UNSHARE, sys.executable, *sys.orig_argv[1:], "--isolated"])


class Network:
    def __init__(self, hosts: Iterable[str]) -> None:
        if os.getpid() != 1 or [name for _, name in socket.if_nameindex()] != ["lo"]:
            raise RuntimeError("not isolated, so this would change the machine's own network")
        self._prefix = f"plait-{secrets.token_hex(4)}-"
        self.ips = {host: f"10.77.0.{n}" for n, host in enumerate([CLIENTS, *hosts], 1)}
        self._deaf: dict[str, set[str]] = {}  # by host: those whose packets it drops
        self._run(CLIENTS, "mount --no-mtab --types tmpfs tmpfs /run")  # where ip keeps the namespaces' names
        self._ip(CLIENTS, "link add hub type bridge", *self._bring_up(CLIENTS, "hub"))
        for host in list(self.ips)[1:]:
            name = self._prefix + host
            pair = f"link add {host} master hub up type veth peer name eth0 netns {name}"
            self._ip(CLIENTS, f"netns add {name}", pair)
            self._ip(host, *self._bring_up(host, "eth0"))

    def on(self, host: str) -> list[str]:
        """What to put before a command to run it on a host."""
        return [] if host == CLIENTS else ["ip", "netns", "exec", self._prefix + host]

    def block(self, senders: Iterable[str], receivers: Iterable[str]) -> None:
        """Drop packets in one direction, silently."""
        senders = set(senders)
        for host in receivers:
            if blocked := senders - {host}:
                self._deaf.setdefault(host, set()).update(blocked)
                sources = ", ".join(self.ips[sender] for sender in self._deaf[host])
                chain = f"type filter hook input priority 0; ip saddr {{ {sources} }} drop;"
                self._run(
                    host, "nft -f -", f"flush ruleset\ntable ip nemesis {{ chain in {{ {chain} }}; }}\n"
                )

    def split(self, side: Iterable[str], other: Iterable[str]) -> None:
        side, other = list(side), list(other)
        self.block(side, other)
        self.block(other, side)

    def heal(self) -> None:
        while self._deaf:
            self._run(self._deaf.popitem()[0], "nft flush ruleset")

    def _bring_up(self, host: str, link: str) -> list[str]:
        return [f"address add {self.ips[host]}/24 dev {link}", f"link set {link} up", "link set lo up"]

    def _ip(self, host: str, *commands: str) -> None:
        self._run(host, "ip -batch -", "\n".join(commands) + "\n")

    def _run(self, host: str, command: str, text: str = "") -> None:
        subprocess.run([*self.on(host), *command.split()], input=text, text=True, check=True)
