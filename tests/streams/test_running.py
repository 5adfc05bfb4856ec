"""Jobs on a real server, with their workers in this process."""

import json
import math
import os
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import closing, contextmanager
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import polars as pl
import psycopg
import pytest
from msgspec.structs import replace

import plait
from plait import streams
from plait.client.objects.atomic import Draft
from plait.jobs.modes import PRIMARY
from plait.jobs.stored import Measures, Plan
from plait.streams import (
    Job,
    JobFailed,
    admin,
    agg,
    controller,
    keyed,
    measures,
    pacing,
    reading,
    runner,
    testing,
    worker,
)
from plait.streams.board import Board, new_id
from plait.streams.layouts import Layout
from plait.streams.steward import Steward
from plait.streams.worker import Orders, Worker
from tests.servers import require_program, wait_until
from tests.streams.running import append, await_job, rows_of

SCHEMA = {"ts": pl.Int64, "user": pl.String}


@pytest.fixture
def log(plait_log):
    return plait_log


@contextmanager
def working(job, log):
    """A worker on a thread."""
    stop, name = threading.Event(), os.urandom(4).hex()
    admin.register(job, log, until_end=False)
    orders = Orders(name, name, time.time_ns(), 1, time.time())
    thread = threading.Thread(target=Worker(job, log, orders).run, args=[stop.is_set])
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def events(times, users=1):
    return [{"ts": ts, "user": f"u{ts % users}"} for ts in times]


def counting(size="10s", keep=True, unit="ms", **settings):
    job = Job("j", **{"key_groups": 2} | settings)
    stream = job.source("in", schema=SCHEMA, time="ts", time_unit=unit).filter(
        pl.lit(keep) | (pl.col("ts") % 2 == 0)
    )
    stream.key_by("user").window(size).agg(n=agg.count()).sink("out")
    return job


def copying(function=dict, **settings):
    job = Job("j", **settings)
    job.source("in", schema=SCHEMA).map(function).sink("out")
    return job


def settled(log, read):
    def is_settled(job):
        view = Board(log, "j").refresh()
        return job.read >= read and len({commit.cursor.frontier for commit in view.commits.values()}) == 1

    await_job(log, "j", is_settled)
    return streams.describe(log, "j")


def test_a_backlog_out_of_step_is_not_late_and_idle_partitions_hold_no_window_open(log, monkeypatch):
    monkeypatch.setattr(pacing, "MAX_EPOCH_ROWS", 50)  # so that the first partition alone outlasts `idle`
    log.create_topic("in", partitions=3)
    for partition in (0, 1):
        append(log, "in", events(range(0, 50_000, 100)), partition=partition)

    job = Job("j", key_groups=2, idle="200ms")
    slowly = job.source("in", schema=SCHEMA, time="ts").filter(lambda row: not time.sleep(0.003))
    slowly.window("10s").agg(n=agg.count()).sink("out")
    with working(job, log):
        described = await_job(log, "j", lambda job: job.written >= 4 and job.watermark == 49_900)
    assert [row["n"] for row in rows_of(log, "out")] == [200] * 4
    assert (described.late, described.lag) == (0, 0)


@pytest.mark.parametrize("outage", [{"stale": True}, {"server": None}])
def test_a_partition_that_is_cut_off_is_not_idle(log, monkeypatch, outage):
    ask, news = Worker._topics, []

    def with_partition_1_cut_off(*arguments):
        asked, [topic] = ask(*arguments)
        news.append(asked)
        return asked, [
            replace(topic, partitions=[topic.partitions[0], replace(topic.partitions[1], **outage)])
        ]

    monkeypatch.setattr(Worker, "_topics", with_partition_1_cut_off)
    log.create_topic("in", partitions=2)
    append(log, "in", events([50_000]), partition=0)
    with working(counting(idle="50ms"), log):
        settled(log, 1)
        news.clear()
        wait_until(lambda: len(news) > 3)
        append(log, "in", events([1]), partition=1)
        assert settled(log, 2).late == 0


