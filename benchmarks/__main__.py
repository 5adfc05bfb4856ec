"""Measure Plait beside its peers, and print the figures as Markdown."""

import argparse
import compileall
import json
import resource
import signal
import sys
import time
from pathlib import Path

import plait
from benchmarks import report
from benchmarks.errors import BenchmarkError
from benchmarks.plan import Plan
from benchmarks.results import Outcome
from benchmarks.rows import ROWS


def main() -> int:
    arguments = _parse_arguments()
    plan = Plan(
        runs=arguments.runs or (1 if arguments.quick else 3),
        quick=arguments.quick,
        scratch=arguments.scratch,
        only=frozenset(arguments.only),
        case_filter=arguments.case,
    )
    compileall.compile_dir(plait.__path__[0], quiet=2)  # as an install does, and a checkout may not
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped then too
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # for many connections
    print(f"{report.machine()}. Runs to a median: {plan.runs}. CPU s/M is CPU seconds a million records.")
    rows: dict[str, object] = {}
    failed = False
    for name in arguments.rows or ROWS:
        outcomes, completed = _run_row(name, plan)
        failed |= not completed
        print(f"\n### {name}: {ROWS[name].title}\n\n{report.markdown(outcomes)}", flush=True)
        rows[name] = report.as_json(outcomes) | {"completed": completed}
        if arguments.json:
            document = {"machine": report.machine(), "quick": plan.quick, "rows": rows}
            arguments.json.write_text(json.dumps(document, indent=2) + "\n")
    return int(failed)


def _run_row(name: str, plan: Plan) -> tuple[list[Outcome], bool]:
    """A row that fails keeps the cases it finished, and doesn't stop the rows after it."""
    print(f"{name}...", file=sys.stderr)
    started = time.monotonic()
    outcomes: list[Outcome] = []
    try:
        for outcome in ROWS[name].run(plan):
            outcomes.append(outcome)
    except BenchmarkError as error:
        print(f"{name} failed: {error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        return outcomes, False
    print(f"{name} took {time.monotonic() - started:.0f} s", file=sys.stderr)
    return outcomes, True


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"{', '.join(ROWS)}; all by default")
    parser.add_argument("--quick", action="store_true", help="one short run, little warm-up; not to publish")
    parser.add_argument("--runs", type=int, metavar="N", help="runs to take the median of (default 3)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every run's figures here")
    parser.add_argument(
        "--only",
        action="append",
        default=[],
        choices=("plait", "kafka", "redis", "nats", "etcd", "hazelcast", "quix", "bytewax", "pathway"),
        help="measure only this system; may be repeated",
    )
    parser.add_argument(
        "--case", default="", metavar="TEXT", help="in rows that compare sides, only cases with TEXT"
    )
    parser.add_argument(
        "--scratch",
        type=Path,
        default=Path("/var/tmp"),  # /tmp is often in memory, where a sync costs nothing
        metavar="DIR",
        help="a folder on the disk to measure (default %(default)s)",
    )
    arguments = parser.parse_args()
    if unknown := [row for row in arguments.rows if row not in ROWS]:
        parser.error(f"no row {unknown[0]}; choose from {', '.join(ROWS)}")
    if arguments.runs is not None and arguments.runs < 1:
        parser.error("--runs must be at least 1")
    if not arguments.scratch.is_dir():
        parser.error(f"{arguments.scratch} is not a folder")
    if sys.platform != "linux":
        parser.error("the benchmarks need Linux, for /proc and strace")
    return arguments


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
