"""Runs the job with every operator through kills, pauses, partitions, rebalances and mode switches.

python -m tests.streams.campaign --seconds 120 --seed 1 [--cluster]
"""

import argparse
import json
import os
import random
import signal
import socket
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack, suppress
from itertools import islice
from pathlib import Path

import plait
from plait import streams
from plait.jobs.modes import MODES
from plait.streams.board import Board
from tests.cluster.clusters import Cluster
from tests.servers import Server
from tests.streams import workload
from tests.streams.running import Launched, await_job, job_file, written

JOB = 'from tests.streams.workload import build\njob = build(recover_within="3s", state_memory=1 << 16)\n'
# So that checkpoints, and trims of the state topic, happen within a short run.
SMALL_LIMITS = """
from plait.streams import keyed, steward
keyed.MAX_REPLAY_BYTES, steward.STATE_SLACK_BYTES = 4000, 100_000
"""
RECORDS_PER_SECOND = 150
LONGEST_FAULT_SECONDS = 2.5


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


class Campaign:
    def __init__(self, folder, servers, seed):
        self._rng, self._seed, self._servers = random.Random(seed), seed, servers
        self._file = job_file(folder, SMALL_LIMITS + JOB)
        self._stack = ExitStack()
        self._address = ",".join(server.address for server in servers)
        self._launchers, self._links = [], []
        self._done = threading.Event()
        self.faults = Counter()

    def run(self, script):
        """`script` yields the names of faults, and of modes to switch to."""
        with self._stack, plait.connect(self._address) as self._log:
            log = self._log
            for topic, partitions in zip(workload.TOPICS, (3, 2, 1), strict=True):
                log.create_topic(topic, partitions)
            self.add_launcher()
            await_job(log, "all", lambda job: job.workers)
            writer = threading.Thread(target=self._write)
            writer.start()
            try:
                for step in script:
                    self.faults[step] += 1
                    if step in MODES:
                        streams.set_standby(log, "all", step)
                    else:
                        getattr(self, step)()
                        self._await_progress()
            finally:
                self._done.set()
                writer.join()
            with Launched(self._address, self._file, "--until-end") as last:
                last.wait()
            assert "Traceback" not in last.output(), last.output()
            pairs = [(record.topic, json.loads(record.value)) for record in log.read(*workload.TOPICS)]
            wanted = workload.expected(pairs)
            workload.compare(written(log, wanted), wanted)
            job = streams.describe(log, "all")
            assert (job.read, job.written) == (len(pairs), sum(map(len, wanted.values())))
            return job

    def add_launcher(self):
        if len(self._launchers) >= 2:
            self._launchers.pop(0).process.send_signal(self._rng.choice([signal.SIGKILL, signal.SIGTERM]))
            self._links = self._links[1:]
        address = self._address
        if len(self._servers) == 1:  # in a cluster, clients would find their way round it
            self._links.append(link := Link(address))
            self._stack.callback(link.close)
            address = link.address
        self._launchers.append(self._stack.enter_context(Launched(address, self._file)))

    def kill_worker(self):
        with suppress(ProcessLookupError):
            os.kill(self._victim(), signal.SIGKILL)

    def pause_worker(self):
        self._pause(self._victim())

    def cut_off_workers(self):
        for link in self._rng.sample(self._links, min(len(self._links), 1)):
            link.open.clear()
            self._linger()
            link.open.set()

    def kill_server(self):
        server = self._rng.choice(self._servers)
        server.kill()
        server.start()

    def pause_server(self):
        self._pause(self._rng.choice(self._servers).process.pid)

    def _victim(self):
        workers = await_job(self._log, "all", lambda job: any(w.primary for w in job.workers)).workers
        return self._rng.choice([worker for worker in workers if worker.primary]).pid

    def _pause(self, pid):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGSTOP)
            try:
                self._linger()
            finally:
                os.kill(pid, signal.SIGCONT)

    def _linger(self):
        time.sleep(self._rng.uniform(LONGEST_FAULT_SECONDS / 2, LONGEST_FAULT_SECONDS))

    def _await_progress(self):
        """Mostly; or else the next fault lands in the middle of the recovery."""
        if self._rng.random() < 0.7:
            before = await_job(self._log, "all", lambda job: True).written
            await_job(self._log, "all", lambda job: job.written > before)

    def _write(self):
        """Whatever of this is stored is the input, since the check reads that back."""
        events, count = workload.events(self._seed, 1 << 40), 0
        while not self._done.wait(0.1) or count < 1000:
            with suppress(plait.Unavailable, plait.OutcomeUnknown), self._log.transaction() as tx:
                for topic, row in islice(events, RECORDS_PER_SECOND // 10 if count else 1000):
                    tx.append(topic, json.dumps(row), key=str(count := count + 1))


FAULTS = ["kill_worker", "pause_worker", "cut_off_workers", "add_launcher", "kill_server", "pause_server"]


def at_random(seed, seconds):
    rng, deadline = random.Random(seed), time.monotonic() + seconds
    while time.monotonic() < deadline:
        yield rng.choice(list(MODES))
        yield from rng.choices(FAULTS, [3, 3, 1, 2, 1, 1], k=rng.randint(1, 2))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 30))
    parser.add_argument("--cluster", action="store_true", help="three servers on etcd, in place of one")
    arguments = parser.parse_args()
    print(f"seed {arguments.seed}", flush=True)
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        folder = Path(name)
        if arguments.cluster:
            servers = stack.enter_context(Cluster(folder)).grow(3)
        else:
            servers = [stack.enter_context(Server(folder))]
        campaign = Campaign(folder, servers, arguments.seed)
        try:
            job = campaign.run(at_random(arguments.seed, arguments.seconds))
        except BaseException:
            with plait.connect([server.address for server in servers]) as log:
                view = Board(log, "all").refresh()
                ends = [
                    (c.task, c.number, c.cursor.frontier, c.cursor.watermark) for c in view.commits.values()
                ]
            print((folder / "job.log").read_text()[-5000:], view.plan, *ends, sep="\n")
            raise
    print(
        f"{job.read} records in, {job.written} out, as the batch queries say, after {dict(campaign.faults)}"
    )


if __name__ == "__main__":
    main()
