"""`plait run` and `plait job`, as real processes."""

import json
import os
import runpy
import signal
import statistics
import time
from contextlib import closing

import distributed
import psutil
import pytest

from plait import streams
from plait.streams.launching import STOP_SECONDS
from tests.servers import wait_until
from tests.streams.campaign import Campaign
from tests.streams.running import (
    PATIENCE_SECONDS,
    ROOT,
    Launched,
    append,
    await_job,
    job_file,
    plait_command,
    rows_of,
)
from tests.streams.sites import OneServer


def test_a_job_runs_to_the_end_once_until_it_is_reset(log, server):
    orders = [(1000, "a", 2.0), (9999, "a", 3), (500, "b", -1.0), (12_000, "a", 1.5), (8000, "b", 4.0)]
    append(log, "orders", [dict(zip(("ts", "user", "amount"), order, strict=True)) for order in orders])
    log.append("orders", b"not JSON")
    run = ("run", ROOT / "examples/revenue.py", "--until-end")

    done = plait_command(server.address, *run)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    assert "6 read, 3 written, 1 undecodable" in done.stderr
    assert sorted(rows_of(log, "revenue"), key=lambda row: (row["user"], row["window_start"])) == [
        {"user": "a", "window_start": 0, "window_end": 10_000, "orders": 2, "total": 5.0},
        {"user": "a", "window_start": 10_000, "window_end": 20_000, "orders": 1, "total": 1.5},
        {"user": "b", "window_start": 0, "window_end": 10_000, "orders": 1, "total": 4.0},
    ]
    [job] = json.loads(plait_command(server.address, "job", "list", "--json").stdout)
    assert (job["name"], job["state"], job["lag"]) == ("revenue", "finished", 0)
    assert "finished" in plait_command(server.address, "job", "describe", "revenue").stdout

    assert "plait job reset revenue" in plait_command(server.address, *run).stderr
    assert len(rows_of(log, "revenue")) == 3
    assert plait_command(server.address, "job", "reset", "revenue").returncode == 0
    assert plait_command(server.address, *run).returncode == 0
    assert len(rows_of(log, "revenue")) == 6


def test_mistakes_and_failures_are_reported_with_the_users_own_lines(log, server, tmp_path):
    start = 'job = Job("j")\nstream = job.source("in", schema={"n": pl.Int64})\n'
    done = plait_command(server.address, "run", job_file(tmp_path, start + 'stream.select("m").sink("out")'))
    assert (
        done.returncode == 2 and 'stream.select("m")' in done.stderr and '"m"' in done.stderr.splitlines()[-1]
    )
    assert not log.namespaces()

    [_, position] = append(log, "in", [{"n": 1}, {"n": 0}])
    file = job_file(tmp_path, start + 'stream.map(lambda row: {"n": 1 / row["n"]}).sink("out")')
    done = plait_command(server.address, "run", file, "--workers", 2)
    assert done.returncode == 1 and done.stderr.count("ZeroDivisionError") == 1, done.stderr
    assert f"position {position}" in done.stderr and 'job.py", line 5' in done.stderr


def test_sigterm_during_the_start_is_neither_lost_nor_a_failure(server, tmp_path):
    code = """
        import signal
        class Finalized:  # Python drops what a finalizer raises
            def __del__(self):
                signal.raise_signal(signal.SIGTERM)
        Finalized()
        raise RuntimeError("it went on")
    """
    done = plait_command(server.address, "run", job_file(tmp_path, code))
    assert (done.returncode, done.stderr) == (0, "")


def test_sigterm_ends_a_starting_worker_and_however_often_it_comes_the_launcher(log, server, tmp_path):
    file = job_file(tmp_path, 'job = Job("j")\njob.source("in", schema={"n": pl.Int64}).sink("out")')
    append(log, "in", [{"n": 1}])
    with Launched(server.address, file) as launched:
        wait_until(children := psutil.Process(launched.process.pid).children, PATIENCE_SECONDS)
        [worker] = children()
        worker.send_signal(signal.SIGINT)
        worker.terminate()
        await_job(log, "j", lambda job: job.written == 1 and worker.pid not in [w.pid for w in job.workers])
        wait_until(lambda: "starting another" in launched.output())
        assert "exited with status 0" in launched.output()

        workers, deadline = children(), time.monotonic() + 3 * STOP_SECONDS
        server.kill()
        while launched.process.poll() is None and time.monotonic() < deadline:
            launched.process.terminate()
            time.sleep(0.002)
        assert launched.process.returncode == 0 and "Traceback" not in launched.output(), launched.output()
        assert not any(worker.is_running() for worker in workers)


@pytest.mark.parametrize(("name", "topic"), [("trades", "correlations"), ("sessions", "visits")])
def test_the_examples_run(plait_log, monkeypatch, name, topic):
    monkeypatch.setenv("PLAIT_SERVER", plait_log.address)
    runpy.run_path(ROOT / f"examples/{name}.py", run_name="__main__")["job"].run(until_end=True)
    rows, job = rows_of(plait_log, topic), streams.describe(plait_log, name)
    assert len(rows) > 100 and (job.late, job.undecodable) == (0, 0)
    if name == "trades":
        assert 0.5 < statistics.median(row["correlation"] for row in rows) <= 1


def test_workers_run_on_dask_and_end_with_their_launcher(plait_log, tmp_path):
    code = """
        import os
        job = Job("j")
        job.source("in", schema={"n": pl.Int64}).map(lambda row: row | {"pid": os.getpid()}).sink("out")
    """
    log, file = plait_log, job_file(tmp_path, code)
    append(log, "in", [{"n": n} for n in range(100)])
    local = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": None}
    with (
        distributed.LocalCluster(
            n_workers=1, threads_per_worker=1, protocol="tcp", processes=False, **local
        ) as dask,
        Launched(log.address, file, "--dask", dask.scheduler_address, "--workers", "2") as launched,
    ):
        await_job(log, "j", lambda job: job.written == 100 and len(job.workers) == 2)
        launched.process.kill()
        await_job(log, "j", lambda job: job.state == "stopped")
    assert rows_of(log, "out") == [{"n": n, "pid": os.getpid()} for n in range(100)]


def test_the_output_is_exact_through_faults_and_every_standby_mode(server, tmp_path):
    script = ["active_replication", "kill_worker", "active_standby", "add_launcher", "hot_passive"]
    script += ["pause_worker", "cold_passive", "kill_server", "deployed", "cut_off_workers", "passive"]
    with closing(OneServer(server)) as site:
        Campaign(tmp_path, site, seed=1).run(script)
