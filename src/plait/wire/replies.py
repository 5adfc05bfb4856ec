"""What a reply must have in common with its request, beyond its type, for a client to act on it."""

from collections.abc import Callable, Iterable
from typing import Any

from plait.errors import Invalid
from plait.wire import groups as g
from plait.wire import messages as m
from plait.wire.address import Address
from plait.wire.batch import HEADER_BYTES, MAX_BATCH_RECORDS
from plait.wire.topics import MAX_TOPIC_PARTITIONS


def fits(request: m.Call[Any], reply: Any) -> bool:
    check = _CHECKS.get(type(request))
    return check is None or check(request, reply)


def _is_whole(_: object, page: m.Page) -> bool:
    size = 0
    for span in page.spans:
        if span.size < HEADER_BYTES or not 0 <= span.skip < span.stop <= MAX_BATCH_RECORDS:
            return False
        size += span.size
    return size == len(page.data)


def _follows(old: m.Cursor, new: m.Cursor) -> bool:
    """No field goes back, so no reader can be led in a circle."""
    same_read = (new.log_id, new.soft_end, new.end is None) == (old.log_id, old.soft_end, old.end is None)
    return (
        same_read
        and new.position >= old.position
        and new.as_of >= old.as_of
        and (new.end or 0) >= (old.end or 0)
    )


def _has_the_topic(request: m.DescribeTopics | m.FindTopic, reply: m.Topics) -> bool:
    if request.name is None:
        return True
    partitions = reply.topics[0].partitions if len(reply.topics) == 1 else []
    in_order = all(partition.index == index for index, partition in enumerate(partitions))
    return bool(partitions) and in_order and _are_addresses({p.server for p in partitions if p.server})


def _identifies(request: g.IdentifyTopics, found: dict[str, tuple[int, int]]) -> bool:
    return found.keys() == set(request.topics) and all(n <= MAX_TOPIC_PARTITIONS for _, n in found.values())


def _are_addresses(servers: Iterable[str]) -> bool:
    try:
        return all(map(Address.parse, servers))
    except Invalid:
        return False


_CHECKS: dict[type, Callable[[Any, Any], bool]] = {
    m.Ping: lambda _, pong: _are_addresses(pong.servers),
    m.Append: lambda request, reply: len(reply.results) == len(request.batches),
    m.Read: lambda request, page: _is_whole(request, page) and _follows(request.cursor, page.next),
    m.RecordAt: _is_whole,
    m.DescribeTopics: _has_the_topic,
    m.FindTopic: _has_the_topic,
    g.Join: lambda request, joined: joined is None or joined.protocol in request.protocols,
    g.IdentifyTopics: _identifies,
}
