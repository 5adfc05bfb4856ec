"""A client's connection and outbox. They belong to one process; a forked child makes its own."""

import os
import weakref
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, Self, TypeVar

from plait.client.login import LoginLike, as_login
from plait.client.machines import Machine
from plait.client.outbox import Outbox
from plait.client.route import Placement
from plait.client.servers import Servers
from plait.client.slices import Writer
from plait.errors import Invalid, WrongType
from plait.runtime.seams import Runtime
from plait.transport.login import Credentials
from plait.wire.address import DEFAULT_ADDRESS, Address
from plait.wire.objects import MAX_LEASE_MS, MIN_LEASE_MS

DEFAULT_TIMEOUT_SECONDS = 30.0
DEFAULT_CONNECT_TIMEOUT_SECONDS = 5.0
DEFAULT_LEASE_SECONDS = 10.0

T = TypeVar("T")


def parse_servers(servers: str | Sequence[str] | None) -> list[Address]:
    if servers is None:
        servers = os.environ.get("PLAIT_SERVER") or DEFAULT_ADDRESS
    texts = servers.split(",") if isinstance(servers, str) else servers
    return [Address.parse(text) for text in texts or [""]]


@dataclass(frozen=True, slots=True)
class Options:
    runtime: Runtime
    addresses: Sequence[Address]
    timeout: float = DEFAULT_TIMEOUT_SECONDS
    connect_timeout: float = DEFAULT_CONNECT_TIMEOUT_SECONDS
    placement: Placement | None = None
    threaded: bool = False  # whether callers are on other threads than the loop
    lease: float = DEFAULT_LEASE_SECONDS
    may_block: bool = False  # whether users' code may hold up the loop, so that leases need a thread
    credentials: Credentials = field(default_factory=Credentials)

    def __post_init__(self) -> None:
        if not all(isinstance(n, int | float) for n in (self.timeout, self.connect_timeout, self.lease)):
            raise WrongType("timeouts and the lease are numbers of seconds")
        if not (self.timeout > 0 and self.connect_timeout > 0):
            raise Invalid("timeouts are positive numbers of seconds")
        if not MIN_LEASE_MS <= self.lease * 1000 <= MAX_LEASE_MS:
            raise Invalid(f"a lease lasts from {MIN_LEASE_MS / 1000} to {MAX_LEASE_MS // 1000} seconds")

    @classmethod
    def of_program(
        cls,
        servers: str | Sequence[str] | None,
        login: LoginLike,
        timeout: float,
        connect_timeout: float,
        placement: Placement | None,
        lease: float,
    ) -> Self:
        """For a user's program on a real network. The environment fills in the servers and the login."""
        addresses, login = parse_servers(servers), as_login(login)
        return cls(
            login.runtime(),
            addresses,
            timeout,
            connect_timeout,
            placement,
            lease=lease,
            may_block=True,
            credentials=login.credentials(),
        )


class Session:
    """Make it on the loop that will run it."""

    def __init__(self, options: Options) -> None:
        self.servers = Servers(options.runtime, options.addresses, options.timeout, options.credentials)
        self.outbox = Outbox(options.runtime, self.servers, options.placement, threaded=options.threaded)
        self.random = options.runtime.random
        self.writers: list[Writer] = []  # that the next transactions may use
        self.farewells: dict[Callable[[], Awaitable[None]], None] = {}  # to be said before the session closes
        self.options = options
        self._parts: dict[tuple[object, str], Any] = {}

    def part(self, make: Callable[["Session", str], T], name: str) -> T:
        """What this process keeps for one name: made once, so that a forked child gets its own."""
        part: T | None = self._parts.get((make, name))
        if part is None:
            part = self._parts[make, name] = make(self, name)
        return part

    def machine(self, name: str) -> Machine:
        return self.part(_new_machine, name)

    def new_token(self) -> int:
        """By which a server knows a change that is sent again."""
        return self.random.getrandbits(63)


def _new_machine(session: Session, name: str) -> Machine:
    return Machine(session.options.runtime, session.servers, name)


class Forkable(Protocol):
    def _leave_to_parent(self) -> object:
        """Forget, and return, whatever belongs to the parent process."""


clients: weakref.WeakSet[Forkable] = weakref.WeakSet()
# Never freed: closing an inherited transport would take its socket out of the parent's poller too.
_inherited: list[object] = []
os.register_at_fork(
    after_in_child=lambda: _inherited.extend(client._leave_to_parent() for client in list(clients))
)
