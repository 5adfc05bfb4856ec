"""A `plait serve` process that another command runs."""

import os
import re
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from plait.runtime.child import Child

STOP_SECONDS = 5.0


class LocalServer:
    """Its data is in `data`, and its output beside that. It keeps its port across restarts."""

    def __init__(self, data: Path, port: int, arguments: Sequence[str] = ()) -> None:
        self.address = f"127.0.0.1:{port}"
        self.output = data.with_suffix(".log")
        self._command = [sys.executable, "-P", "-m", "plait", "serve", "--data", str(data), *arguments]
        self._child: Child | None = None
        self._output_from = 0  # where the present run's begins

    @property
    def pid(self) -> int:
        assert self._child
        return self._child.process.pid

    def start(self) -> None:
        environment = {name: value for name, value in os.environ.items() if not name.startswith("PLAIT_")}
        self._output_from = self.output.stat().st_size if self.output.exists() else 0
        self._child = Child([*self._command, "--listen", self.address], self.output, environment)

    def is_listening(self) -> bool:
        if found := re.search(r"listening on (\S+) ", self.said()):
            self.address = found[1]
        return found is not None

    def dashboard(self) -> str | None:
        found = re.search(r"dashboard and metrics at (\S+)", self.said())
        return found[1] if found else None

    def exit_status(self) -> int | None:
        """None while it runs; negative after a signal."""
        assert self._child
        if (status := self._child.process.poll()) is not None:
            self._child.kill()
        return status

    def said(self) -> str:
        return self.output.read_bytes()[self._output_from :].decode(errors="replace")

    def last_words(self) -> str:
        return self.said().strip().rpartition("\n")[2].removeprefix("plait: ")

    def ask_to_stop(self) -> None:
        if self._child:
            self._child.process.terminate()

    def wait_or_kill(self) -> None:
        if self._child:
            with suppress(subprocess.TimeoutExpired):
                self._child.process.wait(STOP_SECONDS)
        self.kill()

    def kill(self) -> None:
        if self._child:
            self._child.kill()
