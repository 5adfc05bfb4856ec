"""What each write does to a namespace. One that is refused has changed nothing."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TypeVar, assert_never

from msgspec import DecodeError, Struct, msgpack

from plait.errors import Conflict, Error, Invalid, NotFound, Unavailable, WrongType
from plait.machines.machine import Step
from plait.machines.objects import snapshots
from plait.machines.objects.claims import Claim, Lease, Permits, Queue, grant_of
from plait.machines.objects.namespace import Latch, Namespace
from plait.machines.objects.table import ENTRY_OVERHEAD_BYTES, Table, weight
from plait.wire import objects as o
from plait.wire.messages import Failure, TransactionId

GRANT_BYTES = 1 << 20  # in one reply

Made = TypeVar("Made", Table, Permits, Queue, Latch)

_decode_count = msgpack.Decoder(o.Int64).decode


class Expire(Struct, tag=True, array_like=True):
    """End these leases, and remove some of the keys whose time is up."""

    leases: list[int]


Command = o.Submit | Expire


class Objects:
    def __init__(self, number: int = 0) -> None:
        self.space = Namespace(number)
        self.news: dict[
            str | int, None
        ] = {}  # the objects and leases that have some, for the service to take

    def apply(self, command: Command, step: Step) -> o.Results | None:
        if (leases := self.space.leases).predate(step.restored_ms):  # any holder may have been succeeded
            self._close(list(leases.all))
            leases.last_fence = leases.first_fence_after(step.restored_ms)
        if isinstance(command, Expire):
            self._close(command.leases)
            self.space.tables.expire(step.wall_ms)
            self._take_grants(None)
            return None
        if command.transaction and not step.transaction:
            raise Unavailable("the transaction took too long, and was aborted", "replicas")
        results: list[object] = []
        failures: dict[int, Failure] = {}
        for number, op in enumerate(command.ops):
            try:
                results.append(self._write(op, step))
            except Error as refusal:
                results.append(None)
                failures[number] = Failure.of(refusal)
        if step.transaction:
            step.decide(commit=results == [True])
        return o.Results(results, failures, self._take_grants(command.lease))

    def abandon(self, transaction: TransactionId, step: Step) -> None:
        pass

    def snapshot(self) -> Iterable[bytes]:
        return snapshots.take(self.space)

    def restore(self, part: memoryview) -> None:
        snapshots.restore(self.space, part)

    def _write(self, op: o.Write, step: Step) -> object:
        space = self.space
        match op:
            case o.Put():
                self._check([op])
                return self._put(op, step)
            case o.Add():
                return self._add(op)
            case o.Swap():
                self._check([put := op.put])
                table = space.find(put.name, put.kind)
                if not all((table and table.get(key)) in op.expected for key, _ in put.items):
                    return False
                self._put(put, step)
                return True
            case o.Acquire():
                return self._acquire(op)
            case o.Release():
                if claim := space.leases.get(op.ticket.lease).claims.get(op.ticket.number):
                    self._serve(self._release(claim, op.ending))
            case o.Enqueue():
                self._check([op])
                queue = self._queue(op.name, op.limits)
                if fits := self._fits([op]):
                    self._enqueue(queue, op.values)
                return fits
            case o.Take():
                return self._take(op)
            case o.Commit():
                return self._commit(op, step)
            case o.CountDown():
                latch = space.latch(op.name, op.count) or self._new(Latch(op.name, op.count))
                latch.remaining = max(latch.remaining - 1, 0)
                self.news[op.name] = None
                return latch.remaining
            case o.Now():
                return space.tables.position
            case o.OpenLease():
                space.leases.open(Lease(op.id, op.ms, op.owner))
            case o.CloseLease():
                self._close([op.id])
            case o.Delete():
                self._delete(op.name)
            case _:
                assert_never(op)
        return None

    def _new(self, new: Made) -> Made:
        self.space.check_room(1, 0)
        self.space.add(new)
        return new

    # Tables, and several writes as one

    def _check(self, writes: Sequence[o.Put | o.Enqueue | o.Check]) -> None:
        """Raise whatever would stop any of them, but for a full queue."""
        space, growth = self.space, 0
        new: dict[str, o.Kind] = {}
        for op in writes:
            if isinstance(op, o.Put):
                space.leases.check_fence(op.fence)
                self._check_name(op.name, op.kind, new)
                for key, value in op.items:
                    if value is not None:
                        growth += len(key) + len(value) + ENTRY_OVERHEAD_BYTES
                        if op.kind == "counter":
                            _check_count(value)
            elif isinstance(op, o.Enqueue):
                self._check_name(op.name, Queue.kind, new)
                growth += sum(weight(b"", value) for value in op.values)
            else:
                space.leases.check_fence(op.fence)
        if growth > space.free_bytes:  # only then is it worth looking up what they replace
            for op in writes:
                if isinstance(op, o.Put) and (table := space.find(op.name, op.kind)):
                    growth -= sum(weight(key, table.get(key)) for key, _ in op.items)
        elif not new:
            return
        space.check_room(len(new), growth)

    def _check_name(self, name: str, kind: o.Kind, new: dict[str, o.Kind]) -> None:
        if self.space.find(name, kind) is None and new.setdefault(name, kind) != kind:
            raise WrongType(f"the name {name!r} cannot be both a {new[name]} and a {kind}")

    def _put(self, op: o.Put, step: Step) -> int:
        space = self.space
        table = space.objects.get(op.name) or space.add(Table(op.name, op.kind))
        assert isinstance(table, Table)
        deadline = None if op.ttl_ms is None else step.wall_ms + op.ttl_ms
        found = 0
        for key, value in op.items:
            found += space.tables.put(table, key, value, deadline)
        return found

    def _add(self, op: o.Add) -> int:
        table = self.space.find(op.name, "counter")
        old = table and table.get(b"")
        total = (_decode_count(old) if old else 0) + op.amount
        if not -(1 << 63) <= total < 1 << 63:
            raise Invalid(f"counter {op.name!r} would overflow: {total} does not fit 64 bits")
        self.space.tables.put(table or self._new(Table(op.name, "counter")), b"", msgpack.encode(total))
        return total

    def _commit(self, op: o.Commit, step: Step) -> bool:
        if not self.space.holds(op.conditions):
            return False
        self._check(op.writes)
        if not self._fits([write for write in op.writes if isinstance(write, o.Enqueue)]):
            raise Conflict("a queue is full, so nothing was changed")
        for write in op.writes:
            if isinstance(write, o.Put):
                self._put(write, step)
            elif isinstance(write, o.Enqueue):
                self._enqueue(self._queue(write.name, write.limits), write.values)
        return True

    def _delete(self, name: str) -> None:
        space = self.space
        if (found := space.objects.get(name)) is None:
            raise NotFound(f"there is no consistent object {name!r}")
        if isinstance(found, Permits | Queue) and (found.holders or found.waiters):
            raise Conflict(f"{found.kind} {name!r} is held or waited for")
        if isinstance(found, Table):
            space.tables.drop(found)
            if found.kind in ("map", "reference"):  # its watchers are told that they have missed something
                space.note_deletion(name)
        elif isinstance(found, Queue):
            space.queued_bytes -= sum(weight(b"", value) for value, _ in found.items)
        del space.objects[name]
        space.idle.pop(name, None)
        self.news[name] = None

    # Claims

    def _acquire(self, op: o.Acquire) -> bool:
        space = self.space
        space.leases.check_may_claim(op.ticket)
        if op.permits > op.capacity:
            raise Invalid(
                f"{op.kind} {op.name!r} has {op.capacity} permit(s), so nobody can hold {op.permits}"
            )
        permits: Permits = space.find(op.name, op.kind) or self._new(Permits(op.name, op.kind, op.capacity))
        if permits.capacity != op.capacity:
            if permits.holders:
                raise Conflict(
                    f"{op.kind} {op.name!r} is in use with {permits.capacity} permits, not {op.capacity}"
                )
            permits.capacity = permits.free = op.capacity
        if not op.wait and (permits.waiters or permits.free < op.permits):
            return False
        space.leases.place(permits, Claim(op.ticket, op.name, op.permits, op.value))
        self._serve(permits)
        return True

    def _take(self, op: o.Take) -> bool:
        self.space.leases.check_may_claim(op.ticket)
        queue = self._queue(op.name, op.limits)
        if op.wait or queue.items:
            self.space.leases.place(queue, Claim(op.ticket, op.name))
            self._serve(queue)
            return True
        return False

    def _queue(self, name: str, limits: o.QueueLimits) -> Queue:
        queue: Queue = self.space.find(name, "queue") or self._new(Queue(name))
        queue.capacity = limits.capacity or queue.capacity
        queue.deliveries = limits.deliveries or queue.deliveries
        return queue

    def _fits(self, ops: list[o.Enqueue]) -> bool:
        added: Counter[str] = Counter()
        for op in ops:
            queue = self.space.find(op.name, "queue")
            added[op.name] += len(op.values)
            capacity = op.limits.capacity or (queue and queue.capacity)
            if capacity and (queue.size if queue else 0) + added[op.name] > capacity:
                return False
        return True

    def _enqueue(self, queue: Queue, values: list[bytes]) -> None:
        queue.items.extend((value, 0) for value in values)
        self.space.queued_bytes += sum(weight(b"", value) for value in values)
        self._serve(queue)

    def _release(self, claim: Claim, ending: o.Ending, *, unseen: bool = False) -> Permits | Queue:
        """An item may have gone `unseen` to a worker that was already dead."""
        space = self.space
        target = space.objects[claim.name]
        assert isinstance(target, Permits | Queue)
        space.leases.remove(target, claim)
        if target.name.endswith(o.FOLLOWERS_SUFFIX):
            self.news[target.name] = None
        if isinstance(target, Queue) and claim.fence is not None:
            dead = (
                ending == "failed"
                and claim.deliveries >= max(target.deliveries, 1 + unseen)
                and self._dead_letters(target)
            )
            if dead or ending == "done":
                space.queued_bytes -= weight(b"", claim.value)
                self.news[target.name] = None
            else:
                target.items.appendleft((claim.value, claim.deliveries - (ending == "unused")))
            if dead:
                self._enqueue(dead, [claim.value])
        return target

    def _dead_letters(self, queue: Queue) -> Queue | None:
        """No limit may lose an item, so this heeds none. A dead letter that fails stays where it is."""
        name = queue.name + o.DEAD_LETTERS_SUFFIX
        if queue.name.endswith(o.DEAD_LETTERS_SUFFIX) or len(name) > o.MAX_NAME_CHARACTERS:
            return None
        dead: Queue = self.space.find(name, "queue") or self.space.add(Queue(name))
        return dead

    def _serve(self, target: Permits | Queue) -> None:
        self.space.leases.serve(target)
        if isinstance(target, Permits):
            self.space.note_use(target)

    def _close(self, lease_ids: list[int]) -> None:
        leases = self.space.leases.all
        claims = [
            claim
            for lease in filter(None, map(leases.get, set(lease_ids)))
            for claim in lease.claims.values()
        ]
        # Waiters go first, so that nothing is granted to them. The oldest item ends up in front.
        claims.sort(key=lambda c: (c.fence is not None, -(c.fence or 0), c.ticket.lease, c.ticket.number))
        targets = {claim.name: self._release(claim, "failed", unseen=True) for claim in claims}
        for lease_id in lease_ids:
            leases.pop(lease_id, None)
            self.news[lease_id] = None
        for target in targets.values():
            self._serve(target)

    def _take_grants(self, caller: int | None) -> list[o.Grant]:
        """The caller's go back with its reply, which spares them a round trip."""
        leases = self.space.leases
        granted, leases.granted = leases.granted, []
        grants, room = [], GRANT_BYTES
        for claim in granted:
            if claim.ticket.lease == caller and room > 0:
                grants.append(grant_of(claim))
                room -= weight(b"", claim.value)
            else:
                self.news[claim.ticket.lease] = None
        return grants


def _check_count(value: bytes) -> None:
    try:
        _decode_count(value)
    except DecodeError:
        raise Invalid("a counter holds an integer of at most 64 bits") from None
