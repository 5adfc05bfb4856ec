import json

from tests.streams.running import ROOT, append, plait_command, rows_of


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
