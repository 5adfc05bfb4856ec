"""Which brokers there are, and which of them leads a partition. On a single server, it leads them all."""

from collections.abc import Sequence

from plait.log.state import Partition, State
from plait.server.connection import Connection
from plait.wire.address import Address
from plait.wire.kafka.codes import Code
from plait.wire.kafka.fetch import NO_EPOCH
from plait.wire.kafka.messages import Broker

_NODE_ID = 0


class Brokers:
    replication_factor = 1

    def __init__(self, state: State, advertise: Address | None) -> None:
        self._state = state
        self._advertise = advertise

    def this(self, connection: Connection) -> Broker:
        return Broker(_NODE_ID, *(self._advertise or connection.local_address))

    def all(self, connection: Connection) -> list[Broker]:
        return [self.this(connection)]

    def replicas(self, partition: Partition) -> Sequence[int]:
        """The brokers that hold it, with its leader first."""
        return (_NODE_ID,)

    def led_here(self, topic_name: str, index: int, known_epoch: int) -> Partition | Code:
        """The partition, if this broker may answer for it to a client that knows of this leader epoch."""
        topic = self._state.topics.get(topic_name)
        if topic is None or not 0 <= index < len(topic.partitions):
            return Code.UNKNOWN_TOPIC_OR_PARTITION
        partition = topic.partitions[index]
        if known_epoch in (partition.leader_epoch, NO_EPOCH):
            return partition
        return Code.FENCED_LEADER_EPOCH if known_epoch < partition.leader_epoch else Code.UNKNOWN_LEADER_EPOCH
