"""A server's life: recover, listen, serve, stop."""

import asyncio
import errno
from collections.abc import Callable
from functools import partial

from plait.available.service import Available, open_store
from plait.cluster.joining import ask_once
from plait.cluster.member import Member
from plait.cluster.salvage import salvage
from plait.errors import Conflict, Corrupt, Invalid, Unavailable
from plait.log.embedded import EmbeddedOrder
from plait.log.local import Local
from plait.log.log import Log
from plait.machines.coordinator.service import CoordinatorService
from plait.machines.hosts import Hosts, Kinds
from plait.machines.objects.service import ObjectService
from plait.runtime.seams import Disk, Listener, Runtime
from plait.server.access.gate import Gate
from plait.server.connection import Connections
from plait.server.router import Router
from plait.server.settings import DEFAULT_SHARDS, DEFAULT_SHARDS_IN_CLUSTER, Settings
from plait.storage.incarnations import read_incarnations
from plait.storage.journal import DamagedJournal
from plait.wire.address import Address
from plait.wire.groups import COORDINATOR
from plait.wire.objects import OBJECTS

MACHINES: Kinds = {COORDINATOR: CoordinatorService, OBJECTS: ObjectService}
HAND_OVER_CALL_SECONDS = 5.0

Ready = Callable[[Address, Log], None]


async def serve(settings: Settings, runtime: Runtime, disk: Disk, ready: Ready, stop: asyncio.Event) -> None:
    """Serve until `stop` is set. Raises an Error if the server cannot start, or must not go on."""
    try:
        try:
            await _serve(settings, runtime, disk, ready, stop)
        except BaseExceptionGroup as group:
            raise _first(group) from None
    except OSError as error:
        raise Unavailable(
            f"the disk under {disk} failed ({error.strerror}), so the server stops;"
            " what it acknowledged was synced before",
            "replicas",
        ) from error


async def _serve(settings: Settings, runtime: Runtime, disk: Disk, ready: Ready, stop: asyncio.Event) -> None:
    try:
        local = await Local.open(runtime, disk, settings.limits, settings.bucket)
    except DamagedJournal as damage:
        if not settings.cluster:
            advice = "restore the directory from a copy, or give up what follows with `plait truncate`"
            raise Corrupt(f"{damage}; {advice}") from None
        await salvage(runtime, disk, settings.cluster, settings.limits, damage)
        local = await Local.open(runtime, disk, settings.limits, settings.bucket)
    member = None
    incarnations = await disk.run(lambda: read_incarnations(disk))
    if settings.cluster:
        member = Member(local, settings.cluster, settings.shards or DEFAULT_SHARDS_IN_CLUSTER)
    elif local.ledger.state.servers or incarnations:
        raise Invalid(f"{disk} belongs to a server of a cluster, so it needs --etcd")
    log = Log(local, member or EmbeddedOrder(local))
    hosts = Hosts(log, runtime, MACHINES)
    store = await open_store(runtime, disk, local.limits, log.state.owner)
    available = Available(store, log.state, log.order, runtime, alone=not member)
    gate = Gate(log, runtime, settings)
    router = Router(log, hosts, available, member, gate, runtime, settings)
    connections = Connections(log, gate, router.handle, settings.connections)
    listener = None
    try:
        async with asyncio.TaskGroup() as tasks:
            running = tasks.create_task(log.run())
            watchdog = tasks.create_task(connections.close_stalled())
            machines = tasks.create_task(hosts.run())
            merging = tasks.create_task(available.run())
            if not member:
                await _open_shards(log, runtime, settings.shards)
            listener = await _listen(settings.listen, runtime, connections)
            router.address = Address(settings.listen.host, listener.port)
            if member:
                member.listening(settings.advertise or router.address)
            ready(router.address, log)
            await stop.wait()
            log.stopping = True
            await available.stop()
            await log.order.stop()
            connections.stopping = True
            machines.cancel()
            merging.cancel()
            await running
            watchdog.cancel()
    except* Conflict:
        await available.hand_over(
            partial(ask_once, runtime, cluster_id=log.state.cluster_id, seconds=HAND_OVER_CALL_SECONDS)
        )
        raise
    finally:
        if listener:
            listener.close()
        for connection in list(connections.open):
            connection.close()


async def _open_shards(log: Log, runtime: Runtime, wanted: int | None) -> None:
    wanted = wanted or (0 if log.state.shards else DEFAULT_SHARDS)
    missing = wanted - len(log.state.open_shards)
    await asyncio.gather(*(log.add_shard(runtime.random.getrandbits(63)) for _ in range(missing)))


async def _listen(address: Address, runtime: Runtime, connections: Connections) -> Listener:
    try:
        return await runtime.listen(address.host, address.port, connections.accept)
    except OSError as error:
        raise cannot_listen(address, error) from None


def cannot_listen(address: Address, error: OSError) -> Unavailable:
    busy = error.errno == errno.EADDRINUSE
    reason = (
        "another program is using that port; stop it, or choose another" if busy else error.strerror or error
    )
    return Unavailable(f"cannot listen on {address}: {reason}")


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