def test_stale_ends_make_no_surge_of_input(log):
    append(log, "in", events(range(1000)))
    board, topic = admin.register(job := copying(), log, until_end=False), log.describe_topic("in")
    stale = replace(topic, partitions=[replace(topic.partitions[0], end_offset=0, stale=True)])
    with working(job, log):
        settled(log, 1000)
        view, steward = board.refresh(), Steward(board)
    plan = Plan()
    for now, news in enumerate([stale, topic, stale, topic]):
        plan = steward._decided(view, view.job, plan, [news], now)
        assert plan.input_rate == 0


def test_a_stalled_commit_does_not_make_the_job_seem_slow(log, monkeypatch):
    commit, stalls = Board.commit, []

    def stall_once(board, chains, append):
        stalls[:] = [1000]
        return commit(board, chains, append)

    clock = SimpleNamespace(monotonic=time.monotonic, perf_counter=lambda: time.perf_counter() + sum(stalls))
    monkeypatch.setattr(runner, "time", clock)
    monkeypatch.setattr(Board, "commit", stall_once)
    log.create_topic("in")
    with working(copying(), log):
        for read in (1, 2, 3):
            append(log, "in", events([read]))
            settled(log, read)
        board = Board(log, "j")
        wait_until(lambda: board.refresh().plan.measures.epoch_seconds)
        [record] = board.view.workers.values()
    assert max(board.view.plan.predictions.values()) < 100 and record.measures.commit_limit_seconds < 100


def test_windows_need_no_checkpoint_until_their_replay_grows_long(log, monkeypatch):
    append(log, "in", events([0]))
    with working(counting(), log):
        for number in range(1, 6):
            append(log, "in", events(range(number * 10_000, number * 10_000 + 100), users=100))
            first = settled(log, 1 + 100 * number)
        assert not list(log.read("job.j.state"))
        checkpoints = [commit.checkpoint for commit in Board(log, "j").refresh().of_stage(1)]
        assert all(checkpoint.number >= 4 for checkpoint in checkpoints) and first.replay_bytes
    monkeypatch.setattr(keyed, "MAX_REPLAY_BYTES", 0)
    with working(counting(), log):
        append(log, "in", events(range(50_100, 50_200), users=100))
        second = settled(log, 601)
        assert second.checkpoint_bytes and not second.replay_bytes
        wait_until(lambda: log.describe_topic("job.j.stage-1").partitions[0].bytes == 0)
    counting().run(log.address, until_end=True)
    totals = Counter((row["window_start"], row["n"]) for row in rows_of(log, "out"))
    assert totals == {(0, 1): 1, (50_000, 2): 100} | {(n * 10_000, 1): 100 for n in range(1, 5)}


def summing(**settings):
    job = Job("j", key_groups=2, **settings)
    stream = job.source("in", schema=SCHEMA, time="ts")
    stream.key_by("user").window("10s").agg(n=agg.sum(pl.col("ts") * (1 << 60))).sink("out")
    stream.key_by("user").deduplicate().sink_callback(id)
    return job


def test_sums_that_are_stored_in_64_bits_go_on_and_do_not_wrap(log, monkeypatch):
    append(log, "in", events([1, 2, 3], users=2))
    with monkeypatch.context() as patch:
        patch.setattr(keyed, "MAX_REPLAY_BYTES", 0)
        with working(summing(), log):
            wait_until(lambda: all(c.cursor.frontier >= 3 for c in Board(log, "j").refresh().of_stage(1)))
    append(log, "in", events([4, 5], users=2))
    summing(on_error="dead_letter").run(log.address, until_end=True)
    assert [row["n"] for row in rows_of(log, "out")] == [6 << 60]
    assert [json.loads(letter["value"])["n"] for letter in rows_of(log, "j.dead")] == [9 << 60]


def test_a_finished_job_keeps_nothing_in_its_own_topics(log, monkeypatch):
    monkeypatch.setattr(keyed, "MAX_REPLAY_BYTES", 0)
    append(log, "in", events(range(5), users=5))
    for _ in range(2):
        summing().run(log.address, until_end=True)
        own = [topic.partitions[0] for topic in log.topics() if topic.name.startswith("job.j.")]
        assert len(own) == 4 and all(partition.end_offset and not partition.bytes for partition in own)
        assert (streams.describe(log, "j").state, len(rows_of(log, "out"))) == ("finished", 5)


