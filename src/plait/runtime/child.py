"""A process that does not outlive its parent."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path

# Kills process or group $1 once its input ends, which happens however the parent dies.
_GUARD = 'read -r _; kill -s KILL -- "$1"'


class Child:
    """It appends to `output`, or else shares its parent's streams.

    `apart`, it has its own session: the parent decides what Ctrl-C stops, and can signal all it starts.
    """

    def __init__(
        self,
        command: Sequence[str],
        output: Path | None,
        environment: Mapping[str, str],
        *,
        apart: bool = True,
    ) -> None:
        with output.open("ab") if output else nullcontext() as file:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL if output else None,
                stdout=file,
                stderr=file,
                env=environment,
                start_new_session=apart,
            )
            self._target = -self.process.pid if apart else self.process.pid
            self._guard = subprocess.Popen(
                ["/bin/sh", "-c", _GUARD, "guard", str(self._target)],
                stdin=subprocess.PIPE,
                stdout=file or subprocess.DEVNULL,
                stderr=file or subprocess.DEVNULL,
                start_new_session=True,
            )

    def signal(self, number: int) -> bool:
        """Returns whether there was any process to get it."""
        if self.process.poll() is not None and self._target > 0:
            return False
        try:
            os.kill(self._target, number)
        except (ProcessLookupError, PermissionError):
            return False
        return True

    def kill(self) -> None:
        """Call it even if the process has ended, and soon, since its pid may be reused."""
        for process in (self._guard, self.process):
            with process:
                process.kill()
