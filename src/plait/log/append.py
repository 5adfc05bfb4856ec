"""One batch on its way from a producer to its position."""

from msgspec import Struct

from plait.log.state import Partition
from plait.wire.batch import BatchHeader

UNORDERED = -1


class Append(Struct, eq=False, gc=False):
    partition: Partition
    header: BatchHeader
    data: memoryview
    offset: int
    # Set when it is written:
    shard: int = -1
    leader_epoch: int = -1
    location: int = -1
    # Set when a cut includes it:
    position: int = UNORDERED
