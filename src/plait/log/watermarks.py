"""How far every server has swept its files, and so which tombstones and aborts are no longer needed.

Servers sweep at different times, and a reader may turn from one to another. A tombstone, or the entry of an
aborted transaction, must therefore outlast what it hides on all of them.
"""

from collections.abc import Iterable

from plait.log import transactions
from plait.log.state import Server, State, Topic, Watermark
from plait.ordering.changes import Sweep, Swept

# A tombstone may stay longer than it must by one part in this many, which keeps the watermarks few.
WATERMARKS_PER_TOMBSTONE_LIFE = 8


def declare(state: State, change: Swept) -> None:
    server = state.servers.get(change.server)
    state.aborts_swept[change.server] = max(aborts_swept(state, change.server), change.aborts)
    topics = list(filter(None, map(state.topics_by_number.get, change.topics)))
    for topic in topics:
        if change.as_of >= max(topic.configured, server.unswept_cut if server else 0):
            old, new = sweep_of(topic, change.server), change.topics[topic.number]
            topic.sweeps[change.server] = Sweep(max(old.below, new.below), max(old.cleared, new.cleared))
    settle(state, topics)


def withdraw(state: State, server: Server) -> None:
    """It falls back to the watermarks, which hold for whatever it may copy. Aborted batches never are."""
    server.unswept_cut = state.head.cut
    for topic in state.topics.values():
        topic.sweeps.pop(server.id, None)


def settle(state: State, topics: Iterable[Topic]) -> None:
    """Raise the watermarks to what every member has declared."""
    members = [server.id for server in state.members()] or [0]
    transactions.forget_aborts(state, min(aborts_swept(state, server) for server in members))
    now_ms = state.head.time_ms
    for topic in topics:
        marks, policy = topic.watermarks, topic.retention.compaction
        if policy and (position := min(sweep_of(topic, s).below for s in members)) > _watermark(topic):
            spacing_ms = policy.tombstone_ms // WATERMARKS_PER_TOMBSTONE_LIFE
            if len(marks) > 1 and now_ms - marks[-2].time_ms < spacing_ms:
                marks.pop()
            marks.append(Watermark(position, now_ms))
            expired = tombstones_expired(topic, now_ms)
            topic.watermarks = [mark for mark in marks if mark.position >= expired]


def sweep_of(topic: Topic, server: int) -> Sweep:
    return topic.sweeps.get(server) or Sweep(_watermark(topic))


def aborts_swept(state: State, server: int) -> int:
    return state.aborts_swept.get(server, state.aborts_forgotten)


def tombstones_expired(topic: Topic, now_ms: int) -> int:
    """The position below which they may go.

    Their time counts from when the last copy of what they hide was gone, as a reader may have seen it then.
    """
    policy = topic.retention.compaction
    old = (mark for mark in topic.watermarks if policy and now_ms - mark.time_ms >= policy.tombstone_ms)
    return max((mark.position for mark in old), default=0)


def _watermark(topic: Topic) -> int:
    return topic.watermarks[-1].position if topic.watermarks else 0
