"""/metrics, in Prometheus's text format. docs/monitoring.md says what each one means."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from itertools import accumulate
from typing import TypeVar, get_args

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

import plait
from plait.dashboard.messages import Response
from plait.dashboard.reports import all_jobs
from plait.errors import Layer
from plait.jobs.summary import JobInfo
from plait.wire.counts import BOUNDS_SECONDS, Counts

T = TypeVar("T")

_process = ProcessCollector(registry=None)


class _Scrape(Collector):
    def __init__(self, metrics: Iterable[Metric]) -> None:
        self._metrics = metrics

    def collect(self) -> Iterable[Metric]:
        return self._metrics


async def scrape(log: plait.AsyncLog, server: str) -> Response:
    """A part that cannot be read is left out, since the others matter most during an outage."""
    parts = {
        "server": _part(log.counts(server), _of_server),
        "cluster": _part(log.status(server), _of_cluster),
        "topics": _part(log.topics(), _of_topics),
        "groups": _part(log.groups(), _of_groups),
        "jobs": _part(all_jobs(log), _of_jobs),
    }
    found = dict(zip(parts, await asyncio.gather(*parts.values()), strict=True))
    read = {(part,): metrics is not None for part, metrics in found.items()}
    metrics = [
        _gauges("build_info", "The release.", "version", {(plait.__version__,): 1}),
        _gauges("scrape_ok", "Whether this part of the metrics could be read.", "part", read),
        *_process.collect(),
        *(metric for part in found.values() for metric in part or ()),
    ]
    return Response(generate_latest(_Scrape(metrics)), CONTENT_TYPE_PLAIN_0_0_4)


async def _part(report: Awaitable[T], convert: Callable[[T], Iterator[Metric]]) -> list[Metric] | None:
    try:
        return list(convert(await report))
    except plait.Denied:
        raise
    except plait.Error:
        return None


def _of_server(counts: Counts) -> Iterator[Metric]:
    yield _gauge("ready", "Whether /readyz answers 200.", counts.ready)
    yield _gauge("uptime_seconds", "Since the server recovered its log.", counts.uptime_seconds)
    yield _gauge("connections", "Open connections of clients and other servers.", counts.connections)
    yield _counter("appended_records", "Records that this server has acknowledged.", counts.records)
    yield _counter("appended_bytes", "Bytes of the batches that it has acknowledged.", counts.bytes)
    yield _counter("received_bytes", "Bytes received on the clients' port.", counts.received_bytes)
    yield _counter("sent_bytes", "Bytes sent on the clients' port.", counts.sent_bytes)
    refusals = CounterMetricFamily("plait_refused_batches", "Batches that it has refused.", labels=["error"])
    for error, count in counts.refusals.items():
        refusals.add_metric([error], count)
    yield refusals
    bounds = [*(f"{bound:g}" for bound in BOUNDS_SECONDS), "+Inf"]
    yield HistogramMetricFamily(
        "plait_append_duration_seconds",
        "From an append request's arrival until it is durable and ordered, or refused.",
        list(zip(bounds, accumulate(counts.durations), strict=True)),
        counts.append_seconds,
    )


def _of_cluster(status: plait.Status) -> Iterator[Metric]:
    yield _gauge("writable", "Whether appends can succeed now.", status.writable)
    layers = Counter(problem.layer for problem in status.problems)
    problems = {(layer,): layers[layer] for layer in get_args(Layer)}
    yield _gauges("problems", "The problems that `plait status` names.", "layer", problems)
    yield _counter("cuts", "Cuts committed.", status.cut)
    yield _gauge("tail_position", "The next position to be given.", status.tail)
    yield _gauge("unordered_records", "Records that wait here for a cut.", status.unordered_records)
    yield _gauge("open_shards", "Shards that take appends.", status.open_shards)
    yield _gauge("replicas", "Copies kept of each record.", status.replicas)
    yield _gauge("topics", "Topics.", status.topics)
    yield _gauge("partitions", "Partitions of all topics.", status.partitions)

    def by_server(name: str, meaning: str, value: Callable[[plait.ServerInfo], float | None]) -> Metric:
        return _gauges(f"server_{name}", meaning, "server", {(s.address,): value(s) for s in status.servers})

    yield by_server("up", "Whether it is heard.", lambda s: s.state != "down" and s.lag_cuts is not None)
    yield by_server("is_sequencer", "Whether it is the sequencer.", lambda s: s.address == status.sequencer)
    yield by_server("lag_cuts", "How far it is behind in applying the order.", lambda s: s.lag_cuts)
    yield by_server(
        "clock_skew_seconds",
        "How far its clock is ahead.",
        lambda s: None if s.clock_skew_ms is None else s.clock_skew_ms / 1000,
    )
    yield by_server("stored_bytes", "Bytes that the log takes on its disk.", lambda s: s.stored_bytes)
    yield by_server("free_bytes", "Bytes free on its disk.", lambda s: s.free_bytes)
    yield by_server("cold_bytes", "Bytes that it has moved to the bucket.", lambda s: s.cold_bytes)


def _of_topics(topics: list[plait.TopicInfo]) -> Iterator[Metric]:
    topics = [topic for topic in topics if not topic.stale]
    ends = {(t.name,): sum(p.end_offset for p in t.partitions) for t in topics}
    sizes = {(t.name,): sum(p.bytes for p in t.partitions) for t in topics}
    yield _gauges("topic_end_offset", "The sum of its partitions' end offsets.", "topic", ends)
    yield _gauges("topic_bytes", "The size of one copy of its kept batches.", "topic", sizes)


def _of_groups(groups: list[plait.GroupInfo]) -> Iterator[Metric]:
    lags = Counter[tuple[str, ...]]()
    for group in groups:
        for offset in group.offsets:
            lags[group.name, offset.topic] += offset.lag
    for key in {(group.name, o.topic) for group in groups for o in group.offsets if o.stale}:
        del lags[key]
    members = {(group.name,): len(group.members) for group in groups}
    yield _gauges("group_lag_records", "Records that it has yet to commit.", "group topic", lags)
    yield _gauges("group_members", "Its members.", "group", members)


def _of_jobs(found: tuple[list[JobInfo], list[str]]) -> Iterator[Metric]:
    jobs, unreadable = found

    def by_job(name: str, meaning: str, value: Callable[[JobInfo], float | None]) -> Metric:
        return _gauges(f"job_{name}", meaning, "stream_job", {(job.name,): value(job) for job in jobs})

    # Prometheus keeps the label "job" for itself.
    states, modes = {(j.name, j.state): 1 for j in jobs}, {(j.name, j.mode): 1 for j in jobs}
    yield _gauges("job_state", "1 for its present state.", "stream_job state", states)
    yield _gauges("job_mode", "1 for its present standby mode.", "stream_job mode", modes)
    yield _gauge("unreadable_jobs", "Jobs that are left out, for want of a grant.", len(unreadable))
    yield by_job("workers", "Its workers.", lambda j: len(j.workers))
    yield by_job(
        "lag_records", "Source records that it has yet to read.", lambda j: None if j.stale else j.lag
    )
    yield by_job(
        "predicted_recovery_seconds",
        "How long it would take to recover from a worker's death.",
        lambda j: j.predicted_recovery if j.state == "running" else None,
    )
    yield by_job("recovery_target_seconds", "Its recover_within.", lambda j: j.recover_within)


def _counter(name: str, meaning: str, value: float) -> Metric:
    return CounterMetricFamily(f"plait_{name}", meaning, value)


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"plait_{name}", meaning, value)


_Labels = TypeVar("_Labels", bound=tuple[str, ...])


def _gauges(name: str, meaning: str, labels: str, values: Mapping[_Labels, float | None]) -> Metric:
    family = GaugeMetricFamily(f"plait_{name}", meaning, labels=labels.split())
    for key, value in values.items():
        if value is not None:
            family.add_metric(key, value)
    return family
