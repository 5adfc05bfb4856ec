"""Runs the job with every operator through kills, pauses, partitions, rebalances and mode switches.

python -m tests.streams.campaign --seconds 120 --seed 1 [--cluster]
"""

import argparse
import json
import os
import random
import shutil
import signal
import sqlite3
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack, closing, suppress
from functools import partial
from itertools import chain, islice, repeat
from pathlib import Path

import polars as pl
import psutil

import plait
from plait import streams
from plait.jobs.modes import MODES
from plait.streams.board import Board
from tests.cluster.nemesis import network
from tests.servers import Server, wait_until
from tests.streams import workload
from tests.streams.running import PATIENCE_SECONDS, Launched, await_job, job_file, written
from tests.streams.sites import MACHINES, Namespaces, OneServer

JOB = """
from tests.streams.workload import ORDERS, build
job = build(recover_within="3s", state_memory=1 << 16)
ids = job.source("orders", schema=ORDERS, time="ts", lateness="1s").select("id")
ids.sink_sql({database!r}, "ids")
ids.sink_parquet({files!r}, every="2s")
"""
# So that checkpoints, and trims of the state topic, happen within a short run.
SMALL_LIMITS = """
from plait.streams import keyed, steward
keyed.MAX_REPLAY_BYTES, steward.STATE_SLACK_BYTES = 4000, 100_000
"""
RECORDS_PER_SECOND = 150
FAULT_SECONDS = (1.25, 4)
WORKER_FAULTS = ("kill_worker", "pause_worker", "cut_off_workers", "add_launcher")


