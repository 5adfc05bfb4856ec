"""Turns reports of durable records into cuts. It decides, and does no I/O."""

from collections.abc import Iterable, Mapping
from typing import Protocol

from msgspec import Struct

from plait.ordering.cut import Cut, Head, Proposal


class Durable(Struct, array_like=True, gc=False):
    """A replica has `length` records of a shard on disk.

    `topics` has, for each topic among those not yet ordered, the shard's length at its last record.
    """

    length: int
    topics: dict[int, int]


# For each server, the shards of which it has more on disk than it has seen ordered.
Reports = dict[int, dict[int, Durable]]


class ShardView(Protocol):
    @property
    def replicas(self) -> tuple[int, ...]: ...
    @property
    def length(self) -> int: ...
    @property
    def final_cut(self) -> int | None: ...


def make_cut(
    head: Head,
    shards: Mapping[int, ShardView],
    durable: Mapping[int, Durable],
    proposals: list[Proposal],
    cut_id: int,
    now_ms: int,
) -> Cut:
    """The cut after `head`, given what all replicas have. Its time never goes back."""
    advances = []
    topic_ends = {}
    position = head.tail
    for shard in sorted(durable):
        ordered, reached = shards[shard].length, durable[shard]
        advances.append((shard, reached.length - ordered))
        for topic, length in reached.topics.items():
            if length > ordered:
                topic_ends[topic] = position + length - ordered
        position += reached.length - ordered
    return Cut(
        head.cut + 1, cut_id, head.id, max(head.time_ms, now_ms), head.tail, advances, topic_ends, proposals
    )


class Tally:
    """The newest report of each server. An aggregator keeps one too, and passes its news on."""

    def __init__(self) -> None:
        self._reports: Reports = {}
        self._news: Reports = {}
        self._candidates: set[int] = set()  # shards that may have advanced; so a cut's cost follows those

    def merge(self, reports: Reports) -> None:
        self._reports.update(reports)
        self._news.update(reports)

    def take_news(self) -> Reports:
        news, self._news = self._news, {}
        return news

    def durable(self, shards: Mapping[int, ShardView]) -> dict[int, Durable]:
        """The open shards of which every replica has more than is ordered, with the least that any has."""
        for report in self.take_news().values():
            self._candidates.update(report)
        advanced = dict(self._advanced(shards))
        self._candidates = set(advanced)  # they stay until a cut with them has been committed
        return advanced

    def _advanced(self, shards: Mapping[int, ShardView]) -> Iterable[tuple[int, Durable]]:
        reports = self._reports
        for number in self._candidates:
            shard = shards.get(number)
            if shard is None or shard.final_cut is not None:
                continue
            least = None
            for server in shard.replicas:
                report = reports.get(server)
                durable = report.get(number) if report else None
                if durable is None or durable.length <= shard.length:
                    break
                if least is None or durable.length < least.length:
                    least = durable
            else:
                assert least
                yield number, least
