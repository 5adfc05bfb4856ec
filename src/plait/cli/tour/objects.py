"""A lock passes on from a paused holder, whose fence then stops its write."""

import os
import signal
import sys

from rich.console import Console

import plait
from plait.cli.tour.trial import PATIENCE_SECONDS, Trial

LEASE_SECONDS = 1.0
REFUSED = 3  # the holder's exit status


def show(trial: Trial, console: Console) -> dict[str, bool]:
    holder = trial.start_python("-m", __name__)
    os.waitpid(holder.process.pid, os.WUNTRACED)  # until it has paused
    with plait.connect(trial.address) as log:
        report, first = log.reference("report"), log.reference("fence").get()
        console.print(f"   Process {holder.process.pid} takes a lock, with fence {first}.")
        console.print("   It is paused just before it writes.", style="bold red")
        with log.lock("nightly").hold(timeout=PATIENCE_SECONDS) as held:
            report.set("new", fence=held)
        console.print(f"   Its lease ends. Another takes the lock, with fence {held.fence}, and writes.")
        holder.signal(signal.SIGCONT)
        trial.wait("the lock's first holder", lambda: holder.process.poll() is not None)
        console.print("   The first wakes, and writes too.\n")
        return {
            "the late write was refused with LockLost": holder.process.returncode == REFUSED,
            "the second holder's value stands": report.get() == "new",
        }


def _hold_and_pause() -> None:
    with plait.connect(lease=LEASE_SECONDS) as log, log.lock("nightly").hold() as held:
        log.reference("fence").set(held.fence)
        os.kill(os.getpid(), signal.SIGSTOP)
        log.reference("report").set("stale", fence=held.fence)


if __name__ == "__main__":
    try:
        _hold_and_pause()
    except plait.LockLost:
        sys.exit(REFUSED)
