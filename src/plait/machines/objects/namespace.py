"""The objects of one namespace by name, and what reads make of them."""

from collections import OrderedDict
from typing import Any, Final, assert_never

from plait.errors import Conflict, TooLarge, WrongType
from plait.machines.objects.claims import Leases, Permits, Queue
from plait.machines.objects.table import PAGE_BYTES, Table
from plait.machines.objects.tables import Tables
from plait.wire import objects as o

MAX_OBJECTS = 100_000
MAX_BYTES = 256 << 20  # of keys, values and items, with their overhead
MAX_DELETIONS_LISTED = 1000
MAX_IDLE_PERMITS = 10_000  # locks that nobody holds are forgotten, the oldest first


class Latch:
    kind: Final = "latch"

    def __init__(self, name: str, count: int) -> None:
        self.name = name
        self.count = self.remaining = count


Object = Table | Permits | Queue | Latch


class Namespace:
    def __init__(self, number: int) -> None:
        self.objects: dict[str, Object] = {}
        self.tables = Tables()
        self.leases = Leases(number)
        self.queued_bytes = 0
        self.idle: OrderedDict[str, None] = OrderedDict()
        # The positions at which maps and references were deleted. The name "" stands for the oldest.
        self.deleted: dict[str, int] = {"": 0}

    def find(self, name: str, kind: o.Kind) -> Any:
        """The object, which is of the class for that kind; or None."""
        found = self.objects.get(name)
        if found is not None and found.kind != kind:
            raise WrongType(f"the name {name!r} is in use for a {found.kind}, so it cannot be a {kind}")
        if found is None and kind != "queue" and name.endswith(o.DEAD_LETTERS_SUFFIX):
            raise WrongType(f"names that end in {o.DEAD_LETTERS_SUFFIX!r} are kept for queues' dead letters")
        return found

    def latch(self, name: str, count: int) -> Latch | None:
        found: Latch | None = self.find(name, "latch")
        if found and found.count != count:
            raise Conflict(f"latch {name!r} began with a count of {found.count}, not {count}")
        return found

    def add(self, new: Object) -> Any:
        self.objects[new.name] = new
        if isinstance(new, Table):
            self.tables.all[new.name], new.changes_from = new, self.deleted_at(new.name)
        return new

    def deleted_at(self, name: str) -> int:
        return self.deleted.get(name, self.deleted[""])

    def note_deletion(self, name: str) -> None:
        self.tables.position += 1
        self.deleted.pop(name, None)
        self.deleted[name] = self.tables.position
        if len(self.deleted) > MAX_DELETIONS_LISTED:
            self.deleted[""] = self.deleted.pop(next(filter(None, self.deleted)))

    @property
    def free_bytes(self) -> int:
        return MAX_BYTES - self.tables.bytes - self.queued_bytes

    def check_room(self, objects: int, size: int) -> None:
        if objects and len(self.objects) + objects > MAX_OBJECTS:
            raise TooLarge(f"a namespace may have at most {MAX_OBJECTS} objects")
        if size > max(self.free_bytes, 0):
            raise TooLarge(f"a namespace may hold at most {MAX_BYTES >> 20} MiB; use several")

    def note_use(self, permits: Permits) -> None:
        self.idle.pop(permits.name, None)
        if not (permits.holders or permits.waiters):
            self.idle[permits.name] = None
            if len(self.idle) > MAX_IDLE_PERMITS:
                del self.objects[self.idle.popitem(last=False)[0]]

    def read(self, op: o.Read | o.ReadIf) -> object:
        match op:
            case o.Get():
                return _values(self.find(op.name, op.kind), op.keys)
            case o.Scan():
                return table.page(op.after) if (table := self.find(op.name, op.kind)) else ([], True)
            case o.Size():
                return found.size if (found := self.find(op.name, op.kind)) else 0
            case o.Remaining():
                return latch.remaining if (latch := self.latch(op.name, op.count)) else op.count
            case o.Leader():
                election: Permits | None = self.find(op.name, "election")
                return next((claim.value for claim in election.holders.values()), None) if election else None
            case o.ReadIf():
                if not self.holds(op.conditions):
                    return None
                result = self.read(op.read) if op.read else None
                return result, o.fingerprint(result)
            case _:
                assert_never(op)

    def holds(self, conditions: list[o.Condition]) -> bool:
        """Reads are compared by what they give, so a change that was undone again does no harm."""
        return all(o.fingerprint(self.read(read)) == seen for read, seen in conditions)

    def describe(self, found: Object) -> o.ObjectInfo:
        if isinstance(found, Table | Latch):
            return o.ObjectInfo(
                found.name, found.kind, found.size if isinstance(found, Table) else found.remaining
            )
        holders, waiters = (
            [o.ClaimInfo(self.leases.all[c.ticket.lease].owner, c.permits, c.fence) for c in claims.values()]
            for claims in (found.holders, found.waiters)
        )
        size = found.size if isinstance(found, Queue) else found.free
        return o.ObjectInfo(found.name, found.kind, size, holders, waiters)


def _values(table: Table | None, keys: list[bytes]) -> list[bytes | None]:
    values, room = [], PAGE_BYTES
    for key in keys:
        values.append(value := table.get(key) if table else None)
        if value and (room := room - len(value)) <= 0:
            break
    return values
