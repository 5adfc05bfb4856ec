"""What an operator chooses about a server."""

from dataclasses import dataclass, field

from plait.errors import Invalid
from plait.log.catalog import MAX_OPEN_SHARDS
from plait.storage.limits import Limits
from plait.wire.address import DEFAULT_ADDRESS, Address

DEFAULT_SHARDS = 4


@dataclass(frozen=True, slots=True)
class Settings:
    listen: Address = field(default_factory=lambda: Address.parse(DEFAULT_ADDRESS))
    advertise: Address | None = None  # what Kafka clients are told; by default, the address they reached
    shards: int | None = None  # open at least this many; a new log gets DEFAULT_SHARDS
    insecure: bool = False
    limits: Limits = field(default_factory=Limits)

    def __post_init__(self) -> None:
        if self.shards is not None and not 1 <= self.shards <= MAX_OPEN_SHARDS:
            raise Invalid(f"the number of shards must be from 1 to {MAX_OPEN_SHARDS}, not {self.shards}")
