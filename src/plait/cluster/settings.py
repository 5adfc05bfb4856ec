"""What a server needs to be part of a cluster."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from plait.clocks.detectors import Detector, PhiAccrualDetector
from plait.errors import Invalid
from plait.runtime.keyvalues import KeyValues

HEARTBEAT_SECONDS = 0.1
DEFAULT_REPLICAS = 2
MAX_REPLICAS = 3


@dataclass(frozen=True, slots=True)
class ClusterSettings:
    connect: Callable[[], KeyValues]  # to etcd; it is called on the server's loop
    replicas: int | None = None  # by default the cluster's, or DEFAULT_REPLICAS for a new one
    zone: str = ""
    detector: Callable[[], Detector] = lambda: PhiAccrualDetector(HEARTBEAT_SECONDS)
    # Whether a host answers a ping within some seconds, or None if that cannot be known.
    probe: Callable[[str, float], Awaitable[bool | None]] | None = None

    def __post_init__(self) -> None:
        if self.replicas is not None and not 1 <= self.replicas <= MAX_REPLICAS:
            raise Invalid(f"the number of replicas must be from 1 to {MAX_REPLICAS}, not {self.replicas}")
