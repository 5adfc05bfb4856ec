"""Opening and finalizing shards, and which of them still matter."""

from bisect import bisect_right
from collections.abc import Iterable

from plait.errors import Invalid, NotFound, NotNow, TooLarge
from plait.log.state import NO_SHARD, Shard, State, Topic
from plait.ordering import changes

MAX_OPEN_SHARDS = 20_000
MAX_SPENT_SHARDS_LISTED = 100


def add(state: State, change: changes.AddShard) -> Shard:
    if change.token:
        for shard in state.shards.values():
            if shard.token == change.token:
                return shard
    if len(state.open_shards) >= MAX_OPEN_SHARDS:
        raise TooLarge(f"there are already {MAX_OPEN_SHARDS} open shards, which is the limit")
    if not 0 < len(change.replicas) == len(set(change.replicas).intersection(state.servers or [0])):
        raise Invalid(f"a shard needs different servers of this log, not {change.replicas}")
    for server in map(state.servers.get, change.replicas):
        if server and not (server.up and server.role == "active"):
            raise NotNow(f"server {server.id} has just left", "replicas")
    shard = Shard(state.shards_opened, change.token, change.replicas)
    state.shards[shard.id] = state.open_shards[shard.id] = shard
    state.shards_opened += 1
    return shard


def get(state: State, shard_id: int) -> Shard:
    if shard := state.shards.get(shard_id):
        return shard
    raise NotFound(f"there is no shard {shard_id}")


def finalize(state: State, shard: Shard) -> Shard:
    if state.open_shards.pop(shard.id, None):
        shard.final_cut = state.head.cut
        if not (state.servers or state.open_shards):  # in a cluster, the sequencer opens the next
            add(state, changes.AddShard(0))
    return shard


def holding(topics: Iterable[Topic]) -> set[int]:
    """The shards that have, or may have, kept records of these topics."""
    found = set()
    for topic in topics:
        for partition in topic.partitions:
            found.add(partition.shard)
            found.update([stint.shard for stint in partition.stints])
    return found - {NO_SHARD}


class Holding:
    """`holding`, worked out once for each layout, and sorted so that readers skip the shards behind them."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._known: dict[int | None, list[Shard]] = {}  # by topic's number, or None for all
        self._as_of, self._shards = (-1, -1), state.shards

    def all(self) -> set[int]:
        return {shard.id for shard in self._of(None)}

    def beyond(self, topics: Iterable[Topic | None], position: int) -> set[int]:
        """Those that may have records of the topics at or past a position. None is every topic."""
        found: set[int] = set()
        for shards in map(self._of, topics):
            found.update(shard.id for shard in shards[bisect_right(shards, position, key=_end) :])
        return found

    def _of(self, topic: Topic | None) -> list[Shard]:
        state = self._state
        # A snapshot replaces every shard, even if the layout stays.
        if self._as_of != (state.layout, state.last_removal_cut) or self._shards is not state.shards:
            self._as_of, self._shards = (state.layout, state.last_removal_cut), state.shards
            self._known.clear()
        key = topic.number if topic else None
        if key not in self._known:
            held = holding([topic] if topic else state.topics.values())
            self._known[key] = sorted(map(state.shards.__getitem__, sorted(held)), key=_end)
        return self._known[key]


def _end(shard: Shard) -> int:
    return 1 << 63 if shard.final_cut is None else shard.end_position


def forget_spent(state: State) -> None:
    """A finalized shard without kept records stays listed only while it is among the latest."""
    if len(state.shards) - len(state.open_shards) > MAX_SPENT_SHARDS_LISTED:
        needed = holding(state.topics.values())
        spent = [s for s in state.shards.values() if s.final_cut is not None and s.id not in needed]
        for shard in sorted(spent, key=lambda shard: shard.final_cut or 0)[:-MAX_SPENT_SHARDS_LISTED]:
            del state.shards[shard.id]
