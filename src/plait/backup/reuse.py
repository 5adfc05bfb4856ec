"""What a backup may take over from the one before it."""

from plait.backup.formats import Lane, Manifest
from plait.log import watermarks
from plait.log.state import State, Topic

# A lane is copied anew once it is twice the size that it needs, and this much more.
SLACK_BYTES = 16 << 20
CLOCK_MARGIN_MS = 10 * 60_000


def table_topics(state: State) -> list[int]:
    return sorted(topic.number for topic in state.topics.values() if topic.is_table)


def records_lane(base: Manifest | None, state: State) -> Lane:
    """Records only leave a topic that is not compacted, and a restore leaves out those that have."""
    if base is None or base.hold not in state.backup_ids:
        return Lane()
    lane = base.records.reusable()
    return Lane() if lane.raw_bytes > 2 * _kept_bytes(state) + SLACK_BYTES else lane


def _kept_bytes(state: State) -> int:
    """Of the topics that are not compacted."""
    topics = (topic for topic in state.topics.values() if not topic.is_table)
    return sum(max(p.end.bytes - p.start_bytes, 0) for topic in topics for p in topic.partitions)


def tables_lane(base: Manifest | None, state: State) -> Lane:
    """Old records may be kept only if every tombstone that was written since can still be copied."""
    if base is None or base.hold not in state.backup_ids:
        return Lane()
    lane, known = base.tables.reusable(), set(base.table_topics)
    for topic in state.topics.values():
        old = topic.is_table and topic.end_position and topic.first_position < lane.settled
        if old and (topic.number not in known or _cleared(topic, state, base) > lane.settled):
            return Lane()
    return Lane() if lane.raw_bytes > 2 * lane.whole_bytes + SLACK_BYTES else lane


def _cleared(topic: Topic, state: State, base: Manifest) -> int:
    """No server has removed a tombstone from this position on."""
    if topic.configured > base.cut:  # their life may have been shorter meanwhile
        return max((mark.position for mark in topic.watermarks), default=0)
    expired = watermarks.tombstones_expired(topic, state.head.time_ms + CLOCK_MARGIN_MS)
    return max([expired, *(sweep.cleared for sweep in topic.sweeps.values())])
