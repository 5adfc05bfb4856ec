"""A server's life: recover, listen, serve, stop."""

import asyncio
import errno
from collections.abc import Callable

from plait.errors import Unavailable
from plait.log.log import Log
from plait.runtime.seams import Disk, Runtime
from plait.server.connection import Connections
from plait.server.router import Router
from plait.server.settings import DEFAULT_SHARDS, Settings
from plait.wire.address import Address

Ready = Callable[[Address, Log], None]


async def serve(settings: Settings, runtime: Runtime, disk: Disk, ready: Ready, stop: asyncio.Event) -> None:
    """Serve until `stop` is set. Raises an Error if the server cannot start, or its disk fails."""
    try:
        log = await Log.open(runtime, disk, settings.limits)
        router = Router(log, runtime, settings)
        connections = Connections(log, router.handle)
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(log.run())
                watchdog = tasks.create_task(connections.close_stalled())
                await _open_shards(log, runtime, settings.shards)
                await _listen(settings.listen, runtime, router, connections, ready, stop)
                watchdog.cancel()
                log.stop()
        except BaseExceptionGroup as group:
            raise _first(group) from None
        finally:
            for connection in list(connections.open):
                connection.close()
    except OSError as error:
        raise Unavailable(
            f"the disk under {disk} failed ({error.strerror}), so the server stops;"
            " what it acknowledged was synced before",
            "replicas",
        ) from error


async def _open_shards(log: Log, runtime: Runtime, wanted: int | None) -> None:
    wanted = wanted or (0 if log.state.shards else DEFAULT_SHARDS)
    missing = wanted - len(log.state.open_shards())
    await asyncio.gather(*(log.add_shard(runtime.random.getrandbits(63)) for _ in range(missing)))


async def _listen(
    address: Address,
    runtime: Runtime,
    router: Router,
    connections: Connections,
    ready: Ready,
    stop: asyncio.Event,
) -> None:
    try:
        listener = await runtime.listen(address.host, address.port, connections.accept)
    except OSError as error:
        raise cannot_listen(address, error) from None
    try:
        router.address = Address(address.host, listener.port)
        ready(router.address, connections.log)
        await stop.wait()
    finally:
        listener.close()
        connections.stopping = True


def cannot_listen(address: Address, error: OSError) -> Unavailable:
    busy = error.errno == errno.EADDRINUSE
    reason = (
        "another program is using that port; stop it, or choose another" if busy else error.strerror or error
    )
    return Unavailable(f"cannot listen on {address}: {reason}")


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
