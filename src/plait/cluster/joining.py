"""How a server founds a cluster or joins it, and why it may not."""

import asyncio
import logging
from contextlib import suppress

from msgspec import DecodeError

from plait.cluster.follower import Follower
from plait.cluster.messages import DialBack, GetSnapshot
from plait.cluster.settings import DEFAULT_REPLICAS, ClusterSettings
from plait.errors import Conflict, Corrupt, Invalid, NotNow, Unavailable
from plait.log import membership
from plait.log.local import Local
from plait.log.scribe import DISK_FULL
from plait.log.state import State
from plait.ordering.box import FORMAT_VERSION, Box, BoxHead
from plait.ordering.changes import Join, TakeOver
from plait.ordering.cut import Proposal
from plait.ordering.sequencer import make_cut
from plait.runtime.seams import Runtime, is_out_of_space
from plait.storage.incarnations import MEMBER_NAME, add_incarnations, read_incarnations
from plait.transport.channel import Channel
from plait.wire import compression
from plait.wire.address import Address
from plait.wire.messages import Call, Ping, Reply

RETRY_SECONDS = 0.2
DIAL_SECONDS = 2.0
MAX_DIALERS = 3
MAX_SNAPSHOT_BYTES = 1 << 30

logger = logging.getLogger("plait")


class _OlderFormat(NotNow):
    """The operator has to act."""


async def ask_once(
    runtime: Runtime, address: str, request: Call[Reply], cluster_id: str | None, seconds: float
) -> Reply:
    """Raises NotNow at once if nothing listens there."""
    channel: Channel = Channel(
        runtime,
        [Address.parse(address)],
        seconds,
        lambda pong: None if cluster_id in (None, pong.log_id) else "it is not in this cluster",
        lambda: channel.shut() if channel.unreachable else None,
    )
    try:
        return await channel.ask(request)
    finally:
        channel.shut()


async def dial_back(runtime: Runtime, request: DialBack) -> str | None:
    try:
        pong = await ask_once(runtime, request.address, Ping(), None, DIAL_SECONDS)
    except Unavailable as error:
        return str(error)
    return None if pong.incarnation == request.incarnation else "another server answers there"


async def fetch_snapshot(
    runtime: Runtime, addresses: list[str], cluster_id: str, at_least: int
) -> tuple[int, bytes]:
    """The cut and state of any server that has reached a cut."""
    addresses = list(dict.fromkeys(addresses))
    for address in runtime.random.sample(addresses, len(addresses)):
        with suppress(Unavailable, Corrupt, DecodeError, UnicodeError):
            cut, checkpoint = await ask_once(runtime, address, GetSnapshot(), cluster_id, 5 * DIAL_SECONDS)
            if cut >= at_least:
                checkpoint = compression.expand(compression.ZSTD, memoryview(checkpoint), MAX_SNAPSHOT_BYTES)
                if State.restore(checkpoint).head.cut == cut:
                    return cut, checkpoint
    raise NotNow(
        f"none of the cluster's servers ({', '.join(addresses)}) can bring this one up to date", "replicas"
    )


