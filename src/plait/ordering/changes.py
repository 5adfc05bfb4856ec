"""Changes of configuration. They travel in cuts, so each takes effect at one point of the order.

A change is judged when it is applied, against ordered state alone. Applying one twice does no harm.
"""

from typing import Literal

from msgspec import Struct

from plait.wire.topics import Retention


class _Change(Struct, tag=True, frozen=True):
    pass


class AddShard(_Change, frozen=True):
    token: int


class FinalizeShard(_Change, frozen=True):
    id: int


class CreateTopic(_Change, frozen=True):
    name: str
    id: int
    partitions: int
    retention: Retention


class ConfigureTopic(_Change, frozen=True):
    """It is refused if the topic was made or configured after cut `as_of`."""

    id: int
    retention: dict[Literal["ms", "bytes"], int | None]
    as_of: int | None = None


class DeleteTopic(_Change, frozen=True):
    id: int


class NewStart(Struct, array_like=True, frozen=True):
    """A partition loses the records below `offset`. The last of them was just below `position`."""

    partition: int
    offset: int
    position: int
    bytes_before: int


class TrimTopic(_Change, frozen=True):
    """A trim made by retention names the policy it followed, and is void if that has since changed."""

    id: int
    starts: list[NewStart]
    policy: Retention | None = None


Change = AddShard | FinalizeShard | CreateTopic | ConfigureTopic | DeleteTopic | TrimTopic
