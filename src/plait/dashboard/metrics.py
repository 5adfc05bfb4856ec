"""/metrics, in Prometheus's text format. docs/monitoring.md says what each one means."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from typing import TypeVar, get_args

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

import plait
from plait.dashboard.messages import Response
from plait.errors import Layer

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
        "cluster": _part(log.status(), _of_cluster),
        "topics": _part(log.topics(), _of_topics),
        "groups": _part(log.groups(), _of_groups),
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


def _of_topics(topics: list[plait.TopicInfo]) -> Iterator[Metric]:
    ends = {(t.name,): sum(p.end_offset for p in t.partitions) for t in topics}
    sizes = {(t.name,): sum(p.bytes for p in t.partitions) for t in topics}
    yield _gauges("topic_end_offset", "The sum of its partitions' end offsets.", "topic", ends)
    yield _gauges("topic_bytes", "The size of one copy of its kept batches.", "topic", sizes)


def _of_groups(groups: list[plait.GroupInfo]) -> Iterator[Metric]:
    lags = Counter[tuple[str, ...]]()
    for group in groups:
        for offset in group.offsets:
            lags[group.name, offset.topic] += offset.lag
    members = {(group.name,): len(group.members) for group in groups}
    yield _gauges("group_lag_records", "Records that it has yet to commit.", "group topic", lags)
    yield _gauges("group_members", "Its members.", "group", members)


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