class Campaign:
    def __init__(self, folder, site, seed, pace=1, patience=PATIENCE_SECONDS):
        self._patience = patience  # of the script's steps
        self._rng, self._seed, self._site, self._pace = random.Random(seed), seed, site, pace
        self._database, self._files = folder / "ids.db", folder / "ids"
        code = JOB.format(database=f"sqlite:///{self._database}", files=str(self._files))
        self._file = job_file(folder, SMALL_LIMITS + code)
        self._stack = ExitStack()
        self._launchers = {}  # by machine, the eldest first
        self._relaunches = 0
        self._done = threading.Event()
        self.faults = Counter()

    def run(self, script):
        """`script` yields the names of faults, and of modes to switch to."""
        address, began = self._site.address, time.monotonic()
        with self._stack, plait.connect(address, connect_timeout=PATIENCE_SECONDS) as self._log:
            log = self._log
            wait_until(lambda: log.status().writable, PATIENCE_SECONDS)
            for topic, partitions in zip(workload.TOPICS, (3, 2, 1), strict=True):
                log.create_topic(topic, partitions)
            self.add_launcher()
            await_job(log, "all", lambda job: job.workers)
            writer = threading.Thread(target=self._write)
            writer.start()
            try:
                for step in script:
                    self.faults[step] += 1
                    print(f"{time.monotonic() - began:6.1f} s  {step}", flush=True)
                    if step in MODES:
                        self._await(partial(self._switch, step), self._patience)
                    else:
                        self._harm(step)
                        self._await_progress()
            finally:
                self._done.set()
                writer.join()
            with Launched(address, self._file, "--until-end") as last:
                last.wait()
            assert "Traceback" not in last.output(), last.output()
            pairs = [(record.topic, json.loads(record.value)) for record in log.read(*workload.TOPICS)]
            wanted = workload.expected(pairs)
            got = written(log, wanted) | self._delivered()
            wanted["sql"] = wanted["parquet"] = [{"id": row["id"]} for t, row in pairs if t == "orders"]
            workload.compare(got, wanted)
            job = streams.describe(log, "all")
            assert (job.read, job.written) == (len(pairs), sum(map(len, wanted.values())))
            return job

    def _delivered(self):
        with closing(sqlite3.connect(self._database)) as database:
            stored = [{"id": number} for (number,) in database.execute("SELECT id FROM ids")]
        return {"sql": stored, "parquet": pl.read_parquet(self._files).to_dicts()}

    def _switch(self, mode, job):
        with suppress(plait.OutcomeUnknown):
            streams.set_standby(self._log, "all", mode)
        return job.mode == mode

    def _harm(self, fault):
        try:
            if fault in WORKER_FAULTS:
                getattr(self, fault)()
            else:
                self._site.harm(fault, self._machine_of(self._victim()))
                self._linger()
        finally:
            self._site.heal()

    def add_launcher(self):
        machine = next(iter([m for m in MACHINES if m not in self._launchers] or self._launchers))
        if eldest := self._launchers.pop(machine, None):
            eldest.process.send_signal(self._rng.choice([signal.SIGKILL, signal.SIGTERM]))
        self._launch(machine)

    def _launch(self, machine):
        address, prefix = self._site.way_from(machine)
        self._launchers[machine] = self._stack.enter_context(Launched(address, self._file, prefix=prefix))

    def kill_worker(self):
        with suppress(ProcessLookupError):
            os.kill(self._victim(), signal.SIGKILL)

    def pause_worker(self):
        with suppress(ProcessLookupError):
            os.kill(pid := self._victim(), signal.SIGSTOP)
            try:
                self._linger()
            finally:
                os.kill(pid, signal.SIGCONT)

    def cut_off_workers(self):
        """Until they count as dead, and then for a while."""
        self._site.cut_off(machine := self._machine_of(self._victim()))
        await_job(self._log, "all", lambda job: all(self._machine_of(w.pid) != machine for w in job.workers))
        self._linger()

    def _await(self, condition, seconds):
        """Meanwhile, as a supervisor would, start each launcher again that found no server at its start."""

        def holds(job):
            for machine, launcher in list(self._launchers.items()):
                refusals = launcher.process.poll() and launcher.output().count("plait: cannot reach Plait")
                if refusals and refusals > self._relaunches:
                    self._relaunches += 1
                    self._launch(machine)
            return condition(job)

        return await_job(self._log, "all", holds, seconds)

    def _victim(self):
        def leaders(job):
            return [worker.pid for worker in job.workers if worker.primary]

        return self._rng.choice(leaders(self._await(leaders, self._patience)))

    def _machine_of(self, pid):
        """The first, for a worker whose launcher is gone."""
        with suppress(psutil.NoSuchProcess):
            parent = psutil.Process(pid).ppid()
            for machine, launcher in self._launchers.items():
                if launcher.process.pid == parent:
                    return machine
        return MACHINES[0]

    def _linger(self):
        time.sleep(self._rng.uniform(*FAULT_SECONDS))

    def _await_progress(self):
        """Mostly; or else the next fault lands in the middle of the recovery."""
        if self._rng.random() < 0.7:
            self.await_output(self._patience)

    def await_output(self, seconds):
        before = await_job(self._log, "all", lambda job: True, seconds).written
        self._await(lambda job: job.written > before, seconds)

    def _write(self):
        """Whatever of this is stored is the input, since the check reads that back."""
        events, count = workload.events(self._seed, 1 << 40), 0
        while not self._done.wait(0.1 / self._pace) or count < 1000:
            with suppress(plait.Unavailable, plait.OutcomeUnknown), self._log.transaction() as tx:
                for topic, row in islice(events, RECORDS_PER_SECOND // 10 if count else 1000):
                    tx.append(topic, json.dumps(row), key=str(count := count + 1))


def at_random(seed, seconds, kinds):
    """From shuffled decks, so that a short run has every mode and every kind of fault."""
    rng, deadline = random.Random(seed), time.monotonic() + seconds
    modes, faults = (
        chain.from_iterable(map(rng.sample, repeat(deck), repeat(len(deck)))) for deck in (list(MODES), kinds)
    )
    while time.monotonic() < deadline:
        yield next(modes)
        yield from islice(faults, rng.randint(1, 3))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 30))
    parser.add_argument("--cluster", action="store_true", help="three servers in namespaces; it needs root")
    parser.add_argument("--script", nargs="+", help="these faults and modes, in place of random ones")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.cluster and not given.isolated:
        if obstacle := network.obstacle():
            parser.error(obstacle)
        network.isolate()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # process 1 would ignore it
    folder = Path(tempfile.mkdtemp(prefix="plait-campaign-"))
    print(f"seed {given.seed}, in {folder}, which a failed run keeps", flush=True)
    with ExitStack() as stack:
        if given.cluster:
            site = Namespaces(folder, random.Random(given.seed))
        else:
            site = OneServer(stack.enter_context(Server(folder)))
        campaign = Campaign(folder, stack.enter_context(closing(site)), given.seed)
        kinds = [*WORKER_FAULTS, *WORKER_FAULTS, *site.faults]
        try:
            job = campaign.run(given.script or at_random(given.seed, given.seconds, kinds))
        except BaseException:
            print((folder / "job.log").read_text()[-5000:])
            with plait.connect(site.address) as log:
                view = Board(log, "all").refresh()
            ends = [(c.task, c.number, c.cursor.frontier, c.cursor.watermark) for c in view.commits.values()]
            print(view.plan, *view.workers.values(), *ends, sep="\n")
            raise
    shutil.rmtree(folder)
    print(
        f"{job.read} records in, {job.written} out, as the batch queries say, after {dict(campaign.faults)}"
    )


if __name__ == "__main__":
    main()
