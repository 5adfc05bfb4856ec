"""One running server, on a loopback port and a temporary folder of its own."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from benchmarks.errors import BenchmarkError
from benchmarks.servers import HOST, Server
from benchmarks.usage import Usage

START_TIMEOUT_SECONDS = 90


class ServerProcess:
    usage: Usage

    def __init__(self, server: Server, folder: Path, sync_delay_us: int) -> None:
        self.server = server
        self.folder = folder
        self._port = server.choose_port()
        self.address = f"{HOST}:{self._port}"
        self._traced = sync_delay_us > 0
        self._command = _slow_syncs(sync_delay_us) + server.prepare(folder, self._port)
        self._output = folder / "output.log"
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def running(self) -> bool:
        return self._process is not None

    @property
    def pid(self) -> int:
        assert self._process
        return self._process.pid

    def start(self) -> None:
        """Launch the server, and return once it accepts connections."""
        if not shutil.which(self._command[0]):
            raise BenchmarkError(f"{self._command[0]} is not installed")
        with self._output.open("ab") as output:
            self._process = subprocess.Popen(
                self._command, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
        self.usage = Usage(self._process.pid, include_root=not self._traced)
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(ConnectionRefusedError), socket.create_connection((HOST, self._port)):
                return
            time.sleep(0.005)
        raise BenchmarkError(f"{self.server.name} did not start")

    def kill(self) -> None:
        """kill -9."""
        if self._process is None:
            return
        # The server goes before strace does: a tracee outlives its tracer.
        for process in self.usage.processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.kill()
        self._process.wait()
        self._process = None

    def output(self) -> str:
        return self._output.read_text(errors="replace") if self._output.exists() else ""


@contextmanager
def prepared(server: Server, scratch: Path, sync_delay_us: int = 0) -> Iterator[ServerProcess]:
    """A server that is ready to start. It is killed, and its data deleted, on the way out."""
    with tempfile.TemporaryDirectory(prefix="plait-benchmark-", dir=scratch) as folder:
        process = ServerProcess(server, Path(folder), sync_delay_us)
        try:
            yield process
        except BenchmarkError as error:
            error.add_note(f"--- {server.name}'s last output ---\n{process.output()[-2000:]}")
            raise
        finally:
            process.kill()


def _slow_syncs(delay_us: int) -> list[str]:
    if not delay_us:
        return []
    syncs = "fsync,fdatasync"
    # With the seccomp filter no other call stops in strace, but only from a thread's first traced call on:
    # until then each costs some 25 µs. Every new thread calls set_robust_list, so that is traced too.
    return [
        *("strace", "--follow-forks", "--seccomp-bpf", "--output", os.devnull),
        *("-e", f"trace={syncs},set_robust_list", "-e", f"inject={syncs}:delay_exit={delay_us}"),
    ]
