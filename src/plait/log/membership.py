"""What the changes that concern servers do to the state."""

from plait.errors import Conflict, Invalid, NotFound
from plait.log import shards
from plait.log.state import Server, Shard, State
from plait.ordering import changes
from plait.wire.address import Address


def join(state: State, change: changes.Join) -> Server:
    """Even a quick restart finalizes the server's shards: equal lengths would not prove equal bytes."""
    known = next((server for server in state.servers.values() if server.token == change.token), None)
    if known and known.incarnation == change.incarnation:
        return known
    if objection := objection_to(state, change):
        raise Conflict(objection)
    Address.parse(change.address)  # every other server is about to
    if not state.servers:  # the founder, whose earlier shards name it as server 0
        state.replicas, state.pruned_through = change.replicas, state.head.cut - 1
    server = known or Server(
        len(state.servers), change.token, kept_after=state.head.cut, down_cut=state.head.cut
    )
    state.servers[server.id] = server
    server.incarnation, server.address = change.incarnation, change.address
    server.zone, server.shards = change.zone, change.shards
    if change.token == state.owner:
        state.me = server.id
    return mark_down(state, server)


def objection_to(state: State, change: changes.Join) -> str | None:
    for server in state.servers.values():
        if server.token == change.token:
            if server.role == "removed":
                return removed(server)
            if server.incarnation != change.previous:
                return (
                    f"this data directory is a copy: server {server.id} has since run from another one,"
                    f" at {server.address}; start this server on an empty directory"
                )
        elif server.address == change.address and server.role != "removed":
            return (
                f"{change.address} is the address of server {server.id}, but this is not its data directory;"
                f" if that was lost or wiped, run `plait server remove {server.id}` and start again"
            )
    if state.servers and change.replicas != state.replicas:
        return f"the cluster was founded with --replicas {state.replicas}, so it cannot be {change.replicas}"
    return None


def removed(server: Server) -> str:
    return f"server {server.id} has been removed from the cluster; to add it again, empty its data directory"


def get(state: State, server_id: int) -> Server:
    server = state.servers.get(server_id)
    if server is None:
        raise NotFound(f"there is no server {server_id}")
    return server


def mark_down(state: State, server: Server) -> Server:
    if server.up:
        server.up, server.kept_after, server.down_cut = False, state.pruned_through, state.head.cut
        server.down_ms = state.head.time_ms
    server.down_ms = server.down_ms or state.head.time_ms
    _finalize_shards_of(state, server)
    return server


def mark_up(state: State, server: Server) -> Server:
    server.up = server.role != "removed"
    return server


def take_over(state: State, server: Server) -> None:
    if server.role == "removed":  # nobody would watch it, and so nobody would replace it
        raise Invalid(removed(server))
    state.sequencer = server.id


def set_role(state: State, server: Server, role: changes.Role) -> Server:
    if server.role == role:
        return server
    if server.role == "removed":
        raise Invalid(removed(server))
    others = [other for other in state.members() if other is not server]
    if role == "draining":
        _check_drain(state, server)
    if role == "removed":
        _check_removal(state, server)
        mark_down(state, server)
        if state.sequencer == server.id:
            state.sequencer = max(others, key=lambda other: other.up).id
    server.role = role
    if role == "draining":
        _finalize_shards_of(state, server)
    return server


def begin_era(state: State) -> None:
    """Batches of shards that only an abandoned history opened may still be about, so ids jump."""
    state.era += 1
    state.shards_opened += shards.MAX_OPEN_SHARDS
    for shard in list(state.open_shards.values()):
        shards.finalize(state, shard)


def prune(state: State, through: int) -> None:
    state.pruned_through = max(state.pruned_through, through)
    kept = state.kept_cuts()
    state.boxed_cuts = {
        number: cut
        for number, cut in state.boxed_cuts.items()
        if number > state.pruned_through or any(number in span for span in kept)
    }


def short_without(state: State, server: Server) -> list[Shard]:
    """The server's shards that matter, and would have too few copies without it."""
    return [
        shard
        for shard in map(state.shards.__getitem__, sorted(shards.holding(state.topics.values())))
        if server.id in (holders := state.holders(shard))
        and sum(h != server.id and state.servers[h].role == "active" for h in holders) < state.replicas
    ]


def _check_drain(state: State, server: Server) -> None:
    staying = [other for other in state.members() if other is not server and other.role == "active"]
    if len(staying) < state.replicas:
        raise Conflict(
            f"without server {server.id} too few are left for {state.replicas} copies; add one first"
        )
    for topic in state.topics.values():
        allows = topic.pin.allows
        if allows(server.id, server.zone) and not any(allows(other.id, other.zone) for other in staying):
            raise Conflict(
                f"topic {topic.name!r} is pinned, and only server {server.id} may take it;"
                " change its pin first, with `plait topic configure`"
            )


def _check_removal(state: State, server: Server) -> None:
    if len(state.members()) == 1:
        raise Conflict(f"server {server.id} is the cluster's last")
    if not any(s.up or s.down_cut >= state.pruned_through for s in state.members() if s is not server):
        raise Conflict(f"server {server.id} may be the only one with the latest cuts; start another first")
    short = short_without(state, server)
    if server.up and (server.role != "draining" or short):
        raise Conflict(f"server {server.id} is running; finish `plait server drain {server.id}` first")
    if alone := [shard.id for shard in short if state.holders(shard) == [server.id]]:
        raise Conflict(
            f"server {server.id} has the only copy of shard {alone[0]}; start it and drain it,"
            " or delete the topics that it holds"
        )


def _finalize_shards_of(state: State, server: Server) -> None:
    for shard in [shard for shard in state.open_shards.values() if server.id in shard.replicas]:
        shards.finalize(state, shard)
