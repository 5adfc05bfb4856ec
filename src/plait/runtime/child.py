"""A process that does not outlive its parent."""

import subprocess
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path

# Kills process $1 once its input ends, which happens however the parent dies.
_GUARD = 'read -r _; kill -9 "$1"'


class Child:
    """With `output`, it appends to that and has a session of its own, so that the parent decides what Ctrl-C
    stops. Without, it shares the parent's terminal and streams."""

    def __init__(self, command: Sequence[str], output: Path | None, environment: Mapping[str, str]) -> None:
        with output.open("ab") if output else nullcontext() as file:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL if output else None,
                stdout=file,
                stderr=file,
                env=environment,
                start_new_session=output is not None,
            )
            self._guard = subprocess.Popen(
                ["/bin/sh", "-c", _GUARD, "guard", str(self.process.pid)],
                stdin=subprocess.PIPE,
                stdout=file or subprocess.DEVNULL,
                stderr=file or subprocess.DEVNULL,
                start_new_session=True,
            )

    def kill(self) -> None:
        """Call it even if the process has ended, and soon, since its pid may be reused."""
        for process in (self._guard, self.process):
            with process:
                process.kill()
