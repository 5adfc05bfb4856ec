"""Which brokers there are, and which of them leads a partition."""

from collections.abc import Callable, Sequence

from plait.errors import Unavailable
from plait.log import views
from plait.log.log import Log
from plait.log.state import NO_SHARD, Partition, State
from plait.log.views import View
from plait.server.connection import Connection
from plait.wire.address import Address
from plait.wire.kafka.codes import Code
from plait.wire.kafka.fetch import NO_EPOCH
from plait.wire.kafka.messages import Broker

# librdkafka's transactions can hang if their coordinator leaves the list before they have found the next.
LISTED_WHEN_DOWN_MS = 20_000


async def is_fresh(log: Log) -> bool:
    try:
        await log.order.fresh()
    except Unavailable:
        return False
    return True


class Brokers:
    """A broker's id is its server's."""

    def __init__(self, state: State, advertise: Address | None, now_ms: Callable[[], int]) -> None:
        self._now_ms = now_ms
        self._state = state
        self._advertise = advertise

    @property
    def replication_factor(self) -> int:
        return self._state.replicas

    def ids(self) -> set[int]:
        """Of those that are down too."""
        return {server.id for server in self._state.members()} or {0}

    def this(self, connection: Connection) -> Broker:
        return self.one(self._state.me, connection)

    def one(self, number: int, connection: Connection) -> Broker:
        if server := self._state.servers.get(number):
            return Broker(server.id, *Address.parse(server.address))
        return Broker(0, *(self._advertise or connection.local_address))

    def all(self, connection: Connection) -> list[Broker]:
        state, lately = self._state, self._now_ms() - LISTED_WHEN_DOWN_MS
        servers = [s for s in state.members() if s.up or s.id == state.me or s.down_ms > lately]
        return [Broker(s.id, *Address.parse(s.address)) for s in servers] or [self.this(connection)]

    def replicas(self, partition: Partition) -> Sequence[int]:
        """The brokers that hold it, with its leader first. While it moves, they are those it moves to."""
        return () if partition.home == NO_SHARD else self._state.shards[partition.home].replicas

    def leader_of(self, view: View) -> int:
        """Any broker can serve a view, so this only spreads them."""
        up = [server.id for server in self._state.members() if server.up]
        return up[view.id % len(up)] if up else max(self._state.me, 0)

    def led_here(self, topic_name: str, index: int, known_epoch: int) -> Partition | View | Code:
        """The partition, if this broker may answer for it to a client that knows of this leader epoch."""
        topic = self._state.find(topic_name)
        if topic is None and not index and (view := views.find(self._state, topic_name)):
            return view
        if topic is None or not 0 <= index < len(topic.partitions):
            return Code.UNKNOWN_TOPIC_OR_PARTITION
        partition = topic.partitions[index]
        if known_epoch not in (partition.leader_epoch, NO_EPOCH):
            return (
                Code.FENCED_LEADER_EPOCH
                if known_epoch < partition.leader_epoch
                else Code.UNKNOWN_LEADER_EPOCH
            )
        return (
            partition if self._state.primary_of(partition) == self._state.me else Code.NOT_LEADER_OR_FOLLOWER
        )
