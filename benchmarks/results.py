"""Measurements, and the targets that they are held to."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Self


@dataclass(frozen=True)
class Sample:
    """One run. CPU time is in seconds for a million records, as the sides write different numbers."""

    records_per_second: float | None = None
    mb_per_second: float | None = None
    p50_ms: float | None = None
    p99_ms: float | None = None
    pause_ms: float | None = None
    cuts_per_second: float | None = None
    cut_kb: float | None = None
    server_cpu: float | None = None
    client_cpu: float | None = None
    server_mb: float | None = None
    client_mb: float | None = None
    first_ack_seconds: float | None = None
    recovery_seconds: float | None = None
    predicted_seconds: float | None = None
    job_cores: float | None = None
    other_cores: float | None = None
    """Cores kept busy by anything else. Much above zero, the run was disturbed."""

    @classmethod
    def median(cls, samples: Sequence[Self]) -> Self:
        columns = {field.name: [getattr(sample, field.name) for sample in samples] for field in fields(cls)}
        return cls(**{name: statistics.median(runs) for name, runs in columns.items() if None not in runs})


@dataclass(frozen=True)
class Result:
    """One side of one case."""

    case: str
    side: str
    durability: str
    runs: list[Sample]

    @property
    def median(self) -> Sample:
        return Sample.median(self.runs)

    def figure(self, name: str) -> float:
        return float(getattr(self.median, name))


@dataclass(frozen=True)
class Target:
    must: float
    aim: float | None = None
    at_most: bool = False
    unit: str = "x"


@dataclass(frozen=True)
class Verdict:
    case: str
    measure: str
    value: float
    target: Target

    @property
    def holds(self) -> bool:
        return self.value <= self.target.must if self.target.at_most else self.value >= self.target.must


@dataclass(frozen=True)
class Outcome:
    """One case of a row: every side's figures, and what they come to."""

    results: list[Result]
    verdicts: list[Verdict]
