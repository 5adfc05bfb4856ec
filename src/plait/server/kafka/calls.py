"""What the parts of the front have in common."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from plait.machines.coordinator.service import CoordinatorService
from plait.machines.hosts import Hosts
from plait.server.access.permit import Permit
from plait.server.connection import Connection
from plait.wire.groups import COORDINATOR
from plait.wire.kafka.apis import Api
from plait.wire.kafka.messages import Reply


class Caller(NamedTuple):
    connection: Connection
    version: int
    client_id: str

    @property
    def permit(self) -> Permit:
        return self.connection.permit()


Handlers = dict[Api, Callable[[Any, Caller], Awaitable[Reply]]]


async def coordinator(hosts: Hosts) -> CoordinatorService:
    service = await hosts.service(COORDINATOR)
    assert isinstance(service, CoordinatorService)
    return service
