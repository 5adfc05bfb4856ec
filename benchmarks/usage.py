"""CPU time and memory of some processes and their descendants. Peaks come from Linux's /proc."""

from contextlib import suppress
from pathlib import Path

import psutil

_GONE = (psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError)


def machine_cpu_seconds() -> float:
    times = psutil.cpu_times()
    return float(times.user + times.nice + times.system + times.steal)


class Usage:
    def __init__(self, *pids: int, include_root: bool = True) -> None:
        self._roots = [psutil.Process(pid) for pid in pids]
        self._include_root = include_root

    def processes(self) -> list[psutil.Process]:
        found = []
        for root in self._roots:
            with suppress(psutil.NoSuchProcess):
                descendants = root.children(recursive=True)
                found += [root, *descendants] if self._include_root else descendants
        return found

    def cpu_seconds(self) -> float:
        total = 0.0
        for process in self.processes():
            with suppress(*_GONE):
                times = process.cpu_times()
                total += times.user + times.system + times.children_user + times.children_system
        return total

    def resident_mb(self) -> float:
        return self._status_mb("VmRSS:")

    def peak_mb(self) -> float:
        """The kernel's high-water mark since `reset_peak`, which misses no spike as sampling would."""
        return self._status_mb("VmHWM:")

    def reset_peak(self) -> None:
        for process in self.processes():
            with suppress(*_GONE):
                Path(f"/proc/{process.pid}/clear_refs").write_text("5")

    def _status_mb(self, field: str) -> float:
        kib = 0
        for process in self.processes():
            with suppress(*_GONE):
                lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
                kib += sum(int(line.split()[1]) for line in lines if line.startswith(field))
        return kib * 1024 / 1e6
