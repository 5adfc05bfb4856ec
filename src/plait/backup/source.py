"""A backup's calls to the servers."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress

from msgspec import msgpack

from plait.available.causality import Delta
from plait.available.draft import Draft
from plait.available.exchange import end_of
from plait.available.messages import Page
from plait.available.replica import Replica
from plait.client.session import Session
from plait.errors import Conflict, Error, Unavailable
from plait.log.state import NO_SHARD, State
from plait.transport.channel import Channel
from plait.wire import backups as m

RENEWALS_PER_HOLD = 5
ONE_SERVER_SECONDS = 5.0  # another replica may do as well
RELEASE_SECONDS = 2.0


class Disturbed(Unavailable):
    """The cut was lost, but a new one may do."""


class Hold:
    """One cut, whose records stay in place."""

    def __init__(self, session: Session, position: int, tables: bool) -> None:
        self.id = session.random.getrandbits(63)
        self.position = position  # what is copied already need not stay
        self._servers = session.servers
        self._tables = tables
        self._cut = 0

    @classmethod
    @asynccontextmanager
    async def taken(cls, session: Session, position: int, *, tables: bool) -> AsyncIterator["Hold"]:
        hold, channel = cls(session, position, tables), session.servers.any
        await hold.renew()
        renewing = channel.spawn(hold._keep_renewing())
        try:
            yield hold
        finally:
            renewing.cancel()
            with suppress(Error):  # it lapses by itself
                await channel.call(m.ReleaseBackup(hold.id), timeout=RELEASE_SECONDS)

    async def renew(self) -> None:
        """If this returns, the hold has stood without a break."""
        try:
            self._cut = await self._servers.any.call(m.HoldForBackup(self.id, self.position, self._tables))
        except Conflict as lapse:
            raise Disturbed(str(lapse), "replicas") from None

    async def outline(self) -> State:
        """The state as one server has it, which may not know where every partition ends."""
        try:
            return await self._state_at(self._servers.any, None)
        except Conflict as error:
            raise Disturbed(str(error), "replicas") from None

    async def state(self) -> State:
        """With each partition's end, producers and open transactions, from a replica of its shard."""
        state = await self.outline()
        unknown = {
            key: state.shards[partition.shard].replicas
            for key, partition in state.partitions.items()
            if partition.shard != NO_SHARD and not state.knows_end_of(partition)
        }
        troubles: dict[int, str] = {}
        for server in sorted(state.members(), key=lambda server: not server.up):
            if keys := [key for key, replicas in unknown.items() if server.id in replicas]:
                try:
                    theirs = await self._state_at(self._servers.channel(server.address), ONE_SERVER_SECONDS)
                    if theirs.me != server.id:
                        raise Conflict("another server answers there")
                except (Conflict, Unavailable) as error:
                    troubles[server.id] = f"{server.address} ({error})"
                    continue
                for key in keys:
                    state.partitions[key].end = theirs.partitions[key].end
                    del unknown[key]
        for key, replicas in unknown.items():
            raise Disturbed(
                f"no replica can say where topic {state.topic_of(key).name!r} ends: "
                + "; ".join(troubles[server] for server in replicas if server in troubles),
                "replicas",
            )
        return state

    async def available(self, state: State) -> tuple[Replica, list[str]]:
        """The available objects of all the servers merged, and the addresses of those that were left out."""
        replica, missed = Replica(), []
        for server in state.members():
            try:
                if server.up:
                    _merge(replica, await self._delta_at(self._servers.channel(server.address)))
                    continue
            except (Conflict, Unavailable):
                pass
            missed.append(server.address)
        if len(missed) == len(state.members()):  # or it is a single server
            try:
                _merge(replica, await self._delta_at(self._servers.any))
            except (Conflict, Unavailable) as error:
                raise Disturbed(str(error), "replicas") from None
        return replica, missed

    async def _state_at(self, channel: Channel, timeout: float | None) -> State:
        async def ask(at: int) -> m.StatePage:
            return await channel.call(m.GetStateForBackup(self.id, self._cut, at), timeout=timeout)

        first = await ask(0)
        data = bytearray(first.data)
        while len(data) < first.size:
            page = await ask(len(data))
            if page.server != first.server:
                raise Conflict("the connection has passed to another server")
            data += page.data
        return State.restore(memoryview(data))

    async def _delta_at(self, channel: Channel) -> Delta:
        async def ask(start: int) -> Page:
            encoded = await channel.call(m.GetAvailableForBackup(self.id, start), timeout=ONE_SERVER_SECONDS)
            return msgpack.decode(encoded, type=Page)

        page = await ask(0)
        delta, end = page.delta, end_of(page)
        while end < page.total:
            page = await ask(end)
            if page.delta.seen != delta.seen:
                raise Conflict("the connection has passed to another server")
            delta.versions += page.delta.versions
            end = end_of(page)
        return delta

    async def _keep_renewing(self) -> None:
        while True:
            await asyncio.sleep(m.BACKUP_HOLD_SECONDS / RENEWALS_PER_HOLD)
            with suppress(Error):  # the last renewal tells
                await self.renew()


def _merge(replica: Replica, delta: Delta) -> None:
    draft = Draft(replica, lambda seen: "")
    _finish(draft.merge(delta))
    if step := draft.step():
        _finish(replica.apply(step))


def _finish(work: Iterable[None]) -> None:
    for _ in work:
        pass
