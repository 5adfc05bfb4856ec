"""The calls of Kafka's coordinators. There are no groups or transactions yet.

These answers keep idempotent producers and consumers that assign their own partitions working, and make
the others fail at once.
"""

from random import Random

from plait.wire.kafka import messages as m
from plait.wire.kafka.codes import Code

_GROUP = 0  # a kind of coordinator
# The one refusal that makes every client give up on a transactional id, and not retry until it times out.
_NO_TRANSACTIONS = Code.TRANSACTIONAL_ID_AUTHORIZATION_FAILED


def init_producer_id(request: m.InitProducerIdRequest, random: Random) -> m.InitProducerIdReply:
    if request.transactional_id is not None:
        return m.InitProducerIdReply(_NO_TRANSACTIONS)
    return m.InitProducerIdReply(Code.NONE, random.getrandbits(63), 0)


def find_coordinator(request: m.FindCoordinatorRequest, broker: m.Broker) -> m.FindCoordinatorReply:
    if request.key_type != _GROUP:
        return m.FindCoordinatorReply(_NO_TRANSACTIONS, "Plait does not support transactions yet")
    # A client waits for a missing coordinator, even to close. Given one, it sees that it cannot join.
    return m.FindCoordinatorReply(Code.NONE, None, broker.node_id, broker.host, broker.port)


def committed_offsets(request: m.OffsetFetchRequest) -> m.OffsetFetchReply:
    """There are none. librdkafka asks on every `assign` without an offset, and crashes if it cannot."""
    return m.OffsetFetchReply(
        [
            m.CommittedOffsets(topic.name, [m.CommittedOffset(index) for index in topic.partition_indexes])
            for topic in request.topics or ()
        ]
    )
