"""For scripted scenarios: a whole cluster with its real heartbeats, its topics, and a client."""

from collections.abc import Awaitable, Callable
from dataclasses import replace

from plait.storage.limits import Limits
from tests.simulation import knobs
from tests.simulation.client import Client
from tests.simulation.cluster import Cluster
from tests.simulation.scenario import judged
from tests.simulation.waiting import as_client
from tests.simulation.workloads import create_topics
from tests.simulation.world import World

Script = Callable[[World, Cluster, Client], Awaitable[None]]


def play(script: Script, *, servers: int = 3, replicas: int = 2, seed: int = 0, **limits) -> None:
    async def main() -> None:
        await cluster.start(servers)
        await as_client(world, create_topics)
        await as_client(world, lambda client: script(world, cluster, client))

    with judged(seed) as world:
        limits = {"producers": Limits().producers, "producer_idle_ms": Limits().producer_idle_ms, **limits}
        cluster = Cluster(
            world, replace(knobs.small_cluster_limits(world.random("limits")), **limits), replicas
        )
        world.run(main())
