"""The servers and clients of one row: started when first needed, and kept warm until it ends."""

import os
import time
from contextlib import ExitStack
from typing import Any, Self

from benchmarks import clients
from benchmarks.client_process import ClientProcess
from benchmarks.clusters import Cluster, RunningCluster, prepared_cluster
from benchmarks.plan import Plan
from benchmarks.server_process import ServerProcess, prepared
from benchmarks.servers import Server

SETTLE_STEP_SECONDS = 0.1
SETTLE_STEPS = 20
IDLE_CPU_SECONDS = 0.025


class Rig:
    def __init__(self, plan: Plan, sync_delay_us: int = 0) -> None:
        self.plan = plan
        self._sync_delay_us = sync_delay_us
        self._stack = ExitStack()
        self._servers: dict[Server | Cluster, ServerProcess | RunningCluster] = {}
        self._clients: dict[tuple[Server | Cluster, str, str], ClientProcess] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self._stack.__exit__(*exception)

    def server(self, server: Server | Cluster) -> ServerProcess | RunningCluster:
        if server not in self._servers:
            process = self._stack.enter_context(
                prepared_cluster(server, self.plan.scratch)
                if isinstance(server, Cluster)
                else prepared(server, self.plan.scratch, self._sync_delay_us)
            )
            process.start()
            self._servers[server] = process
        return self._servers[server]

    def client(self, server: Server | Cluster, client: str, workload: str) -> ClientProcess:
        key = (server, client, workload)
        if key not in self._clients:
            running = self.server(server)
            address = ",".join(running.etcd.urls) if client == clients.ETCD else running.address
            self._clients[key] = self._stack.enter_context(ClientProcess(client, address))
        return self._clients[key]

    def settle(self) -> None:
        """Wait out the last run's deletions, compilations and dirty pages, or the next would pay for them."""
        # An idle cluster still sends heartbeats.
        idle = IDLE_CPU_SECONDS * (1 + sum(isinstance(server, Cluster) for server in self._servers))
        for _ in range(SETTLE_STEPS):
            before = self._cpu_seconds()
            time.sleep(SETTLE_STEP_SECONDS)
            if self._cpu_seconds() - before < idle:
                break
        os.sync()

    def _cpu_seconds(self) -> float:
        return sum(each.usage.cpu_seconds() for each in (*self._servers.values(), *self._clients.values()))
