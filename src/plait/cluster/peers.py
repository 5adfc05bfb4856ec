"""The other servers: connections to them, heartbeats, and which of them are suspected of being down."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from plait.clocks.skew import SkewEstimator
from plait.cluster.messages import Health, Heartbeat
from plait.cluster.settings import HEARTBEAT_SECONDS, ClusterSettings
from plait.errors import NotNow
from plait.log.state import Server, State
from plait.runtime.seams import Runtime
from plait.transport.channel import Channel
from plait.wire import native
from plait.wire.address import Address
from plait.wire.messages import Call, Pong, Reply

CALL_SECONDS = 4.0
PROBE_SECONDS = 0.3
# A tick this late means that this server was the one that paused, so it blames nobody.
OWN_PAUSE_SECONDS = 0.5


class Peer:
    """Three connections, so that neither replication nor reads can hold up a heartbeat or a cut."""

    def __init__(
        self,
        runtime: Runtime,
        settings: ClusterSettings,
        cluster_id: str,
        server: Server,
        changed: Callable[[], None],
    ) -> None:
        def greet(pong: Pong) -> str | None:
            return (
                None
                if (pong.log_id, pong.token) == (cluster_id, server.token)
                else "another server answers there"
            )

        self._runtime = runtime
        self._probe = settings.probe
        self._changed = changed
        self._loop = asyncio.get_running_loop()
        self.address = server.address
        where = [Address.parse(server.address)]
        self.control = Channel(runtime, where, CALL_SECONDS, greet, self._control_changed)
        self._new_channel = partial(Channel, runtime, where, 2 * CALL_SECONDS, greet)
        self.data = self._new_channel()
        self.reads = self._new_channel()
        self.detector = settings.detector()
        self.detector.reset(self._loop.time())
        self.skew = SkewEstimator()
        self.health: Health | None = None
        self.suspected = False
        self.host_answers: bool | None = None  # known only with a probe, and once the host has answered one
        self._probing = False
        self._awaited_since: float | None = None
        self._again = False
        self._heartbeat = Heartbeat(-1, False)

    def beat(self, me: int, *, news: bool = False) -> None:
        self._heartbeat = Heartbeat(me, news or self._heartbeat.news)
        link = self.control.link
        if link is None:
            self.control.when_linked(_nothing)
        elif self._awaited_since is None:
            link.on_lost[self._lost] = None
            self._awaited_since, self._again = self._loop.time(), False
            link.send(self._heartbeat, partial(self._heard, self._runtime.now_ms()))
            self._heartbeat = Heartbeat(me, False)
        else:
            self._again = True  # the answer on its way may be from before the news

    def judge(self) -> bool:
        """Bring `suspected` up to date, and return whether it changed."""
        now = self._loop.time()
        late = self._awaited_since is not None and now - self._awaited_since > PROBE_SECONDS
        if self._probe and not self._probing and (late or self.host_answers is None):
            self._probing = True
            self.control.spawn(self._ping())
        # A closed connection that cannot be made again needs no timeout.
        suspected = self.control.unreachable or self.detector.suspects(now) or self.host_answers is False
        changed, self.suspected = suspected != self.suspected, suspected
        if changed and suspected:  # those who wait for its answers can turn to another holder
            self.reads.shut()
            self.reads = self._new_channel()
        return changed

    async def ask(self, query: Call[Reply]) -> Reply:
        """Raises NotNow if it does not answer, and as soon as it is suspected."""
        return await self.reads.ask(query)

    def tell(self, message: Call[Any] | bytearray) -> None:
        """Dropped if there is no connection."""
        if link := self.control.link:
            link.tell(message if isinstance(message, bytearray) else native.encode_request(0, message))

    def shut(self) -> None:
        for channel in (self.control, self.data, self.reads):
            channel.shut()

    async def _ping(self) -> None:
        assert self._probe
        answers = await self._probe(Address.parse(self.address).host, PROBE_SECONDS)
        if answers or self.host_answers is not None:
            self.host_answers = answers
        else:
            await asyncio.sleep(60)  # pings may be filtered here, so silence says nothing
        self._probing = False

    def _heard(self, sent_ms: int, reply: object) -> None:
        assert self._awaited_since is not None
        now = self._loop.time()
        round_trip, self._awaited_since = now - self._awaited_since, None
        if not isinstance(reply, Health):
            return
        before, self.health = self.health, reply
        self.host_answers = None if self.host_answers is None else True
        restarted = before is None or before.incarnation != reply.incarnation
        (self.detector.reset if restarted else self.detector.heard)(now)
        self.skew.sample(sent_ms, reply.wall_ms, round_trip)
        if self._again:
            self.beat(self._heartbeat.sender)
        if before is None or self.suspected or before.standing != reply.standing:
            self._changed()

    def _lost(self) -> None:
        self._awaited_since = None
        self._loop.call_soon(self.control.when_linked, _nothing)

    def _control_changed(self) -> None:
        if self.control.link:
            self.beat(self._heartbeat.sender)
        self._changed()


class Peers:
    """`changed` is called, soon after, when a peer's health or standing may have."""

    def __init__(
        self, runtime: Runtime, settings: ClusterSettings, state: State, changed: Callable[[], None]
    ) -> None:
        self._runtime = runtime
        self._settings = settings
        self._state = state
        self._changed = changed
        self._loop = asyncio.get_running_loop()
        self._ticked_at = self._loop.time()
        self._closed = False
        self.all: dict[int, Peer] = {}

    def follow_state(self) -> None:
        state = self._state
        wanted = {} if self._closed else {s.id: s for s in state.members() if s.token != state.owner}
        for number, peer in list(self.all.items()):
            if number not in wanted or wanted[number].address != peer.address:
                self.all.pop(number).shut()
        for number, server in wanted.items():
            if number not in self.all:
                self.all[number] = Peer(self._runtime, self._settings, state.cluster_id, server, self._review)
                self.all[number].beat(state.me)

    def tick(self) -> None:
        self._review()
        self._ticked_at = self._loop.time()
        for peer in self.all.values():
            peer.beat(self._state.me)

    async def ask(self, server: int, query: Call[Reply]) -> Reply:
        if server not in self.all:  # it has just been removed, or this server is stopping
            raise NotNow(f"there is no connection to server {server}", "replicas")
        return await self.all[server].ask(query)

    def spread_news(self) -> None:
        for peer in self.all.values():
            peer.beat(self._state.me, news=True)

    def suspects(self) -> list[int]:
        return [number for number, peer in self.all.items() if peer.suspected]

    def heard(self) -> dict[int, Health]:
        return {
            number: peer.health for number, peer in self.all.items() if peer.health and not peer.suspected
        }

    def close(self) -> None:
        self._closed = True
        self.follow_state()

    def _review(self) -> None:
        now = self._loop.time()
        if now - self._ticked_at > HEARTBEAT_SECONDS + OWN_PAUSE_SECONDS:
            self._ticked_at = now
            for peer in self.all.values():
                if not peer.suspected:
                    peer.detector.reset(now)
        if [peer for peer in self.all.values() if peer.judge()]:
            self.spread_news()
        self._changed()


def _nothing() -> None:
    pass
