"""Shards, servers and their health."""

from collections.abc import Iterable
from typing import Literal

from plait.client.session import Session
from plait.client.values import as_natural
from plait.transport.channel import Channel
from plait.wire import messages as m
from plait.wire.counts import Counts, GetCounts


async def shards(session: Session) -> list[m.ShardInfo]:
    return await session.servers.any.call(m.ListShards())


async def add_shard(session: Session) -> m.ShardInfo:
    """Open a shard, and move its share of the partitions to it. Nothing is copied."""
    return await session.servers.any.call(m.AddShard(session.new_token()), changes=True)


async def finalize_shard(session: Session, shard: int) -> m.ShardInfo:
    """Close a shard for good, and move its partitions to the others. Its records stay readable."""
    return await session.servers.any.call(m.FinalizeShard(as_natural("shard", shard)), changes=True)


async def status(session: Session, server: str | None = None) -> m.Status:
    """As the server at an address sees it, or else any."""
    return await _channel_to(session, server).call(m.GetStatus())


async def counts(session: Session, server: str | None = None) -> Counts:
    """What the server at an address, or else any, has counted since it started."""
    return await _channel_to(session, server).call(GetCounts())


async def drain_server(session: Session, server: int) -> None:
    """Stop writing to a server, and copy its shards elsewhere. `status` shows when it is drained."""
    await _set_role(session, server, "draining")


async def undrain_server(session: Session, server: int) -> None:
    await _set_role(session, server, "active")


async def remove_server(session: Session, server: int) -> None:
    """Take a drained or dead server out for good. It is refused if records would be lost."""
    await _set_role(session, server, "removed")


async def recover(session: Session, *, without: Iterable[int] = ()) -> bool:
    """Rebuild a lost or rolled-back etcd from the servers, and return whether it had to.

    Every server that was up must answer, but for those named in `without`.
    """
    return await session.servers.any.call(m.Recover([as_natural("server", s) for s in without]))


def _channel_to(session: Session, server: str | None) -> Channel:
    return session.servers.channel(server) if server else session.servers.any


async def _set_role(session: Session, server: int, role: Literal["active", "draining", "removed"]) -> None:
    await session.servers.any.call(m.SetServerRole(as_natural("server", server), role), changes=True)
