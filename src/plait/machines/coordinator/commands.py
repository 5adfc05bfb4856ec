"""The coordinator's commands. They are a stored format, as are the calls among them."""

from msgspec import Struct

from plait.machines.coordinator.group import TopicOffsets
from plait.wire.groups import DeleteGroup, Join, Leave, Sync, Who


class _Command(Struct, tag=True, array_like=True, gc=False):
    pass


class StopWaiting(_Command):
    """A rebalance has waited long enough for the members of this generation."""

    group: str
    generation: int


class SetOffsets(_Command):
    who: Who
    offsets: dict[str, TopicOffsets]
    overtakes: bool = False  # those that transactions staged earlier. Those logged by 0.2.0 did not.


class DeleteOffsets(_Command):
    """The result is the topics that were spared, because the group subscribes to them."""

    group: str
    partitions: dict[str, list[int]]
    overtakes: bool = False  # as above. Those logged before 0.2.2 did not.


class Writer(Struct, array_like=True, frozen=True, gc=False):
    """A transactional producer, as of one epoch."""

    name: str
    producer: int
    epoch: int


class InitWriter(_Command):
    """Fences all earlier epochs. `writer` has no producer, unless a running client asks for a new epoch."""

    writer: Writer
    timeout_ms: int
    spare_producer: int


class StageOffsets(_Command):
    writer: Writer
    offsets: SetOffsets


class Decide(_Command):
    writer: Writer
    commit: bool


class Expire(_Command):
    """Forget the groups and writers that have long been idle, and the offsets of these deleted topics."""

    topic_ids: list[int]


Command = (
    Join | Sync | Leave | StopWaiting | SetOffsets | DeleteOffsets | DeleteGroup
    | InitWriter | StageOffsets | Decide | Expire
)  # fmt: skip
