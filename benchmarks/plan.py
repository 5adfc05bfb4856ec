"""How long, how often and on which sides to measure."""

from dataclasses import dataclass
from pathlib import Path

from benchmarks.clusters import Cluster
from benchmarks.servers import Server


@dataclass(frozen=True)
class Plan:
    runs: int
    quick: bool
    scratch: Path
    only: frozenset[str] = frozenset()
    case_filter: str = ""
    stretch: float = 1.0  # lengthens runs and warm-ups

    @property
    def run_seconds(self) -> float:
        return self.stretch * (0.4 if self.quick else 1.0)

    @property
    def jvm_warmup_seconds(self) -> float:
        return self.stretch * (2.0 if self.quick else 10.0)

    def includes(self, server: Server | Cluster) -> bool:
        return not self.only or server.name.lower() in self.only

    def includes_case(self, case: str) -> bool:
        return self.case_filter.lower() in case.lower()
