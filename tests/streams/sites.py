"""Where a campaign runs: one server on loopback, or a cluster and its workers in network namespaces.

Each has two machines for workers. A fault lasts until `heal`.
"""

import asyncio
import signal
import socket
import threading
from contextlib import suppress

from tests.cluster.nemesis import faults
from tests.cluster.nemesis.cluster import Cluster, hosts
from tests.cluster.nemesis.history import History
from tests.cluster.nemesis.stage import Stage

MACHINES = ("machine0", "machine1")
SERVER_FAULTS = {
    "kill_server": faults.kill,
    "pause_server": faults.pause,
    "kill_every_server": faults.kill_every_server,
    "isolate_server": faults.isolate,
    "cut_from_peers": faults.cut_from_peers,
    "cut_from_etcd": faults.cut_from_etcd,
    "cut_one_way": faults.cut_one_way,
    "split_in_halves": faults.split_in_halves,
}


class Link:
    """A way to a server on which all traffic can be held up, as in a partition."""

    def __init__(self, target):
        host, _, port = target.rpartition(":")
        self._target, self._listener = (host, int(port)), socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.open = threading.Event()
        self.open.set()
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self.open.set()
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while near := self._listener.accept()[0]:
                try:
                    far = socket.create_connection(self._target)
                except OSError:
                    near.close()
                    continue
                for ends in ((near, far), (far, near)):
                    ends[1].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source, sink):
        with source, suppress(OSError):
            try:
                while data := source.recv(1 << 16):
                    self.open.wait()
                    sink.sendall(data)
            finally:
                sink.shutdown(socket.SHUT_RDWR)


class OneServer:
    faults = ("kill_server", "pause_server")

    def __init__(self, server):
        self._server, self.address = server, server.address
        self._links = {machine: Link(server.address) for machine in MACHINES}

    def way_from(self, machine):
        """The address that it connects to, and what to put before a command to run it there."""
        return self._links[machine].address, []

    def cut_off(self, machine):
        self._links[machine].open.clear()

    def harm(self, fault, machine):
        if fault == "kill_server":
            self._server.kill()
            self._server.start()
        else:
            self._server.process.send_signal(signal.SIGSTOP)

    def heal(self):
        self._server.process.send_signal(signal.SIGCONT)
        for link in self._links.values():
            link.open.set()

    def close(self):
        for link in self._links.values():
            link.close()


class Namespaces:
    """Three servers and three members of etcd. Partitions drop packets in the kernel."""

    faults = (*SERVER_FAULTS, "lose_replies", "hide_a_server", "strand_with_a_server")

    def __init__(self, folder, rng):
        self._history, self._rng = History(), rng
        self._cluster = Cluster(folder, 3, None, self._history, MACHINES)
        self._network, self.address = self._cluster.network, ",".join(self._cluster.addresses)
        self.heal()

    def way_from(self, machine):
        return self.address, self._network.on(machine)

    def cut_off(self, machine):
        self._network.split([machine], hosts(*self._cluster.servers))

    def harm(self, fault, machine):
        cluster, victim = self._cluster, self._rng.choice(self._cluster.servers)
        if fault == "lose_replies":  # so a commit goes through, and its worker does not hear of it
            self._network.block(hosts(*cluster.servers), [machine])
        elif fault == "hide_a_server":
            self._network.split([machine], [victim.host])
        elif fault == "strand_with_a_server":
            self._network.split([machine, victim.host], hosts(*cluster.others(victim), *cluster.etcd))
        else:
            asyncio.run(SERVER_FAULTS[fault](Stage(cluster, None, self._history, self._rng, 0), victim))

    def heal(self):
        self._cluster.heal()

    def close(self):
        self._cluster.close()
        assert not (harm := self._history.failures + self._history.forks), harm
