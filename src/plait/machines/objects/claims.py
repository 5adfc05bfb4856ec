"""Leases, and what is held under them: permits and queues' items. Claims are granted in the order made."""

from collections import OrderedDict, deque
from typing import Final

from msgspec import Struct

from plait.errors import LockLost, TooLarge
from plait.wire.objects import Grant, PermitsKind, Ticket

MAX_LEASES = 100_000
MAX_CLAIMS_PER_LEASE = 100_000
# A fence's low bits tell its namespace, so that a plain int from another one is refused.
FENCE_STEP = 1 << 16
# A restore takes fences on to this many steps for each millisecond since 2020, which lasts until 2089.
FENCES_PER_MS, FENCE_EPOCH_MS = 64, 1_577_836_800_000
DEFAULT_DELIVERIES = 10


class Claim(Struct, array_like=True, frozen=True, gc=False):
    ticket: Ticket
    name: str
    permits: int = 1
    value: bytes = b""  # an election's candidate, or the item that it has taken
    deliveries: int = 0
    fence: int | None = None  # once it is granted


class Lease(Struct, array_like=True, eq=False):
    id: int
    ms: int
    owner: str
    claims: dict[int, Claim] = {}  # by number; those that are granted are in the order of their fences

    def grants(self, after: int, max_bytes: int) -> list[Grant]:
        newer: list[Claim] = []
        for claim in reversed(self.claims.values()):
            if claim.fence is not None:
                if claim.fence <= after:
                    break
                newer.append(claim)
        grants = []
        while newer and max_bytes > 0:
            grants.append(grant_of(newer.pop()))
            max_bytes -= len(grants[-1].value) + 30
        return grants


def grant_of(claim: Claim) -> Grant:
    return Grant(claim.ticket.number, claim.fence or 0, claim.value, claim.deliveries)


class Claimed:
    """An object whose claims wait in line."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.holders: dict[Ticket, Claim] = {}
        self.waiters: OrderedDict[Ticket, Claim] = OrderedDict()


class Permits(Claimed):
    """A lock and an election have one."""

    def __init__(self, name: str, kind: PermitsKind, capacity: int) -> None:
        super().__init__(name)
        self.kind = kind
        self.capacity = self.free = capacity


class Queue(Claimed):
    kind: Final = "queue"

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.items: deque[tuple[bytes, int]] = deque()  # each with how often it has been delivered
        self.capacity: int | None = None
        self.deliveries = DEFAULT_DELIVERIES

    @property
    def size(self) -> int:
        return len(self.items) + len(self.holders)


class Leases:
    def __init__(self, namespace: int) -> None:
        self.all: dict[int, Lease] = {}
        self.last_fence = namespace % FENCE_STEP
        self.fences: set[int] = set()  # of the present holders of permits
        self.granted: list[Claim] = []  # by the command in hand

    def first_fence_after(self, restored_ms: int) -> int:
        """Past those that the log gave out after its backup's cut, of which nothing is known."""
        return (restored_ms - FENCE_EPOCH_MS) * FENCES_PER_MS * FENCE_STEP + self.last_fence % FENCE_STEP

    def predate(self, restored_ms: int) -> bool:
        return restored_ms > 0 and self.last_fence < self.first_fence_after(restored_ms)

    def open(self, lease: Lease) -> None:
        if len(self.all) >= MAX_LEASES:
            raise TooLarge(f"a namespace may have at most {MAX_LEASES} clients that hold leases")
        self.all.setdefault(lease.id, lease)

    def get(self, lease_id: int) -> Lease:
        if lease := self.all.get(lease_id):
            return lease
        raise LockLost("the client's lease has expired, and all that it held has passed on")

    def check_may_claim(self, ticket: Ticket) -> None:
        claims = self.get(ticket.lease).claims
        if ticket.number in claims or len(claims) >= MAX_CLAIMS_PER_LEASE:
            raise TooLarge(f"a client may hold or wait for at most {MAX_CLAIMS_PER_LEASE} different things")

    def check_fence(self, fence: int | None) -> None:
        if fence is not None and fence not in self.fences:
            if (fence - self.last_fence) % FENCE_STEP:
                raise LockLost(f"fence {fence} was not given in this namespace")
            raise LockLost(f"fence {fence} is stale: its lock has been released, or has passed on")

    def place(self, target: Permits | Queue, claim: Claim) -> None:
        """As a waiter, or as a holder if it has a fence."""
        claims = self.all[claim.ticket.lease].claims
        claims.pop(claim.ticket.number, None)
        claims[claim.ticket.number] = claim
        if claim.fence is None:
            target.waiters[claim.ticket] = claim
            return
        target.holders[claim.ticket] = claim
        if isinstance(target, Permits):
            target.free -= claim.permits
            self.fences.add(claim.fence)

    def remove(self, target: Permits | Queue, claim: Claim) -> None:
        del self.all[claim.ticket.lease].claims[claim.ticket.number]
        del (target.waiters if claim.fence is None else target.holders)[claim.ticket]
        if claim.fence is not None and isinstance(target, Permits):
            target.free += claim.permits
            self.fences.remove(claim.fence)

    def serve(self, target: Permits | Queue) -> None:
        """Grant what can be, from the head of the line. Only those who get something are woken."""
        while first := next(iter(target.waiters.values()), None):
            if not (target.items if isinstance(target, Queue) else first.permits <= target.free):
                break
            value, deliveries = target.items.popleft() if isinstance(target, Queue) else (first.value, 0)
            del target.waiters[first.ticket]
            self.last_fence += FENCE_STEP
            self.granted.append(
                Claim(first.ticket, first.name, first.permits, value, deliveries + 1, self.last_fence)
            )
            self.place(target, self.granted[-1])
