"""What each release stored opens whole, and can be worked on."""

import asyncio
import json
import runpy
import socket

import pytest

import plait
from plait.cli.backup import restore
from plait.runtime.system import SystemRuntime
from tests.cluster.clusters import Cluster, run_plait
from tests.embedded import open_log
from tests.formats import contents
from tests.formats.stored import ADMIN, READER, VERSIONS, load_etcd, unpack
from tests.servers import Server
from tests.streams.running import append, rows_of


@pytest.fixture(params=VERSIONS)
def sample(request, tmp_path):
    return unpack(request.param, tmp_path / "sample")


def test_a_single_servers_directory_opens_whole(sample):
    run_plait("verify", sample / "single")
    with open_log(sample / "single") as log:
        check(log, sample / "single.json")


def test_a_cluster_opens_whole(sample, tmp_path):
    with Cluster(tmp_path) as cluster:
        asyncio.run(load_etcd(cluster.etcd.urls, json.loads((sample / "etcd.json").read_text())))
        for data in sample.glob("member-*"):
            port = int(data.name.removeprefix("member-"))
            socket.create_server(("127.0.0.1", port)).close()  # the others will call there: it must be free
            server = cluster.new_server()
            server.data, server.address = data, f"127.0.0.1:{port}"
        cluster.start(*cluster.servers)
        with cluster.connect() as log:
            check(log, sample / "cluster.json")


@pytest.mark.parametrize("sample", VERSIONS[1:], indirect=True)
def test_cold_data_and_users_open_whole(sample):
    check_with_users(sample, sample / "cold", "--bucket", sample / "bucket")


@pytest.mark.parametrize("sample", VERSIONS[1:], indirect=True)
def test_a_backup_is_restored_whole(sample, monkeypatch):
    with monkeypatch.context() as later:  # a restore refuses a clock that is behind the backup
        written_ms = int((sample / "backup").stat().st_mtime + 60) * 1000
        later.setattr(SystemRuntime, "now_ms", lambda _: written_ms)
        restore(str(sample / "backup"), data=sample / "restored")
    check_with_users(sample, sample / "restored")


def check_with_users(sample, data, *arguments):
    server = Server(sample, "--first-user", sample / "first-user.json", *arguments)
    server.data = data
    with server:
        with plait.connect(server.address, login=ADMIN) as log:
            compare(log, sample / "single.json")
        with plait.connect(server.address, login=READER) as log:
            assert {record.topic for record in log.read()} == {"plain"}


def compare(log, picture):
    expected, found = json.loads(picture.read_text()), contents.picture(log)
    assert {name: found[name] for name in expected} == expected


def check(log, picture):
    compare(log, picture)
    contents.transactional_producer(log)
    assert log.append("undecided", "later").offset == 1
    assert [record.value for record in log.read("undecided")] == [b"later"]
    with pytest.raises(plait.Trimmed):
        list(log.read("trimmed", start=0))
    assert log.ids("ids").next() != log.namespace("commands").reference("id").get()
    for space in map(log.namespace, ("snapshot", "commands")):
        with space.lock("lock").hold(timeout=10) as held, space.queue("queue").take(timeout=10) as item:
            assert held.fence > space.reference("fence").get() and item == "first"

    append(log, "sales", contents.SALES[contents.STORED_SALES :])
    runpy.run_path(contents.JOB)["job"].run(log.address, until_end=True)
    assert sorted((row["ts"], row["sum"]) for row in rows_of(log, "running")) == [
        (1000 * n, sum(range(n % 3, n + 1, 3))) for n in range(30)
    ]
    assert sorted((row["window_start"], row["user"], row["cents"]) for row in rows_of(log, "windows")) == [
        (1000 * start, user, sum(n for n in range(start, start + 10) if "abc"[n % 3] == user))
        for start in (0, 10, 20)
        for user in "abc"
    ]
