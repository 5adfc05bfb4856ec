"""What must hold inside a cluster at every moment, and which no client could see."""

from contextlib import ExitStack
from unittest.mock import patch

from msgspec import msgpack, structs

from plait.log.append import Append, Outcome
from plait.log.local import Local
from plait.log.state import State
from plait.ordering.cut import Cut
from plait.server.native import NativeFront
from plait.wire.batch import STAMP_BYTES
from tests.simulation import topics
from tests.simulation.world import World


def watch(world: World, stack: ExitStack) -> None:
    """A breach is noted and not raised, since the product would catch it."""
    apply, appended = Local.apply, NativeFront._appended
    agreed: dict[int, dict[str, object]] = {}
    aborted: set[tuple[int, int, int]] = set()  # producer and positions, as any server has applied them

    def checked_apply(local, cut):
        _note_waste(world, local, cut)
        results = apply(local, cut)
        state = local.ledger.state
        if cut.proposals:
            aborted.update((who, one.since, one.until) for who, all_ in state.aborted.items() for one in all_)
        if state.servers:
            mine = _shared(state) if cut.proposals else {"head": structs.astuple(state.head)}
            theirs = agreed.setdefault(cut.number, mine)
            if parts := [part for part in mine if mine[part] != theirs.get(part)]:
                world.scheduler.errors.append(f"servers disagree at cut {cut.number} on {parts}")
        return results

    def checked_appended(front, outcomes):
        for outcome in outcomes:
            if not _is_among(outcome, aborted):  # a backup that is further on may have swept it already
                _check_synced(world, front._state, outcome)
        return appended(front, outcomes)

    stack.enter_context(patch.object(Local, "apply", checked_apply))
    stack.enter_context(patch.object(NativeFront, "_appended", checked_appended))


def _note_waste(world: World, local: Local, cut: Cut) -> None:
    wasted, ledger = world.history.wasted_positions, local.ledger
    for shard, position, end in cut.shares():
        for append in ledger._written.get(shard, ()):
            taken = range(position, min(position + append.header.count, end))
            if append.key not in ledger.state.partitions:
                wasted += [at for at in taken if at not in wasted]
            position += append.header.count


def _shared(state: State) -> dict[str, object]:
    """All but the owner and the partitions' ends, which differ by design."""
    parts = structs.asdict(state)
    del parts["owner"]
    parts["boxed_cuts"] = sorted(state.boxed_cuts)
    parts["topics"] = [
        structs.replace(topic, partitions=[structs.replace(p, end=None) for p in topic.partitions])
        for topic in state.topics.values()
    ]
    return {name: msgpack.encode(part) for name, part in parts.items()}


def _is_among(outcome: Outcome, aborted: set[tuple[int, int, int]]) -> bool:
    return isinstance(outcome, Append) and any(
        producer == outcome.header.producer and since <= outcome.position < until
        for producer, since, until in aborted
    )


def _check_synced(world: World, state: State, outcome: Outcome) -> None:
    """Only for topics that keep everything: another's batch may be gone again before it is acknowledged."""
    if not (state.servers and isinstance(outcome, Append) and outcome.key in state.partitions):
        return
    if outcome.data and state.topic_of(outcome.key).name in topics.KEPT:
        batch = bytes(outcome.data[STAMP_BYTES:])
        replicas = [state.servers[number].address for number in state.shards[outcome.shard].replicas]
        for server in world.servers:
            if str(server.address) in replicas and not (server.damaged or server.has_stored(batch)):
                world.scheduler.errors.append(
                    f"position {outcome.position} was acknowledged before {server.address} had synced it"
                )
