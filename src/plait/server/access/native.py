"""What each of Plait's own calls needs. One that is not listed is for administrators."""

from collections.abc import Iterable, Iterator
from typing import Any

from msgspec.structs import replace

from plait.available import messages as a
from plait.errors import Denied
from plait.log import transactions
from plait.log.state import State
from plait.machines.objects.service import ObjectService
from plait.machines.service import Service
from plait.server.access.permit import TO_ADMINISTER, TO_WATCH, Need, Permit
from plait.wire import groups as g
from plait.wire import messages as m
from plait.wire import objects as o
from plait.wire import users as u
from plait.wire.counts import GetCounts
from plait.wire.topics import INTERNAL_PREFIX

_JOB_HOLD = "job "  # how `plait.streams` names a job's hold on its input
_OF_EVERY_LOG = (g.COORDINATOR, f"{o.OBJECTS}.default")  # machines, though they are made at their first call


def check(permit: Permit, state: State, request: m.Call[Any]) -> None:
    """But for an append, whose batches the log checks as it finds their topics."""
    permit.check(_of_request(permit, state, request))


def check_machine_call(permit: Permit, state: State, machine: str, call: m.Call[Any]) -> None:
    if isinstance(call, o.Submit) and call.transaction:
        _check_owner(permit, state, call.transaction)
    permit.check(_of_group_call(call) if machine == g.COORDINATOR else _of_object_call(permit, machine, call))


def check_after_waiting(permit: Permit, machine: str, service: Service, call: Any, found: Any) -> None:
    """A grant may have been revoked before there was anything to tell."""
    permit.check(_of_object_call(permit, machine, call))
    if isinstance(call, o.Listen):
        permit.check(_of_claims(machine, service, call.lease, (grant.number for grant in found)))


def refusals_of(permit: Permit, operations: list[a.Operation]) -> dict[int, m.Failure]:
    """By the operation's place."""
    refusals = {}
    for at, operation in enumerate(() if permit.unlimited else operations):
        if not isinstance(operation, a.TakeIds | a.ListObjects):
            reads = isinstance(operation, a.Get | a.Scan)
            try:
                permit.check([Need("read" if reads else "write", "available", operation.target.name)])
            except Denied as refusal:
                refusals[at] = m.Failure.of(refusal)
    return refusals


def available_results(permit: Permit, reply: a.Results, refusals: dict[int, m.Failure]) -> a.Results:
    """With the refusals in their places, and less what a listing may not show to this user."""
    for result in () if permit.unlimited else reply.results:
        if isinstance(result, a.Result) and result.objects:
            result.objects = tuple(one for one in result.objects if permit.may_see("available", one.name))
    for at, refusal in refusals.items():
        reply.results.insert(at, refusal)
    return reply


def may_reach(permit: Permit, machine: str) -> bool:
    return machine == g.COORDINATOR or permit.reaches(_namespace(machine), "see")


async def answer(permit: Permit, machine: str, service: Service, call: Any, once: m.Once | None) -> object:
    """The machine's answer, less what a listing may not show to this user."""
    if isinstance(call, g.ResetGroup) and not call.topics:  # all that the group has read
        read: Any = await service.answer(g.GetOffsets(call.name), None)
        permit.check(Need("read", "topic", name) for name in read.offsets)
    elif isinstance(call, o.Renew):  # so a lease ends with the grant for anything that it holds or waits for
        permit.check(_of_claims(machine, service, call.lease))
    found: Any = await service.answer(call, once)
    if isinstance(call, g.DescribeGroups) and not permit.unlimited:
        return [group for group in found if permit.may_see("group", group.name)]
    while isinstance(call, o.Inspect) and found:  # an empty page would end the listing
        if shown := [one for one in found if permit.may_see("object", f"{_namespace(machine)}/{one.name}")]:
            return shown
        found = await service.answer(replace(call, after=found[-1].name), once)
    return found


