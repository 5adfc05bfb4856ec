"""`plait recover`: rebuilds the consensus box from the server that has applied the most."""

from collections.abc import Sequence
from contextlib import suppress

from plait.cluster.follower import Follower
from plait.cluster.messages import Heartbeat, RebuildBox
from plait.cluster.peers import Peers
from plait.errors import Conflict, NotNow, Unavailable
from plait.log.state import State
from plait.ordering.box import FORMAT_VERSION, Box, BoxHead


async def rebuild_box(
    state: State, box: Box, follower: Follower, peers: Peers, without: Sequence[int]
) -> int:
    """Returns the cut that the box then holds. It leaves alone a box that lacks nothing."""
    with suppress(Unavailable):
        await follower.catch_up()
    cuts = {}
    for number, peer in list(peers.all.items()):
        try:
            if number not in without and not peer.suspected:
                cuts[number] = (await peer.control.ask(Heartbeat(state.me, news=False))).cut
        except Unavailable:
            pass
    if cuts and max(cuts.values()) > state.head.cut:
        return await peers.ask(max(cuts, key=cuts.__getitem__), RebuildBox(list(without)))

    with suppress(Unavailable):
        await follower.catch_up()
        return state.head.cut
    if not follower.halted:
        raise NotNow(str(follower.trouble), "consensus")
    # One that was down already can have applied no later cut of its own records.
    missing = [s for s in state.members() if s.up and s.id not in (state.me, *cuts, *without)]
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
    head = BoxHead(FORMAT_VERSION, state.cluster_id, state.head.cut, state.head.id)
    if not await box.restore(
        found, head, list(state.boxed_cuts.values()), [s.address for s in state.members()]
    ):
        raise NotNow("etcd was changed during the recovery", "consensus")
    await follower.catch_up()
    return head.cut
