"""For scripted scenarios: a server or a whole cluster with its real heartbeats, topics, and a client."""

from collections.abc import Awaitable, Callable
from dataclasses import replace

from tests.simulation import knobs
from tests.simulation.client import Client
from tests.simulation.cluster import Cluster
from tests.simulation.scenario import judged
from tests.simulation.server import Server
from tests.simulation.waiting import as_client
from tests.simulation.workloads import create_topics
from tests.simulation.world import World

Script = Callable[[World, Cluster, Client], Awaitable[None]]


def play(
    script: Script, *, servers: int = 3, replicas: int = 2, seed: int = 0, cold_after_ms=None, **limits
) -> None:
    async def main() -> None:
        await cluster.start(servers)
        await as_client(world, create_topics)
        await as_client(world, lambda client: script(world, cluster, client))

    with judged(seed) as world:
        small = knobs.keeping_producers(knobs.small_cluster_limits(world.random("limits")))
        world.cold_after_ms = cold_after_ms
        cluster = Cluster(world, replace(small, **limits), replicas)
        world.run(main())


def play_alone(
    script: Callable[[World, Server, Client], Awaitable[None]], *, seed: int = 0, cold_after_ms=None, **limits
) -> None:
    async def main() -> None:
        await as_client(world, create_topics)
        await as_client(world, lambda client: script(world, server, client))

    with judged(seed) as world:
        world.cold_after_ms = cold_after_ms
        small = knobs.keeping_producers(knobs.small_limits(world.random("limits")))
        server = world.add_server(replace(small, **limits))
        world.run(main())
