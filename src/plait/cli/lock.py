"""`plait lock`."""

import os
import signal
import subprocess
import time
from contextlib import suppress
from datetime import timedelta
from typing import Annotated, Any

from cyclopts import Parameter

import plait
from plait.cli.failures import Misuse
from plait.cli.options import Namespace, Server, connect, misuse_if_invalid
from plait.cli.output import say
from plait.cli.units import parse_duration
from plait.runtime.child import Child

LOOK_SECONDS = 0.05
KILL_AFTER_SECONDS = 2.0
_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def lock(
    name: str,
    /,
    *command: Annotated[str, Parameter(allow_leading_hyphen=True)],
    timeout: Annotated[str | None, Parameter(metavar="DURATION")] = None,
    lease: Annotated[str, Parameter(metavar="DURATION")] = "10s",
    namespace: Namespace = "default",
    server: Server = None,
) -> int:
    """Run a command while holding a lock, and exit as it does: plait lock NAME -- COMMAND...

    The command finds the lock's fence in PLAIT_FENCE. If the lock is lost, the command is ended.

    Args:
        timeout: Give up, and exit with 1, unless the lock is had within this time: 0s, 30s, 5m.
        lease: How long the lock stays held after this process has died or been cut off.
    """
    if not command:
        raise Misuse("give the command to run, as in: plait lock NAME -- COMMAND...")
    if command[0].startswith("-"):
        raise Misuse(f"there is no option {command[0]}; see --help")
    patience = None if timeout is None else parse_duration(timeout)
    with connect(server, lease=(parse_duration(lease) or timedelta.max).total_seconds()) as log:
        with misuse_if_invalid():
            hold = (
                log.namespace(namespace)
                .lock(name)
                .hold(None if patience is None else patience.total_seconds())
            )
        with suppress(plait.NotFound):
            if holders := log.namespace(namespace).describe_object(name).holders:
                say(f"lock {name} is held by {holders[0].owner}")
        with hold as held:
            environment = os.environ | {"PLAIT_FENCE": str(held.fence), "PLAIT_NAMESPACE": namespace}
            signals: list[int] = []
            for number in _PASSED_ON:  # the lock must not be released while the command runs
                signal.signal(number, lambda number, _: signals.append(number))
            child = Child(command, None, environment, apart=not os.isatty(0))
            try:
                status = _outlast(child, held, signals)
            finally:
                child.kill()
            if held.lost.is_set():
                raise plait.LockLost(f"lock {name!r} was lost while the command ran, so another may have it")
    return status if status >= 0 else 128 - status


def _outlast(child: Child, held: plait.Held[Any], signals: list[int]) -> int:
    passed = 0
    while not held.lost.is_set() and child.process.poll() is None:
        for number in signals[passed:]:
            passed += 1
            if number != signal.SIGINT or not os.isatty(0):  # a terminal sends Ctrl-C to the command itself
                child.signal(number)
        with suppress(subprocess.TimeoutExpired):
            child.process.wait(LOOK_SECONDS)
    if signals or held.lost.is_set():  # what it has started must end too
        deadline, running = time.monotonic() + KILL_AFTER_SECONDS, child.signal(signal.SIGTERM)
        while running and time.monotonic() < deadline:
            time.sleep(LOOK_SECONDS)
            running = child.signal(0)
        child.signal(signal.SIGKILL)
    return child.process.wait()
