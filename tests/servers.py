"""Real `plait serve` processes for tests."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

PLAIT = [sys.executable, "-m", "plait"]

_WITH_LIMITS = """
import plait.cli, plait.server.settings as s
from plait.storage.limits import Limits
original = s.Settings.__init__
limits = Limits(**%r)
s.Settings.__init__ = lambda self, *args, **kwargs: original(self, *args, **{**kwargs, "limits": limits})
plait.cli.main()
"""


def plait_with_limits(**limits):
    """A command like PLAIT, whose server has these of its `Limits` changed."""
    return [sys.executable, "-c", _WITH_LIMITS % limits]


def require_program(name):
    """The program's path. Without it the test is skipped, except in CI, where it fails."""
    path = shutil.which(name)
    if path is None:
        if os.environ.get("CI"):
            pytest.fail(f"{name} is required in CI")
        pytest.skip(f"{name} is not installed")
    return path


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition did not come true in time"
        time.sleep(0.02)
    return result


class Server:
    """A server process that keeps its port across restarts."""

    def __init__(self, folder: Path, *arguments, command=PLAIT):
        self.data = folder / "data"
        self.address = "127.0.0.1:0"
        self.process = None
        self._output = folder / "server.log"
        self._arguments = arguments
        self._command = command

    def start(self):
        return self.launch().wait_listening()

    def launch(self):
        command = [*self._command, "serve", "--data", self.data, "--listen", self.address, *self._arguments]
        with self._output.open("w") as output:
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        return self

    def wait_listening(self):
        def listening():
            assert self.process.poll() is None, self.output()
            return re.search(r"listening on (127\.0\.0\.1:\d+)", self.output())

        self.address = wait_until(listening)[1]
        return self

    def output(self):
        return self._output.read_text()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        return self.process.wait(30)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()
