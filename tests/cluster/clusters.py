"""A cluster of real servers on a real etcd, all on loopback."""

import json
import os
import subprocess
from contextlib import ExitStack

import plait
from plait.runtime.local_etcd import LocalEtcd
from tests.servers import PLAIT, Server, plait_with_limits, require_program, wait_until

QUICK_ETCD = ["--heartbeat-interval=30", "--election-timeout=300", "--bcrypt-cost=4"]
# So that rolls, rewrites, pruning, copying and scrubbing all happen within a short test.
QUICK_LIMITS = {
    "segment_bytes": 256 << 10,
    "journal_growth_bytes": 256 << 10,
    "upkeep_seconds": 0.1,
    "sort_after_seconds": 0.5,
    "dead_data_seconds": 1,
    "scrub_seconds": 0.5,
    "copy_after_seconds": 1,
    "prune_cuts": 50,
}
NEVER = 1e6


class Cluster:
    """It begins without servers. `arguments` go to every one, and `limits` change QUICK_LIMITS."""

    def __init__(self, folder, *arguments, etcd_nodes=1, etcd_arguments=(), **limits):
        require_program("etcd")
        self.folder = folder
        self.etcd = LocalEtcd(folder / "etcd", etcd_nodes, [*QUICK_ETCD, *etcd_arguments])
        self.arguments = ["--etcd", ",".join(self.etcd.urls), *arguments]
        self.servers = []
        self._command = plait_with_limits(**QUICK_LIMITS | limits)
        self._resources = ExitStack()

    def __enter__(self):
        self._resources.enter_context(self.etcd)
        return self

    def __exit__(self, *_):
        for server in self.servers:
            if server.process:
                server.kill()
        self._resources.close()
        outputs = [f"{server.address}:\n{server.output()}" for server in self.servers if server.process]
        print(*outputs, sep="\n")  # pytest shows it after a failure
        assert not any("Traceback" in output for output in outputs)

    def new_server(self, *arguments):
        folder = self.folder / f"server-{len(self.servers)}"
        folder.mkdir()
        self.servers.append(Server(folder, *self.arguments, *arguments, command=self._command))
        return self.servers[-1]

    def grow(self, count=1, zones=()):
        """Start new servers, all at once."""
        new = [self.new_server(*(["--zone", zones[n]] if zones else [])) for n in range(count)]
        self.start(*new)
        return new

    def start(self, *servers):
        for server in servers:
            server.launch()
        for server in servers:
            server.wait_listening()
        for server in servers:
            wait_until(lambda server=server: has_joined(server))
        self.settle()

    def running(self):
        return [server for server in self.servers if server.process and server.process.poll() is None]

    def connect(self, **options):
        return plait.connect([server.address for server in self.running()], **options)

    def status(self):
        with self.connect() as log:
            return log.status()

    def settle(self):
        """Wait until just the running servers are up, each with a shard if there are enough of them."""
        running = {server.address for server in self.running()}

        def settled():
            status = log.status()
            working = [s for s in status.servers if s.state in ("up", "down")]
            up = [s for s in working if s.state == "up"]
            return all((s.state == "up") == (s.address in running) for s in working) and (
                len(up) < status.replicas or (status.writable and all(s.open_shards for s in up))
            )

        with self.connect() as log:
            wait_until(settled)

    def at(self, address):
        return next(server for server in self.servers if server.address == address)

    def id_of(self, server):
        return next(s.id for s in self.status().servers if s.address == server.address)

    def sequencer(self):
        return self.at(self.status().sequencer)

    def run(self, *arguments, status=0):
        """A client command's stdout and stderr."""
        return run_plait(*arguments, "--server", ",".join(s.address for s in self.running()), status=status)

    def json(self, *arguments, status=0):
        return json.loads(self.run(*arguments, "--json", status=status)[0])


def has_joined(server):
    assert server.process.poll() is None, server.output()
    return "joined the cluster" in server.output()


def refusal_of(server):
    """Start a server that must be refused, and return the one line that says why."""
    assert server.launch().process.wait(30) == 1, server.output()
    *before, last = server.output().splitlines()
    assert last.startswith("plait: ") and all(" INFO " in line for line in before), server.output()
    return last


def run_plait(*arguments, status=0):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PLAIT_")}
    done = subprocess.run([*PLAIT, *map(str, arguments)], capture_output=True, text=True, env=environment)
    assert done.returncode == status and "Traceback" not in done.stderr, done.stdout + done.stderr
    return done.stdout, done.stderr


def fill(log, topic, count=60, padding=0):
    """Append to every one of the topic's 6 partitions."""
    log.create_topic(topic, 6)
    start = log.tail()
    values = [b"record %d." % n + bytes(padding) for n in range(start, start + count)]
    for delivery in [log.send(topic, value, partition=n % 6) for n, value in enumerate(values)]:
        delivery.result()


def everything(server, *topics):
    """As this server tells it."""
    with plait.connect(server.address) as log:
        return list(log.read(*topics))


def problems(status):
    return " ".join(problem.message for problem in status.problems)
