"""`plait recover`: rebuilds the consensus box from the server that has applied the most."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from plait.cluster.follower import Follower
from plait.cluster.joining import DIAL_SECONDS, ask_once
from plait.cluster.messages import GetDurable, RebuildBox
from plait.cluster.peers import Peers
from plait.errors import Conflict, NotNow, Unavailable
from plait.log.local import Local
from plait.log.state import State
from plait.ordering.box import FORMAT_VERSION, Box, BoxHead
from plait.ordering.changes import Recovered
from plait.ordering.cut import Proposal
from plait.ordering.sequencer import Durable, Reports, Tally, make_cut


async def rebuild_box(
    local: Local, box: Box, follower: Follower, peers: Peers, without: Sequence[int]
) -> bool:
    """Returns False for a box that lacks nothing, which it leaves alone."""
    state, runtime = local.ledger.state, local.runtime
    with suppress(Unavailable):
        await follower.catch_up()
    histories: dict[int, tuple[int, int]] = {}
    reports: Reports = {}
    for server in state.members():
        if server.id not in (state.me, *without):
            with suppress(Unavailable):  # a new connection, since it may have started this very moment
                health, reports[server.id] = await ask_once(
                    runtime, server.address, GetDurable(), state.cluster_id, DIAL_SECONDS
                )
                histories[server.id] = health.history
    if histories and max(histories.values()) > (state.era, state.head.cut):
        return await peers.ask(max(histories, key=histories.__getitem__), RebuildBox(list(without)))

    with suppress(Unavailable):
        await follower.catch_up()
        return False
    if not follower.halted:
        raise NotNow(str(follower.trouble), "consensus")
    # One that was down already can have applied no later cut of its own records.
    missing = [s for s in state.members() if s.up and s.id not in (state.me, *histories, *without)]
    if missing:
        raise Conflict(
            f"server {missing[0].id} ({missing[0].address}) does not answer, and may know of later appends;"
            f" start it, or if it is lost for good, run `plait recover --without {missing[0].id}`"
        )
    await box.refuse_foreign_keys()
    found = await box.head()
    if found and found.cluster_id != state.cluster_id:
        raise Conflict(
            f"etcd belongs to another cluster ({found.cluster_id}); give these servers an empty one"
        )
    if found and found.cut >= state.head.cut:
        raise Conflict(
            f"etcd has gone on to cut {found.cut} in another history than this server's; empty it, and stop"
            " the servers that followed it, before you recover"
        )
    durable = _held_by_all(state, {**reports, state.me: local.ledger.durable()})
    cut = make_cut(
        state.head,
        state.shards,
        durable,
        [Proposal(Recovered())],
        runtime.random.getrandbits(63),
        runtime.now_ms(),
    )
    head = BoxHead(FORMAT_VERSION, state.cluster_id, cut.number, cut.id)
    if not await box.restore(
        found, head, [*state.boxed_cuts.values(), cut], [s.address for s in state.members()]
    ):
        raise NotNow("etcd was changed during the recovery", "consensus")
    await follower.catch_up()
    return True


def _held_by_all(state: State, reports: Mapping[int, dict[int, Durable]]) -> dict[int, Durable]:
    """Records that cuts may have ordered which were lost with etcd before any server had them on disk.

    Only a shard's primary is sure to know every cut under which it admitted them. A backup that is
    left out of the recovery is taken to have what the primary has.
    """
    everyone: Reports = {server: dict(report) for server, report in reports.items()}
    for shard in state.open_shards.values():
        if durable := reports.get(shard.replicas[0], {}).get(shard.id):
            for backup in set(shard.replicas) - reports.keys():
                everyone.setdefault(backup, {})[shard.id] = durable
    tally = Tally()
    tally.merge(everyone)
    return tally.durable(state.shards)
