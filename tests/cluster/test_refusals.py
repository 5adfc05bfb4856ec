"""A server that must not join is refused with the cause, and the cluster loses nothing."""

import shutil
import signal
import socket

import pytest
import uvloop

import plait
from plait.runtime.etcd import Etcd, EtcdSettings
from tests.cluster.clusters import Cluster, everything, fill, refusal_of, run_plait
from tests.servers import Server


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("refusals")) as running:
        running.grow(3)
        yield running


@pytest.fixture
def cluster(shared):
    with shared.connect() as log:
        fill(log, "t")
        records = list(log.read())
    yield shared
    assert len(shared.running()) == len(shared.status().servers) == 3
    assert all(everything(server)[: len(records)] == records for server in shared.running())


def test_another_clusters_directory(cluster, tmp_path):
    with Cluster(tmp_path, "--replicas", "1") as other:
        (member,) = other.grow()
        with other.connect() as log:
            log.append("theirs", "precious")
        member.kill()
        stranger = cluster.new_server()
        stranger.data = member.data
        assert "this etcd belongs to the cluster" in refusal_of(stranger)
        other.start(member)
        assert [record.value for record in everything(member)] == [b"precious"]


def test_a_single_servers_directory_cannot_join_a_cluster_that_exists(cluster):
    stranger = cluster.new_server()
    with plait.open(stranger.data) as log:
        log.append("theirs", "precious")
    assert "this etcd belongs to the cluster" in refusal_of(stranger)
    with plait.open(stranger.data) as log:
        assert [record.value for record in log.read()] == [b"precious"]


def test_a_clone_and_then_an_old_copy(cluster):
    member, clone, old = cluster.running()[0], cluster.new_server(), cluster.new_server()
    member.stop()
    shutil.copytree(member.data, old.data)
    cluster.start(member)
    member.process.send_signal(signal.SIGSTOP)  # so that the clone is whole, and of this very run
    shutil.copytree(member.data, clone.data)
    member.process.send_signal(signal.SIGCONT)
    assert f"which is running at {member.address}" in refusal_of(clone)

    member.stop()
    old.address = member.address
    assert "is a copy" in refusal_of(old)
    cluster.start(member)


def test_one_directory_for_two_servers(cluster):
    twin = cluster.new_server()
    twin.data = cluster.running()[0].data
    assert "another" in refusal_of(twin)


def test_a_wiped_directory_joins_once_its_old_self_is_removed(cluster):
    member = cluster.running()[0]
    number = cluster.id_of(member)
    member.kill()
    shutil.rmtree(member.data)
    assert f"plait server remove {number}" in refusal_of(member)
    cluster.run("server", "remove", number)
    cluster.start(member)
    assert cluster.id_of(member) != number


def test_an_advertised_address_that_is_dead_or_taken(cluster):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        dead = f"127.0.0.1:{closed.getsockname()[1]}"
        assert f"cannot be reached at {dead}" in refusal_of(cluster.new_server("--advertise", dead))
    taken = cluster.running()[0].address
    assert f"{taken} is the address of server" in refusal_of(cluster.new_server("--advertise", taken))


def test_another_number_of_replicas(cluster):
    assert "founded with --replicas 2" in refusal_of(cluster.new_server("--replicas", "3"))


def test_a_members_directory_without_etcd(cluster, tmp_path):
    member, alone = cluster.running()[0], Server(tmp_path)
    member.stop()
    alone.data = member.data
    assert "needs --etcd" in refusal_of(alone)
    run_plait("verify", member.data)
    cluster.start(member)


def test_an_etcd_with_someone_elses_keys(tmp_path):
    async def on_etcd(call):
        store = Etcd(EtcdSettings(other.etcd.urls))
        try:
            return await call(store)
        finally:
            await store.close()

    with Cluster(tmp_path) as other:
        uvloop.run(on_etcd(lambda store: store.swap(b"/registry/x", None, {b"/registry/x": b"1"})))
        assert "someone else's keys, such as b'/registry/x'" in refusal_of(other.new_server())
        assert uvloop.run(on_etcd(lambda store: store.range(b"", None, 10))) == [(b"/registry/x", b"1")]
