"""Checks a history of reads and writes, timed by one machine's monotonic clock.

A read is stale if every write that could explain it was over before another began, and that other had
returned, or been read, before the read began. A write that never returned may land at any time.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from math import inf


@dataclass
class Write:
    size: int | None  # None deletes
    began: float
    landed_by: float = inf
    version: str | None = None


@dataclass
class Report:
    writes: int = 0
    reads: int = 0
    cached: int = 0
    stale: list = field(default_factory=list)
    mixed: list = field(default_factory=list)


def check(events):
    report, by_version, reads = Report(), {}, []
    by_path = defaultdict(lambda: [Write(None, -inf, -inf)])
    for event in sorted(events, key=lambda event: event["at"]):
        if event["kind"] == "begin":
            write = by_version[event["version"]] = Write(event["size"], event["at"], version=event["version"])
            by_path[event["path"]].append(write)
            continue
        if write := by_version.get(event.get("version")):
            write.landed_by = min(write.landed_by, event["at"])
        if event["kind"] == "end":
            report.writes += 1
        else:
            reads.append(event)
    for read in reads:
        report.reads += 1
        report.cached += read["cached"]
        writes = by_path[read["path"]]
        sources = [
            write
            for write in writes
            if write.size == read["size"]
            and read.get("version") in (None, write.version)
            and write.began < read["at"]
        ]
        newest_began = max(write.began for write in writes if write.landed_by < read["began"])
        if not (sources and read.get("whole", True)):
            report.mixed.append(read)
        elif all(source.landed_by < newest_began for source in sources):
            report.stale.append(read)
    return report
