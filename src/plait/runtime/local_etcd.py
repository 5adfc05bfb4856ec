"""Real etcd processes on loopback, for tests, benchmarks and trying Plait out."""

import http.client
import os
import shutil
import socket
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Self

from plait.errors import Invalid, Unavailable
from plait.runtime.child import Child

START_SECONDS = 30


class LocalEtcd:
    """An etcd cluster with its data and output in `folder`. Entering waits until it serves.

    `arguments` go to every node. If they include `--cert-file`, the URLs are https://. A folder can be
    used again, with the same number of nodes: it remembers its ports.
    """

    def __init__(self, folder: str | Path, nodes: int = 1, arguments: Sequence[str] = ()) -> None:
        if nodes not in (1, 3):
            raise Invalid(f"a local etcd has 1 or 3 nodes, not {nodes}")
        if shutil.which("etcd") is None:
            raise Invalid(
                "etcd is not on PATH. Install it with `sudo apt install etcd-server` or `brew install etcd`"
            )
        self._folder = Path(folder)
        self._arguments = list(arguments)
        self._running: dict[int, Child] = {}
        ports = self._ports(3 * nodes)
        scheme = "https" if any(item.startswith("--cert-file") for item in arguments) else "http"
        self.urls = [f"{scheme}://127.0.0.1:{port}" for port in ports[0::3]]
        self._peers = [f"http://127.0.0.1:{port}" for port in ports[1::3]]
        self._health_ports = ports[2::3]  # plain HTTP, whatever the clients must use

    def __enter__(self) -> Self:
        try:
            self._start_all()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(self, node: int) -> None:
        """Start a node unless it runs. Does not wait, since alone it may have no quorum."""
        if node in self._running and self._running[node].process.poll() is None:
            return
        self.kill(node)
        command = [
            "etcd",
            f"--name=node{node}",
            f"--data-dir={self._folder / f'node{node}'}",
            f"--listen-client-urls={self.urls[node]}",
            f"--advertise-client-urls={self.urls[node]}",
            f"--listen-peer-urls={self._peers[node]}",
            f"--initial-advertise-peer-urls={self._peers[node]}",
            f"--listen-metrics-urls=http://127.0.0.1:{self._health_ports[node]}",
            "--initial-cluster=" + ",".join(f"node{i}={url}" for i, url in enumerate(self._peers)),
            "--pre-vote=true",  # the default from 3.5 on: a returning node does not depose the leader
            *self._arguments,
        ]
        # etcd takes settings from ETCD_*, and would reach its peers through a proxy.
        environment = {
            name: value
            for name, value in os.environ.items()
            if name == "ETCD_UNSUPPORTED_ARCH" or not name.startswith("ETCD_")
        } | {"NO_PROXY": "*"}
        self._running[node] = Child(command, self._output(node), environment)

    def kill(self, node: int) -> None:
        """End a node as a crash would, if it runs."""
        if child := self._running.pop(node, None):
            child.kill()

    def pid(self, node: int) -> int:
        return self._running[node].process.pid

    def wait_ready(self) -> None:
        """Wait until every started node serves."""
        deadline = time.monotonic() + START_SECONDS
        while waiting := [node for node in self._running if not self._healthy(node)]:
            ended = [node for node in waiting if self._running[node].process.poll() is not None]
            if ended or time.monotonic() > deadline:
                output = self._output((ended or waiting)[0])
                ending = output.read_text(errors="replace")[-1000:]
                raise Unavailable(f"etcd did not start. The end of {output}:\n{ending}", "consensus")
            time.sleep(0.02)

    def wipe(self) -> None:
        """Lose all data, and come back empty at the same URLs."""
        self.close()
        for node in range(len(self.urls)):
            with suppress(FileNotFoundError):
                shutil.rmtree(self._folder / f"node{node}")
        self._start_all()

    def close(self) -> None:
        for node in list(self._running):
            self.kill(node)

    def _start_all(self) -> None:
        for node in range(len(self.urls)):
            self.start(node)
        self.wait_ready()

    def _output(self, node: int) -> Path:
        return self._folder / f"node{node}.log"

    def _healthy(self, node: int) -> bool:
        try:
            with closing(http.client.HTTPConnection("127.0.0.1", self._health_ports[node], 1)) as connection:
                connection.request("GET", "/health")
                return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False

    def _ports(self, count: int) -> list[int]:
        # etcd stores its peers' addresses with its data, so they must not change.
        record = self._folder / "ports"
        if not record.exists():
            self._folder.mkdir(parents=True, exist_ok=True)
            with ExitStack() as stack:
                held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
                record.write_text(" ".join(str(each.getsockname()[1]) for each in held))
        ports = [int(port) for port in record.read_text().split()]
        if len(ports) != count:
            raise Invalid(f"{self._folder} holds an etcd of {len(ports) // 3} node(s), not {count // 3}")
        return ports
