"""Groups as an operator sees them: their members, and their offsets beside the partitions' ends."""

from collections.abc import Sequence

from plait.errors import Trimmed
from plait.log import views
from plait.log.log import Log
from plait.log.queries import Bounds
from plait.log.state import Partition
from plait.machines.coordinator.group import Group
from plait.wire import groups as g
from plait.wire.kafka import consumer


def offsets_of(log: Log, group: Group) -> g.Offsets:
    """But for those of deleted topics."""
    return {
        topic: dict(offsets.partitions)
        for topic, offsets in group.offsets.items()
        if views.identify(log.state, topic)[0] == offsets.id
    }


async def describe(log: Log, groups: Sequence[Group]) -> list[g.GroupInfo]:
    described = [(_without_offsets(group), offsets_of(log, group)) for group in groups]
    names = {topic: None for _, offsets in described for topic in offsets}
    names |= {topic: None for info, _ in described for member in info.members for topic in member.partitions}
    ranges = {name: await _ranges(log, name) for name in names}
    for info, offsets in described:
        owners = {(t, i): m.id for m in info.members for t, indexes in m.partitions.items() for i in indexes}
        for topic, index in sorted({*owners, *((name, i) for name in offsets for i in offsets[name])}):
            if 0 <= index < len(ranges[topic]):
                start, end, stale = ranges[topic][index]
                offset = committed.offset if (committed := offsets.get(topic, {}).get(index)) else None
                lag = max(0, end - max(start, offset or 0))
                owner = owners.get((topic, index))
                info.offsets.append(g.OffsetInfo(topic, index, offset, end, lag, owner, stale))
    return [info for info, _ in described]


async def offsets_at(log: Log, topics: Sequence[str], position: int | None, time_ms: int | None) -> g.Offsets:
    """Where each partition stands at a position or a time, or else at the tail."""
    offsets: g.Offsets = {}
    for name in topics:
        view = views.find(log.state, name)
        at = log.state.head.tail if position is None else position
        if time_ms is not None:
            at = await log.ordered.position_at_time(view.topics if view else [name], time_ms)
        if view:
            offsets[name] = {0: g.Committed(min(max(at, view.start), view.end))}
        else:
            partitions = log.state.topic(name).partitions
            offsets[name] = {p.index: g.Committed(await _offset_at(log, p, at)) for p in partitions}
    return offsets


async def find_offsets(log: Log, call: g.FindOffsets) -> g.Offsets:
    offsets: g.Offsets = {}
    for topic in filter(None, map(log.state.find, call.partitions)):
        position = call.position
        if position is None:
            position = await log.ordered.position_at_time([topic.name], call.time_ms or 0)
        found = offsets[topic.name] = {}
        for partition in map(topic.partition, call.partitions[topic.name]):
            found[partition.index] = g.Committed(await _offset_at(log, partition, position))
            if (
                position < (below := partition.removal.below)
                and not call.skip_removed
                and call.time_ms is None
            ):
                raise Trimmed(
                    f"topic {topic.name!r} was trimmed, so records from position {position} on are gone",
                    below,
                )
    return offsets


async def _offset_at(log: Log, partition: Partition, position: int) -> int:
    start = await log.archive.new_start(partition, Bounds(position=position))
    return start.offset if start else partition.start_offset


async def _ranges(log: Log, name: str) -> list[tuple[int, int, bool]]:
    """Each partition's start and end, and whether that end is stale."""
    if view := views.find(log.state, name):
        return [(view.start, view.end, False)]
    partitions = list(topic.partitions) if (topic := log.state.find(name)) else []
    ends = await log.archive.ends(partitions)
    return [(p.start_offset, end.offset, end.stale) for p, end in zip(partitions, ends, strict=True)]


def _without_offsets(group: Group) -> g.GroupInfo:
    consumers = group.protocol_type == consumer.PROTOCOL_TYPE
    members = [
        g.MemberInfo(
            m.id,
            m.instance,
            m.client_id,
            m.host,
            consumer.decode_assignment(m.assignment) if consumers else {},
        )
        for m in group.members.values()
    ]
    return g.GroupInfo(group.name, group.phase, group.generation, group.protocol, members, [])
