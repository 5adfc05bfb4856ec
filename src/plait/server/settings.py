"""What an operator chooses about a server."""

from collections.abc import Callable
from dataclasses import dataclass, field

from plait.cluster.settings import ClusterSettings
from plait.errors import Invalid
from plait.log.shards import MAX_OPEN_SHARDS
from plait.runtime.secret_files import Reloaded
from plait.runtime.tls import Contexts
from plait.storage.cold.tier import BucketSettings
from plait.storage.limits import Limits
from plait.wire.address import DEFAULT_ADDRESS, Address
from plait.wire.users import User

DEFAULT_CONNECTIONS = 10_000
DEFAULT_SHARDS = 4  # of a new single server
DEFAULT_SHARDS_IN_CLUSTER = 1
EVERY_INTERFACE = ("0.0.0.0", "::")


@dataclass(frozen=True, slots=True)
class Settings:
    listen: Address = field(default_factory=lambda: Address.parse(DEFAULT_ADDRESS))
    advertise: Address | None = None  # what others are told to connect to
    shards: int | None = None  # at least this many have this server as primary
    insecure: bool = False
    tls: Reloaded[Contexts] | None = None
    first_user: Callable[[], User] | None = None  # with one, every client must log in
    connections: int = DEFAULT_CONNECTIONS
    cluster: ClusterSettings | None = None
    limits: Limits = field(default_factory=Limits)
    bucket: BucketSettings | None = None

    def __post_init__(self) -> None:
        if self.cluster and (self.advertise or self.listen).host in EVERY_INTERFACE:
            raise Invalid("the other servers need an address at which to reach this one; give --advertise")
        if self.cluster and self.first_user and not self.tls:
            raise Invalid("a cluster's servers know each other by certificate, so login needs --tls-cert too")
        if self.connections < 1:
            raise Invalid(f"the limit on connections must be at least 1, not {self.connections}")
        if self.shards is not None and not 1 <= self.shards <= MAX_OPEN_SHARDS:
            raise Invalid(f"the number of shards must be from 1 to {MAX_OPEN_SHARDS}, not {self.shards}")

    @property
    def may_be_exposed(self) -> bool:
        return self.insecure or bool(self.tls and self.first_user)
