"""The processes under test: `plait serve` and etcd, each on a host of its own."""

import asyncio
import os
import re
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from tests.cluster.nemesis.history import History
from tests.cluster.nemesis.network import Network

ETCD_HOSTS = ("etcd0", "etcd1", "etcd2")
STOP_SECONDS = 15


class Node:
    """One host's process. Ending by itself, or failing to stop cleanly, goes into the history."""

    def __init__(self, host: str, address: str, command: list[str], folder: Path, history: History) -> None:
        self.host = host
        self.address = address
        self.output = folder / f"{host}.log"
        self._command = command
        self._history = history
        self._process: subprocess.Popen[bytes] | None = None
        self._output_at_start = 0

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    async def has_joined(self) -> bool:
        """Whether it has since its last start."""
        return b"joined the cluster" in self.output.read_bytes()[self._output_at_start :]

    async def has_left(self) -> bool:
        """Whether it has ended by itself with status 0, as a removed server does."""
        if self._process and self._process.poll() == 0:
            self._process = None
        return not self._process

    def revive(self) -> None:
        """Start it, or let it go on if it is paused."""
        self._note_exit()
        if self._process:
            self._process.send_signal(signal.SIGCONT)
            return
        environment = {k: v for k, v in os.environ.items() if not k.startswith(("PLAIT_", "ETCD_"))}
        with self.output.open("ab") as output:
            self._output_at_start = output.tell()
            self._process = subprocess.Popen(
                self._command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=environment | {"NO_PROXY": "*"},
            )

    def pause(self) -> None:
        if self._process:
            self._process.send_signal(signal.SIGSTOP)

    def kill(self) -> None:
        self._note_exit()
        if process := self._process:
            self._process = None
            process.kill()
            process.wait()

    async def stop(self) -> None:
        self._note_exit()
        if process := self._process:
            process.terminate()
            process.send_signal(signal.SIGCONT)
            try:
                status = await asyncio.to_thread(process.wait, STOP_SECONDS)
                # A server that has yet to log a line is still importing, and cannot catch the signal.
                importing = self.address and self.output.stat().st_size == self._output_at_start
                if status == 0 or (importing and status == -signal.SIGTERM):
                    self._process = None
            except subprocess.TimeoutExpired:
                self._history.failures.append(f"{self.host} did not stop within {STOP_SECONDS} s of SIGTERM")
            self.kill()

    def _note_exit(self) -> None:
        if self._process and (status := self._process.poll()) is not None:
            self._process = None
            last = self.output.read_text(errors="replace")[-300:].strip()
            self._history.failures.append(f"{self.host} exited with status {status}: {last}")


class Cluster:
    def __init__(
        self, folder: Path, servers: int, bug: str | None, history: History, more_hosts: Sequence[str] = ()
    ) -> None:
        hosts = [f"plait{n}" for n in range(servers)]
        self.network = network = Network([*hosts, *ETCD_HOSTS, *more_hosts])
        self._history = history
        peers = {host: f"http://{network.ips[host]}:2380" for host in ETCD_HOSTS}
        self.etcd = []
        for host, peer in peers.items():
            url = f"http://{network.ips[host]}:2379"
            command = [
                *("etcd", f"--name={host}", f"--data-dir={folder / host}", "--pre-vote=true"),
                *(f"--listen-client-urls={url}", f"--advertise-client-urls={url}"),
                *(f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"),
                "--initial-cluster=" + ",".join(map("=".join, peers.items())),
            ]
            self.etcd.append(Node(host, url, network.on(host) + command, folder, history))
        program = ["-m", "tests.cluster.nemesis.bugs", bug] if bug else ["-m", "plait"]
        self.servers = []
        for host in hosts:
            address = f"{network.ips[host]}:9092"
            command = [
                *(sys.executable, *program, "serve", "--data", str(folder / host), "--listen", address),
                *("--insecure", "--etcd", ",".join(node.address for node in self.etcd)),
            ]
            self.servers.append(Node(host, address, network.on(host) + command, folder, history))
        self.addresses = [server.address for server in self.servers]

    def at(self, address: str) -> Node:
        return self.servers[self.addresses.index(address)]

    def others(self, *nodes: Node) -> list[Node]:
        return [server for server in self.servers if server not in nodes]

    def heal(self) -> None:
        self.network.heal()
        for node in (*self.etcd, *self.servers):
            node.revive()

    def close(self) -> None:
        for node in (*self.servers, *self.etcd):
            node.kill()
        for server in self.servers:
            output = server.output.read_text(errors="replace") if server.output.exists() else ""
            if "Traceback" in output:
                self._history.failures.append(f"there is a traceback in {server.output}")
            if halt := re.search("halting: (.*)", output):
                self._history.forks.append(f"{server.host} halted: {halt[1]}")


def hosts(*nodes: Node) -> list[str]:
    return [node.host for node in nodes]
