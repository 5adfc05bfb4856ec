import os
import subprocess

import pytest

from tests.servers import PLAIT


class Shell:
    """Runs `plait` as a user would, in a folder of its own."""

    def __init__(self, folder):
        self.folder = folder
        self.environment = {k: v for k, v in os.environ.items() if not k.startswith("PLAIT_")}
        self.environment["PLAIT_HTTP"] = "off"
        self.started = []

    def start(self, *arguments, env=None, **streams):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = subprocess.Popen(
            [*PLAIT, *map(str, arguments)],
            cwd=self.folder,
            env=self.environment | (env or {}),
            **pipes | streams,
        )
        self.started.append(process)
        return process

    def run(self, *arguments, input=b"", status=0, **options):
        process = self.start(*arguments, **options)
        out, err = process.communicate(input if process.stdin else None)
        assert process.returncode == status, err
        assert b"Traceback" not in err
        return out, err.decode()

    def __call__(self, *arguments, **options):
        return self.run(*arguments, **options)[0]

    def fails(self, *arguments, status=1, **options):
        """The one line that a failure prints."""
        out, err = self.run(*arguments, status=status, **options)
        assert not out
        assert err.startswith("plait: ") and err.count("\n") == 1, err
        return err


@pytest.fixture
def shell(tmp_path):
    shell = Shell(tmp_path)
    yield shell
    for process in shell.started:
        with process:
            process.kill()


@pytest.fixture
def cli(shell, server):
    shell.environment["PLAIT_SERVER"] = server.address
    return shell