class Joining:
    def __init__(
        self, local: Local, box: Box, settings: ClusterSettings, shards: int, incarnation: int
    ) -> None:
        self._runtime = local.runtime
        self._state = local.ledger.state
        self._disk = local.holdings.main.disk
        self._box = box
        self._settings = settings
        self._shards = shards
        self._incarnation = incarnation
        self._cluster_id = self._state.cluster_id
        self.waiting_for = "the server is starting"

    async def snapshot(self) -> tuple[int, bytes]:
        """The state of any server that is further on than this one."""
        state = self._state
        known = [server.address for server in state.members() if server.token != state.owner]
        addresses = [*await self._box.addresses(), *known]
        return await fetch_snapshot(self._runtime, addresses, self._cluster_id, state.head.cut + 1)

    async def prepare(self, follower: Follower, address: Address) -> Join:
        """Catch up with the cluster, or found it. Returns the change that makes this incarnation a member."""
        while True:
            try:
                return await self._prepare(follower, str(address))
            except Unavailable as error:
                if isinstance(error, _OlderFormat) and self.waiting_for != str(error):
                    logger.info("not joining yet: %s", error)
                self.waiting_for = str(error)
                await asyncio.sleep(RETRY_SECONDS)

    async def _prepare(self, follower: Follower, address: str) -> Join:
        state = self._state
        await follower.from_box(self._box.refuse_foreign_keys())
        head = await follower.from_box(self._box.head())
        if head is None and not state.servers:
            return await self._found(follower, address)
        if head and head.cluster_id != state.cluster_id:
            if state.head.cut:
                raise Invalid(
                    f"{self._disk} holds the log {state.cluster_id}, but this etcd belongs to the cluster"
                    f" {head.cluster_id}; start this server on an empty directory, or with its own etcd"
                )
            if head.version < FORMAT_VERSION:
                raise _OlderFormat(
                    "etcd is in an older format; upgrade the cluster before you add to it", "consensus"
                )
            self._cluster_id = head.cluster_id
            await follower.skip_ahead()
        elif head and head.version < FORMAT_VERSION:
            await self._upgrade(follower, head)
        await follower.catch_up()
        join = await self._join(address)
        if objection := membership.objection_to(state, join) or await self._twin():
            raise Conflict(objection)
        await self._check_address(address)
        await self._record(join)
        return join

    async def _upgrade(self, follower: Follower, head: BoxHead) -> None:
        """That stops every server of the older release, so it waits for those that it knows to be running."""
        state, older = self._state, f"etcd is in the older format {head.version}"
        for server in state.members():
            try:
                pong = await ask_once(self._runtime, server.address, Ping(), state.cluster_id, DIAL_SECONDS)
            except Unavailable:
                continue
            if pong.incarnation == server.incarnation:  # none can have joined in the new format yet
                raise _OlderFormat(
                    f"{older}, and server {server.id} still runs the older release; stop all that do",
                    "consensus",
                )
        if not await follower.from_box(self._box.upgrade(head)):
            raise NotNow(f"{older}, and was changed meanwhile", "consensus")

    async def _found(self, follower: Follower, address: str) -> Join:
        state, runtime = self._state, self._runtime
        join = await self._join(address)
        await self._check_address(address)
        await self._record(join)
        proposals = [Proposal(join), Proposal(TakeOver(0))]
        cut = make_cut(
            state.head, state.shards, {}, proposals, runtime.random.getrandbits(63), runtime.now_ms()
        )
        if not await follower.from_box(self._box.commit(state.cluster_id, cut, [address], first=True)):
            raise NotNow("another server has just founded the cluster", "consensus")
        follower.offer(cut)
        return join

    async def _join(self, address: str) -> Join:
        state, settings = self._state, self._settings
        me = state.servers.get(state.me)
        tried = await self._disk.run(lambda: read_incarnations(self._disk))
        if me and not tried:
            raise Corrupt(
                f"the file {MEMBER_NAME!r} is missing; remove server {me.id}, and empty its directory"
            )
        previous = me.incarnation if me and me.incarnation in tried else 0
        replicas = settings.replicas or (state.replicas if state.servers else DEFAULT_REPLICAS)
        return Join(state.owner, previous, self._incarnation, address, settings.zone, self._shards, replicas)

    async def _record(self, join: Join) -> None:
        """Before the cluster can know of this incarnation. An older copy of the directory lacks it."""
        try:
            await self._disk.run(lambda: add_incarnations(self._disk, join.previous, join.incarnation))
        except OSError as error:
            if is_out_of_space(error):
                raise NotNow(f"the server's {DISK_FULL}", "replicas") from None
            raise

    async def _twin(self) -> str | None:
        state = self._state
        if me := state.servers.get(state.me):
            with suppress(Unavailable):
                pong = await ask_once(self._runtime, me.address, Ping(), state.cluster_id, DIAL_SECONDS)
                if pong.token == state.owner and pong.incarnation != self._incarnation:
                    return (
                        f"this data directory is a copy of that of server {me.id}, which is running at"
                        f" {me.address}; start this server on an empty directory"
                    )
        return None

    async def _check_address(self, address: str) -> None:
        """A new address must work for the others, or for this server itself if none of them answers."""
        state, request = self._state, DialBack(address, self._incarnation)
        if (me := state.servers.get(state.me)) and me.address == address:
            return
        verdicts = []
        for server in sorted(state.members(), key=lambda server: not server.up)[:MAX_DIALERS]:
            if server is not me:
                with suppress(Unavailable):
                    verdict = await ask_once(
                        self._runtime, server.address, request, state.cluster_id, 2 * DIAL_SECONDS
                    )
                    if verdict is None:
                        return
                    verdicts.append(f"{server.address} found this: {verdict}")
        if verdict := next(iter(verdicts), None) or await dial_back(self._runtime, request):
            raise Invalid(
                f"this server cannot be reached at {address}: {verdict}; check --advertise and --listen"
            )
