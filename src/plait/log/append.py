"""One batch on its way from a producer to its position."""

from collections.abc import Sequence

from msgspec import Struct

from plait.errors import Error
from plait.wire.batch import BatchHeader

UNORDERED = -1


class Append(Struct, eq=False, gc=False):
    """It ends with a `position` or a `void`."""

    key: int  # its partition's
    header: BatchHeader
    data: memoryview
    offset: int
    # Set when it joins a shard:
    shard: int = -1
    leader_epoch: int = -1
    place: int = -1  # at its primary in a cluster: the shard's length before it
    # Set when it is written:
    location: int = -1
    position: int = UNORDERED
    void: Error | None = None
    needs: Sequence["Outcome"] = ()  # it is void unless all of these are stored

    @property
    def settled(self) -> bool:
        return self.position != UNORDERED or self.void is not None


Outcome = Append | Error