def test_changed_code_carries_state_over_or_is_refused(log):
    append(log, "in", events([1, 2]))
    with working(counting(), log):
        settled(log, 2)
        with pytest.raises(plait.Conflict, match="running worker"):
            streams.reset(log, "j")
    for changed in (counting("20s"), counting(unit="s"), counting(key_groups=3), copying(key_groups=2)):
        with pytest.raises(plait.Conflict, match="plait job reset j"):
            changed.run(log.address, until_end=True)
    append(log, "in", events([3, 4]))
    counting(keep=False).run(log.address, until_end=True)
    assert [row["n"] for row in rows_of(log, "out")] == [3]


def test_an_exception_stops_the_job_and_loses_nothing(log):
    positions = append(log, "in", events(range(500)))

    def divide(row):
        return {"ts": row["ts"], "x": 1 // (row["ts"] - 300)}

    with pytest.raises(JobFailed, match=rf"(?s)position {positions[300]}:.*in divide.*ZeroDivisionError"):
        copying(divide).run(log.address, until_end=True)
    assert streams.describe(log, "j").state == "failed"
    copying().run(log.address, until_end=True)
    assert [row["ts"] for row in rows_of(log, "out")] == list(range(500))


def lose_commits(monkeypatch):
    """Every other commit fails, as if its worker had died just before it."""
    commit, calls = Board.commit, Counter()

    def unreliable(board, chains, append):
        calls[stage := chains[0][0].task[0]] += 1
        if calls[stage] % 2:
            raise plait.Unavailable("lost")
        return commit(board, chains, append)

    monkeypatch.setattr(Board, "commit", unreliable)


@pytest.mark.parametrize(("guarantee", "repeats"), [("precise", False), ("rollback", True)])
def test_only_rollback_repeats(log, monkeypatch, guarantee, repeats):
    append(log, "in", events(range(50)))
    lose_commits(monkeypatch)
    copying(guarantee=guarantee).run(log.address, until_end=True)
    times = [row["ts"] for row in rows_of(log, "out")]
    assert set(times) == set(range(50)) and (len(times) > 50) == repeats


def test_gap_skips_to_the_tail_and_says_what_it_skipped(log):
    append(log, "in", events([1]))
    with working(copying(guarantee="gap"), log):
        settled(log, 1)
    missed = append(log, "in", events([2, 3]))
    with working(copying(guarantee="gap"), log):
        await_job(log, "j", lambda job: job.skipped == 2)
        append(log, "in", events([4]))
        settled(log, 2)
    assert [row["ts"] for row in rows_of(log, "out")] == [1, 4]
    [letter] = rows_of(log, "j.dead")
    assert letter["reason"] == "skipped" and letter["position"] <= missed[0]


def test_gap_does_not_count_by_stale_ends(log, monkeypatch):
    append(log, "in", events([1]))
    with working(copying(guarantee="gap"), log):
        settled(log, 1)
    [known] = log.describe_topic("in").partitions
    append(log, "in", events([2, 3]))
    ask, outage = Board.sources, iter(range(5))

    def stale_at_first(*arguments):
        [topic] = ask(*arguments)
        return [replace(topic, partitions=[replace(known, stale=True)]) if any(outage) else topic]

    monkeypatch.setattr(Board, "sources", stale_at_first)
    with working(copying(guarantee="gap"), log):
        assert await_job(log, "j", lambda job: job.skipped, 20).skipped == 2


@pytest.mark.parametrize("count", [2, 5, 7])
def test_gap_counts_afresh_in_a_source_that_was_made_anew(log, count):
    append(log, "in", events(range(5)))
    with working(copying(guarantee="gap"), log):
        settled(log, 5)
    log.delete_topic("in")
    append(log, "in", events(range(count)))
    with working(copying(guarantee="gap"), log):
        assert await_job(log, "j", lambda job: job.skipped, 20).skipped == count
    assert "in was deleted" in rows_of(log, "j.dead")[0]["detail"]


def test_gap_counts_afresh_from_a_cursor_without_topic_ids(log, monkeypatch):
    append(log, "in", events(range(5)))
    with monkeypatch.context() as patch:
        patch.setattr(reading, "_ids", lambda _: {})
        with working(copying(guarantee="gap"), log):
            settled(log, 5)
    log.delete_topic("in")
    append(log, "in", events(range(2)))
    with working(copying(guarantee="gap"), log):
        assert await_job(log, "j", lambda job: job.skipped, 20).skipped == 2


def test_gap_says_once_that_its_source_was_made_anew_while_it_ran(log, monkeypatch):
    monkeypatch.setattr(worker, "TOPIC_NEWS_SECONDS", math.inf)  # so the records come before the news
    append(log, "in", events(range(5)))
    with working(copying(guarantee="gap"), log):
        settled(log, 5)
        log.delete_topic("in")
        for read in (6, 7):
            append(log, "in", events([read]))
            described = settled(log, read)
    [letter] = rows_of(log, "j.dead")
    assert "in was deleted" in letter["detail"] and (described.skipped, described.lag) == (0, 0)


def test_of_two_replicas_that_race_only_one_is_heard(log):
    calls, meeting = Counter(), threading.Barrier(2)

    def count(row):
        calls[row["ts"]] += 1
        if row["ts"] == 1:
            meeting.wait(60)  # so both have it in hand
        return row

    log.create_topic("in")
    jobs = [copying(count, standby="active_replication", key_groups=1) for _ in range(2)]
    with working(jobs[0], log), working(jobs[1], log):
        await_job(log, "j", lambda job: any(worker.standby for worker in job.workers))
        for ts in (1, 2):
            append(log, "in", events([ts]))
            settled(log, ts)
    assert calls[1] == 2 and [row["ts"] for row in rows_of(log, "out")] == [1, 2]


def test_a_board_reads_only_anothers_commit_and_loses_to_it_unread_too(log, monkeypatch):
    log.create_topic("in")
    mine, theirs = (admin.register(copying(), log, until_end=False) for _ in range(2))
    reads, read = [], Draft.read
    monkeypatch.setattr(Draft, "read", lambda *given: reads.append(1) or read(*given))

    def commit(board, value):
        [old] = board.view.commits.values()
        new = replace(old, id=new_id(), number=old.number + 1)
        return board.commit([(old, new)], lambda tx: tx.append("out", value)), len(reads)

    assert [commit(mine, "1"), commit(mine, "2")] == [(True, 1), (True, 1)]
    assert [commit(theirs, "0"), commit(theirs, "3")] == [(False, 2), (True, 3)]
    assert [commit(mine, "0"), commit(mine, "4")] == [(False, 3), (True, 4)]
    assert rows_of(log, "out") == [1, 2, 3, 4]


def test_a_job_begins_transactions_ahead_only_while_records_keep_coming(log, monkeypatch):
    monkeypatch.setattr(Board, "kept_ahead", lambda *_: 300)  # however slow this machine is
    begun, begin_ahead = [], Board.begin_ahead
    monkeypatch.setattr(Board, "begin_ahead", lambda *given: begun.append(1) or begin_ahead(*given))
    log.create_topic("in")
    with working(copying(), log):
        for ts in range(1, 4):
            append(log, "in", events([ts]))
            settled(log, ts)
        time.sleep(0.5)
    assert len(begun) == 2 and rows_of(log, "out") == events([1, 2, 3])


def test_a_time_is_early_by_its_records_timestamp_whenever_it_is_read(log):
    day = 86_400_000
    for ts, timestamp in [(0, 0), (3 * day, 0), (1, 0), (3 * day, 2 * day)]:
        log.append("in", json.dumps(events([ts])[0]), timestamp=timestamp)
    counting().run(log.address, until_end=True)
    [letter] = rows_of(log, "j.dead")
    assert (letter["reason"], json.loads(letter["value"])["ts"]) == ("early", 3 * day)
    assert (streams.describe(log, "j").early, [row["n"] for row in rows_of(log, "out")]) == (1, [2, 1])


@pytest.mark.parametrize("other", [{"max_ahead": "1h"}, {"schema": SCHEMA | {"rare": pl.Int64}}])
def test_two_sources_of_one_topic_keep_their_own_watermarks(log, other):
    def twice():
        job = Job("j")
        job.source("in", **{"schema": SCHEMA, "time": "ts"} | other).sink("other")
        job.source("in", schema=SCHEMA, time="ts").window("1s").agg(n=agg.count()).sink("out")
        return job

    times = [0, 7_200_000, 5000]
    log.create_topic("in")
    for read, ts in enumerate(times, 1):  # an epoch for each, and a restart
        log.append("in", json.dumps(events([ts])[0]), timestamp=0)
        with working(twice(), log):
            described = settled(log, read)
    assert described.late == 1


def test_a_silent_partition_does_not_inherit_the_doubt_of_another(log):
    def add(partition, ts):
        log.append("in", json.dumps(events([ts])[0]), partition=partition, timestamp=0)

    log.create_topic("in", partitions=2)
    with working(counting(idle="50ms"), log):
        add(0, 1 << 44)
        settled(log, 1)
        for _ in range(3):  # so that its lane is looked at again, once it is idle
            time.sleep(0.5)
            log.append("in", b"", partition=0)
        settled(log, 4)
        add(1, 1 << 44)
        add(1, 5)
        assert settled(log, 6).late == 0


def test_a_backlog_for_a_function_gives_what_the_test_helper_does_bad_records_and_all(log, monkeypatch):
    def count(row, state):
        state.value = (state.value or 0) + 1
        return None if state.value % 50 else row | {"n": state.value}

    job, laid_out, read = Job("j"), [], Layout.read
    monkeypatch.setattr(Layout, "read", lambda *given: laid_out.append(1) or read(*given))
    job.source("in", schema=SCHEMA, time="ts").key_by("user").process(count).sink("out")
    rows = events(range(20_000), users=7)
    rows[3000::3000] = [
        {"ts": 1 << 44, "user": "u1"},
        {"ts": "1", "user": "u1"},
        {"user": "é", "ts": 9000},
    ] * 2
    append(log, "in", rows)
    job.run(log.address, until_end=True)
    wanted = testing.run(job, {"in": rows})
    assert laid_out and rows_of(log, "out") == wanted["out"]
    assert Counter(dead["reason"] for dead in rows_of(log, "j.dead")) == {"early": 2, "undecodable": 2}


def test_retention_spares_what_a_job_has_yet_to_read(log):
    append(log, "in", events([1]))
    with working(copying(), log):
        settled(log, 1)
        wait_until(lambda: log.status().holds[0].position > 0)
    append(log, "in", events([2]))
    log.configure_topic("in", retention=timedelta(0))
    wait_until(lambda: log.describe_topic("in").partitions[0].start_offset == 1)
    assert [(hold.topic, hold.name) for hold in log.status().holds] == [("in", "job j")]
    copying().run(log.address, until_end=True)
    assert [row["ts"] for row in rows_of(log, "out")] == [1, 2]
    assert not log.status().holds


@pytest.fixture
def postgres():
    folders = [os.environ["PATH"], *map(str, Path("/usr/lib/postgresql").glob("*/bin"))]
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        patch.setenv("PATH", os.pathsep.join(folders))
        pg_ctl, user = require_program("pg_ctl"), "postgres" if os.geteuid() == 0 else None
        Path(folder).chmod(0o777)

        def control(*arguments):
            command = [pg_ctl, "--silent", "--pgdata", f"{folder}/data", *arguments]
            subprocess.run(command, user=user, cwd=folder, check=True, stdout=subprocess.DEVNULL)

        control("init", "--options", "--no-sync --auth=trust --username=test")
        control("start", "--options", f"-k {folder} -c listen_addresses=''", "--log", f"{folder}/log")
        try:
            yield f"postgresql://test@/postgres?host={folder}"
        finally:
            control("stop", "--mode", "immediate")


def delivering(log, monkeypatch, add_sinks):
    append(log, "in", events(range(300)))
    lose_commits(monkeypatch)
    job = Job("j")
    add_sinks(job.source("in", schema=SCHEMA).with_columns(both=pl.concat_list("ts", 1)))
    job.run(log.address, until_end=True)


def test_files_and_sqlite_get_each_row_once_and_a_callback_at_least_once(log, monkeypatch, tmp_path):
    called = []

    def add_sinks(stream):
        stream.sink_parquet(tmp_path / "files", every="0s")
        stream.sink_sql(f"sqlite:///{tmp_path}/db", "rows")
        stream.sink_callback(lambda row: called.append(row["ts"]))

    delivering(log, monkeypatch, add_sinks)
    assert pl.read_parquet(tmp_path / "files")["ts"].to_list() == list(range(300))
    with closing(sqlite3.connect(tmp_path / "db")) as database:
        stored = database.execute("SELECT ts, both FROM rows").fetchall()
    assert [(ts, json.loads(both)) for ts, both in stored] == [(ts, [ts, 1]) for ts in range(300)]
    assert set(called) == set(range(300)) and len(called) > 300


def test_a_null_list_or_struct_is_null_in_sql(log, tmp_path):
    append(log, "in", [{"a": None, "b": None}, {"a": [None], "b": {"x": None}}])
    job = Job("j")
    schema = {"a": pl.List(pl.Int64), "b": pl.Struct({"x": pl.Int64})}
    job.source("in", schema=schema, optional=schema).sink_sql(f"sqlite:///{tmp_path}/db", "rows")
    job.run(log.address, until_end=True)
    with closing(sqlite3.connect(tmp_path / "db")) as database:
        assert database.execute("SELECT a, b FROM rows").fetchall() == [
            (None, None),
            ("[null]", '{"x":null}'),
        ]


def test_postgresql_gets_each_row_once(log, monkeypatch, postgres):
    delivering(log, monkeypatch, lambda stream: stream.sink_sql(postgres, "rows"))
    with psycopg.connect(postgres) as database:
        assert database.execute('SELECT ts, "user" FROM rows ORDER BY ts').fetchall() == [
            (ts, "u0") for ts in range(300)
        ]


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_a_row_that_the_table_refuses_is_named_or_buried_once(log, monkeypatch, tmp_path, request, kind):
    url = request.getfixturevalue(kind) if kind == "postgres" else f"sqlite:///{tmp_path}/db"
    positions = append(log, "in", events(range(9)))

    def run(**settings):
        job = Job("j", **settings)
        job.source("in", schema=SCHEMA).select("ts").sink_sql(url, "rows")
        job.run(log.address, until_end=True)

    with closing(
        psycopg.connect(url) if kind == "postgres" else sqlite3.connect(tmp_path / "db")
    ) as database:
        database.execute("CREATE TABLE rows (ts BIGINT CHECK (ts <> 5))")
        database.commit()
        with pytest.raises(JobFailed, match=f"position {positions[5]}"):
            run()
        lose_commits(monkeypatch)
        run(on_error="dead_letter")
        assert sorted(ts for (ts,) in database.execute("SELECT ts FROM rows")) == [0, 1, 2, 3, 4, 6, 7, 8]
    assert [letter["position"] for letter in rows_of(log, "j.dead")] == [positions[5]]


def test_a_row_too_large_for_the_next_stage_is_a_dead_letter(log):
    positions = append(log, "in", [{"ts": 0, "user": "x" * 6_500_000}, *events([1])])
    job = Job("j", on_error="dead_letter", key_groups=1)
    job.source("in", schema=SCHEMA).key_by("ts").deduplicate().sink("out")
    job.run(log.address, until_end=True)
    assert rows_of(log, "out") == events([1])
    assert [letter["position"] for letter in rows_of(log, "j.dead")] == [positions[0]]


def test_gap_reports_records_that_were_removed_unread(log):
    inside, go = threading.Event(), threading.Event()

    def stall(row):
        inside.set()
        go.wait(60)
        return row

    append(log, "in", events([0]))
    with working(copying(stall, guarantee="gap"), log):
        assert inside.wait(60)
        append(log, "in", events(range(1, 11)))
        log.trim("in", before=log.tail())
        append(log, "in", events([99]))
        go.set()
        described = await_job(log, "j", lambda job: job.read >= 2 and not job.lag)
    assert described.read + described.skipped == 12


def test_a_reset_that_was_cut_short_holds_nothing_and_can_be_finished(log, monkeypatch):
    def erase_and_die(board, erase=Board.erase):
        erase(board)
        raise plait.Unavailable("lost")

    log.create_topic("in")
    admin.register(counting(), log, until_end=False)
    monkeypatch.setattr(Board, "erase", erase_and_die)
    with pytest.raises(plait.Unavailable):
        streams.reset(log, "j")
    assert not log.status().holds
    streams.reset(log, "j")
    assert [topic.name for topic in log.topics() if topic.name.startswith("job.")] == []


def test_a_worker_from_before_a_reset_leaves_the_new_job_alone(log):
    log.create_topic("in")
    old = admin.register(copying(), log, until_end=False).view.job
    worker = Worker(copying(), log, Orders("old", "old", 0, 1, time.time()))
    streams.reset(log, "j")
    admin.register(copying(), log, until_end=False)
    worker._board.fail(old.instance, "too late")
    assert worker._board.refresh().job.failure is None
    [runner] = worker._runners
    runner.duties = {0: PRIMARY}
    assert not runner._follow()


def test_one_more_worker_keeps_the_mode_that_was_set(log):
    log.create_topic("in")
    with working(copying(standby="passive"), log):
        await_job(log, "j", lambda job: job.workers)
        streams.set_standby(log, "j", "deployed")
        board = admin.register(copying(standby="passive"), log, until_end=False)
        assert board.refresh().job.standby == "deployed"


def deduplicating(**settings):
    job = Job("j", key_groups=1, **settings)
    job.source("in", schema=SCHEMA).key_by("user").deduplicate().filter(pl.col("ts") < 0).sink("out")
    return job


def test_speeds_are_measured_before_any_failure_and_outlast_their_worker(log, monkeypatch):
    monkeypatch.setattr(worker, "REHEARSAL_PAUSE_SECONDS", 0.1)
    monkeypatch.setattr(worker, "REHEARSAL_SHARE", 0.5)
    monkeypatch.setattr(keyed, "MAX_REPLAY_BYTES", 700_000)
    board, guessed = Board(log, "j"), Measures()
    speeds = ("load_bytes_per_second", "read_bytes_per_second", "replay_bytes_per_second")

    def has_measured(*names):
        plan = board.refresh().plan
        return plan and all(getattr(plan.measures, name) != getattr(guessed, name) for name in names)

    append(log, "in", events(range(30_000), users=30_000))
    with working(deduplicating(), log):
        wait_until(lambda: has_measured(speeds[0]))
        for _ in range(3):  # a checkpoint may take one of these, but then not the next
            append(log, "in", events(range(8000), users=8000))
            settled(log, log.describe_topic("in").partitions[0].end_offset)
            if streams.describe(log, "j").replay_bytes >= measures.FEWEST_MEASURED_BYTES:
                break
        wait_until(lambda: has_measured(*speeds))
    known = board.refresh().plan.measures
    assert min(known.epoch_rows) > pacing.FIRST_EPOCH_ROWS

    # A successor is not registered anew. It takes a backlog in one epoch, with no need to feel its way.
    before = board.view.commits[0, 0].number
    append(log, "in", [*events(range(3000), users=3000), {"ts": -1, "user": "new"}])
    monkeypatch.setattr(admin, "register", lambda *_, **__: None)
    with working(deduplicating(), log):
        assert wait_until(lambda: rows_of(log, "out")) == [{"ts": -1, "user": "new"}]
        assert has_measured(*speeds)
    assert board.refresh().commits[0, 0].number == before + 1


def test_slow_chores_do_not_make_a_worker_seem_dead(log, monkeypatch):
    log.create_topic("in")
    began, stuck = threading.Event(), threading.Event()
    monkeypatch.setattr(Steward, "_tidy", lambda *_: began.set() or (stuck.wait(30) and None))
    with working(copying(), log):
        began.wait(30)
        time.sleep(controller.LONGEST_SILENCE_SECONDS + 0.3)
        workers = streams.describe(log, "j").workers
        stuck.set()
    assert began.is_set() and len(workers) == 1


def test_a_plan_that_was_stored_with_fewer_fields_is_replaced(log):
    append(log, "in", events(range(3)))
    admin.register(copying(), log, until_end=False)
    old = {"type": "Plan", "places": [["gone", None, None]] * 8, "mode": "passive", "stale_below": 0}
    log.namespace("job.j").map("board").put("plan", old)
    with working(copying(), log):
        await_job(log, "j", lambda job: job.written == 3)


def test_only_stream_jobs_need_polars():
    code = "import sys; sys.modules['polars'] = None; import plait.server.local, plait.cli; plait.cli.main()"
    done = subprocess.run([sys.executable, "-c", code, "run", "job.py"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (
        1,
        "plait: stream jobs need the streams extra: pip install 'plait[streams]'\n",
    )
