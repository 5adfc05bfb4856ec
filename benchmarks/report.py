"""Outcomes as Markdown tables and as JSON."""

import os
import platform
from collections.abc import Iterable, Sequence
from dataclasses import asdict

import psutil

from benchmarks.results import Outcome, Result, Verdict

_HEADINGS = {
    "records_per_second": "Records/s",
    "mb_per_second": "MB/s",
    "cuts_per_second": "Cuts/s",
    "p50_ms": "p50 ms",
    "p99_ms": "p99 ms",
    "pause_ms": "Longest pause ms",
    "cut_kb": "Cut KB",
    "first_ack_seconds": "First ack s",
    "recovery_seconds": "Recovery s",
    "predicted_seconds": "Predicted s",
    "job_cores": "Job's cores",
    "server_cpu": "Server CPU s/M",
    "client_cpu": "Client CPU s/M",
    "server_mb": "Server MB",
    "client_mb": "Client MB",
    "other_cores": "Other cores busy",
}


def machine() -> str:
    return (
        f"{os.cpu_count()} {platform.machine()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB, "
        f"{platform.system()}, Python {platform.python_version()}"
    )


def markdown(outcomes: Sequence[Outcome]) -> str:
    tables = []
    if results := [result for outcome in outcomes for result in outcome.results]:
        tables.append(_results_table(results))
    if verdicts := [verdict for outcome in outcomes for verdict in outcome.verdicts]:
        tables.append(_verdicts_table(verdicts))
    return "\n\n".join(tables)


def as_json(outcomes: Sequence[Outcome]) -> dict[str, object]:
    return {
        "results": [asdict(r) | {"median": asdict(r.median)} for each in outcomes for r in each.results],
        "verdicts": [asdict(v) | {"holds": v.holds} for each in outcomes for v in each.verdicts],
    }


def _results_table(results: Sequence[Result]) -> str:
    medians = [asdict(result.median) for result in results]
    figures = [name for name in _HEADINGS if any(median[name] is not None for median in medians)]
    return _table(
        ["Case", "Side", "Durability", *(_HEADINGS[name] for name in figures)],
        (
            [result.case, result.side, result.durability, *(_number(median[name]) for name in figures)]
            for result, median in zip(results, medians, strict=True)
        ),
    )


def _verdicts_table(verdicts: Sequence[Verdict]) -> str:
    return _table(["Case", "Measure", "Value", "Must reach", "Aim", "Holds"], map(_verdict_cells, verdicts))


def _verdict_cells(verdict: Verdict) -> list[str]:
    target = verdict.target
    bound = "at most " if target.at_most else ""
    return [
        verdict.case,
        verdict.measure,
        _number(verdict.value) + target.unit,
        f"{bound}{target.must:g}{target.unit}",
        f"{target.aim:g}{target.unit}" if target.aim else "",
        "yes" if verdict.holds else "**no**",
    ]


def _table(headings: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (headings, ["---"] * len(headings), *rows))


def _number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