def _of_request(permit: Permit, state: State, request: m.Call[Any]) -> Iterator[Need]:
    match request:
        case m.Ping() | m.Tail() | m.ListShards() | u.ListUsers() | m.ListMachines() | m.RecordAt():
            pass  # the last three show only what this user may see
        case m.GetStatus() | GetCounts():
            yield TO_WATCH
        case m.Read() | m.Seek():
            yield from (Need("read", "topic", name) for name in request.topics)
        case m.DescribeTopics():
            yield from [] if request.name is None else [Need("see", "topic", request.name)]
        case m.FindTopic():
            yield Need("write" if request.create else "see", "topic", request.name)
        case m.CreateTopic():
            yield Need("write", "topic", request.name)
        case m.ConfigureTopic() | m.Trim():
            yield Need("manage", "topic", request.name)
        case m.DeleteTopic():
            if request.id not in state.deleted_topic_ids:
                yield Need("manage", "topic", topic.name if (topic := state.find(request.id)) else "*")
        case m.Hold() if request.name.startswith(_JOB_HOLD):
            yield Need("read", "topic", request.topic)
            yield Need("write", "job", request.name.removeprefix(_JOB_HOLD))
        case m.Hold():
            yield Need("manage", "topic", request.topic)
        case m.FindMachine() | m.CallMachine():
            if request.name in _OF_EVERY_LOG or INTERNAL_PREFIX + request.name in state.topics:
                if not may_reach(permit, request.name):
                    yield Need("read", "object", f"{_namespace(request.name)}/*")
            else:  # the call makes it, for good
                yield from _within(permit, "read", request.name)
        case m.AppendAndDecide():
            yield from _of_request(permit, state, request.command)
        case m.Begin():
            if not permit.writes_somewhere():
                yield Need("write", "topic", "*")
            if request.judge is not None:
                yield from _within(permit, "write", request.judge)
        case m.End():
            _check_owner(permit, state, request.id)
        case m.Abort():
            _check_owner(permit, state, request.id)
            yield from _within(permit, "write", request.machine)
        case u.EditUser(edit) if edit.name == permit.user.name and edit.verifiers and edit.grants is None:
            pass  # its own password
        case _:
            yield TO_ADMINISTER


def _of_group_call(call: m.Call[Any]) -> Iterator[Need]:
    match call:
        case g.Join() | g.Sync() | g.Beat() | g.Leave():
            yield Need("write", "group", call.who.group)
        case g.Commit():
            yield Need("write", "group", call.who.group)
            yield from (Need("read", "topic", name) for name in call.offsets)
        case g.GetOffsets():
            yield Need("read", "group", call.group)
        case g.DescribeGroups():
            yield from [] if call.name is None else [Need("read", "group", call.name)]
        case g.ResetGroup():
            yield Need("write", "group", call.name)
            yield from (Need("read", "topic", name) for name in call.topics)
        case g.DeleteGroup():
            yield Need("manage", "group", call.name)
        case g.FindOffsets():
            yield from (Need("read", "topic", name) for name in call.partitions)
        case g.IdentifyTopics():
            yield from (Need("read", "topic", name) for name in call.topics)
        case _:
            yield TO_ADMINISTER


def _of_object_call(permit: Permit, machine: str, call: object) -> Iterator[Need]:
    """A lease's id is a secret of its client, so whoever names one may act on it."""
    space = _namespace(machine)
    parts: list[Any] = []
    match call:
        case o.Query() | o.Submit():
            parts = [*call.ops]
        case o.ReadIf():
            parts = [read for read, _ in call.conditions] + ([call.read] if call.read else [])
        case o.Commit():
            parts = [*(read for read, _ in call.conditions), *call.writes]
        case o.Swap():
            parts = [call.put]
        case o.Get() | o.Scan() | o.Size() | o.Remaining() | o.Leader() | o.Await():
            yield Need("read", "object", f"{space}/{call.name}")
        case o.Watch():
            yield Need("read" if call.follower is None else "write", "object", f"{space}/{call.name}")
        case o.Inspect():
            yield from [] if call.name is None else [Need("read", "object", f"{space}/{call.name}")]
        case o.Put() | o.Add() | o.CountDown() | o.Enqueue() | o.Acquire() | o.Take() | o.AwaitFollowers():
            yield Need("write", "object", f"{space}/{call.name}")
        case o.Delete():
            yield Need("manage", "object", f"{space}/{call.name}")
        case o.OpenLease():
            yield from _within(permit, "write", machine)
        case o.Now() | o.Check() | o.CloseLease() | o.Release() | o.Renew() | o.Listen():
            pass
        case _:
            yield TO_ADMINISTER
    for part in parts:
        yield from _of_object_call(permit, machine, part)


def _of_claims(
    machine: str, service: Service, lease: int, numbers: Iterable[int] | None = None
) -> Iterator[Need]:
    assert isinstance(service, ObjectService)
    for name in sorted(service.claimed(lease, numbers)):
        yield Need("write", "object", f"{_namespace(machine)}/{name}")


def _within(permit: Permit, action: u.Action, machine: str) -> Iterator[Need]:
    """To do that to some object of the machine's namespace."""
    if not machine.startswith(f"{o.OBJECTS}."):
        yield TO_ADMINISTER
    elif not permit.reaches(_namespace(machine), action):
        yield Need(action, "object", f"{_namespace(machine)}/*")


def _check_owner(permit: Permit, state: State, transaction: m.TransactionId) -> None:
    """The state has reached the cut that began it."""
    found = transactions.find(state, transaction)
    if found and not permit.unlimited and found.owner != permit.user.name:
        raise Denied(f"the transaction was not begun by user {permit.user.name!r}")


def _namespace(machine: str) -> str:
    return machine.removeprefix(f"{o.OBJECTS}.")
