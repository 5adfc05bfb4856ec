"""Turns the state at a backup's cut into that of a new log on a single server."""

from msgspec.structs import replace

from plait.log import placement, shards, transactions
from plait.log.recovery import new_log_id
from plait.log.state import NO_SERVER, State
from plait.ordering.changes import AddShard, EndTransaction
from plait.runtime.seams import Runtime


def make_new_log(state: State, runtime: Runtime) -> None:
    """It gives the positions after the cut to other records, so it must not pass for the old log."""
    state.cluster_id, state.owner = new_log_id(runtime), runtime.random.getrandbits(63)
    state.restored_ms = max(runtime.now_ms(), state.restored_ms + 1)
    state.backup_holds, state.backup_ids = {}, []
    _leave_cluster(state)
    _forget_sweeps(state)
    _doom_transactions(state)


def _leave_cluster(state: State) -> None:
    state.servers, state.replicas, state.sequencer = {}, 1, NO_SERVER
    state.era, state.pruned_through, state.boxed_cuts = 0, 0, {}
    for shard in state.shards.values():
        shard.replicas, shard.copies = (0,), ()
    state.__post_init__()
    for partition in list(state.moving.values()):
        placement.hand_over(state, partition, partition.end)
    for partition in state.partitions.values():
        partition.settled_ms = 0
    if not state.open_shards:
        shards.add(state, AddShard(0))
    placement.rebalance(state)


def _forget_sweeps(state: State) -> None:
    """The backup may have records that the servers had compacted away since it copied them."""
    state.aborts_swept = {}
    for topic in state.topics.values():
        topic.sweeps, topic.watermarks = {}, []


def _doom_transactions(state: State) -> None:
    """One that was aborted just after the cut may lack batches, so none may commit without a verdict."""
    for producer, found in list(state.transactions.items()):
        if found.judge is None:
            transactions.end(state, EndTransaction(found.id, commit=False))
        else:
            state.transactions[producer] = replace(found, timeout_ms=0)
