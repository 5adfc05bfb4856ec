"""A client's connections: one to any server, and in a cluster one to each primary that it writes to."""

from collections.abc import Callable, Sequence
from functools import partial

from plait.client.route import ANY_SERVER
from plait.runtime.seams import Runtime
from plait.transport.channel import Channel, Locate
from plait.transport.login import Credentials
from plait.wire.address import Address
from plait.wire.messages import Pong


class Servers:
    def __init__(
        self, runtime: Runtime, addresses: Sequence[Address], timeout: float, credentials: Credentials
    ) -> None:
        self.runtime = runtime
        self.credentials = credentials
        self._new_channel = partial(
            Channel, runtime, timeout=timeout, greet=self.greet, credentials=credentials
        )
        self._cluster_id: str | None = None
        self.any = self._new_channel(addresses)
        self.channels = {ANY_SERVER: self.any}
        self._followers: list[Channel] = []
        self.on_unreachable: Callable[[str], None] = lambda server: None

    def channel(self, server: str) -> Channel:
        channel = self.channels.get(server)
        if channel is None:
            address = [Address.parse(server)]
            self.any.learn(address)
            changed = partial(self._changed, server)
            channel = self.channels[server] = self._new_channel(address, on_change=changed)
        return channel

    def following(self, locate: Locate) -> Channel:
        """A channel to whichever server `locate` names. It asks again when that one will not do."""
        channel = self._new_channel((), locate=locate)
        self._followers.append(channel)
        if self.any.closed:
            channel.shut()
        return channel

    def stop_waiting(self, callback: Callable[[], object]) -> None:
        for channel in self.channels.values():
            channel.stop_waiting(callback)

    async def close(self) -> None:
        channels = [*self.channels.values(), *self._followers]
        for channel in channels:
            channel.shut()
        for channel in channels:
            await channel.close()

    def greet(self, pong: Pong) -> str | None:
        """An address may pass to another cluster, so the client stays with the one that it met first."""
        if self._cluster_id not in (None, pong.log_id):
            return "it belongs to another cluster"
        if pong.servers:
            self._cluster_id = pong.log_id
            self.any.learn(map(Address.parse, pong.servers))
        return None

    def _changed(self, server: str) -> None:
        if self.channels[server].unreachable:
            self.on_unreachable(server)
