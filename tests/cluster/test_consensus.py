"""A cluster whose etcd fails, is lost, or asks who is there."""

import shutil
from urllib.parse import urlsplit

import grpc
import pytest
import trustme
from aetcd import rpc

import plait
from tests.cluster.clusters import Cluster, everything, fill, problems, refusal_of
from tests.servers import wait_until

PASSWORD = "correct horse"


def wait_for_halt(cluster):
    for server in cluster.running():
        wait_until(lambda server=server: "halting" in server.output())
    out, _ = cluster.run("status", status=1)
    assert "NOT ACCEPTED" in out and "problem (consensus)" in out and "plait recover" in out


def channel_to(url):
    return grpc.insecure_channel(urlsplit(url).netloc, [("grpc.enable_http_proxy", 0)])


def leader_of(etcd):
    for node, url in enumerate(etcd.urls):
        with channel_to(url) as channel:
            status = rpc.MaintenanceStub(channel).Status(rpc.StatusRequest(), timeout=30)
        if status.leader == status.header.member_id:
            return [node]
    return []


def test_recover_after_etcd_is_wiped(cluster):
    with cluster.connect() as log:
        fill(log, "t")
        assert cluster.json("recover") == {"rebuilt": False}  # harmless while nothing is wrong
        records = list(log.read())
        cluster.etcd.wipe()
        wait_for_halt(cluster)
        assert cluster.json("recover") == {"rebuilt": True}
        assert list(log.read()) == records
        assert log.append("t", "next") == len(records)

        records = list(log.read())
        lost = cluster.sequencer()
        number = cluster.id_of(lost)
        cluster.etcd.close()
        lost.kill()
        cluster.etcd.wipe()
        assert f"--without {number}" in cluster.run("recover", status=1)[1]
        cluster.run("recover", "--without", number)
        assert list(log.read()) == records
        fill(log, "t")


def test_recover_after_etcd_is_restored_from_an_old_copy_and_every_server_restarts(cluster, tmp_path):
    etcd, stored, backup = cluster.etcd, tmp_path / "etcd/node0", tmp_path / "backup"
    with cluster.connect() as log:
        fill(log, "t")
        etcd.kill(0)
        shutil.copytree(stored, backup)
        etcd.start(0)
        for _ in range(3):
            fill(log, "t")
        records = list(log.read())
    etcd.kill(0)
    for server in cluster.servers:
        server.process.terminate()
    assert [server.process.wait(30) for server in cluster.servers] == [0, 0, 0]
    shutil.rmtree(stored)
    backup.rename(stored)
    etcd.start(0)
    for server in cluster.servers:
        server.start()
    wait_for_halt(cluster)
    cluster.run("recover")
    cluster.settle()
    assert all(everything(server) == records for server in cluster.servers)
    with cluster.connect() as log:
        assert log.append("t", "next") == len(records)


def test_etcd_loses_its_leader_and_then_its_quorum(tmp_path):
    with Cluster(tmp_path, "--detector", "deadline", etcd_nodes=3) as cluster:
        cluster.grow(2)
        with cluster.connect() as log:
            fill(log, "t")
            (leader,) = wait_until(lambda: leader_of(cluster.etcd))
            cluster.etcd.kill(leader)
            fill(log, "t")

            cluster.etcd.kill((leader + 1) % 3)
            wait_until(lambda: "cannot commit cuts: etcd has no quorum" in problems(log.status()))
            report = cluster.json("status", status=1)
            assert (report["writable"], report["problems"][0]["layer"]) == (False, "consensus")
            with cluster.connect(timeout=3) as hasty, pytest.raises(plait.Unavailable) as refusal:
                hasty.append("t", "refused")
            assert refusal.value.layer == "consensus" and "etcd" in str(refusal.value)

            cluster.etcd.start(leader)
            fill(log, "t")
            assert len({record.value for record in log.read()}) == log.tail() == 180


def test_a_server_waits_for_etcd_and_says_so(tmp_path):
    with Cluster(tmp_path, "--replicas", "1") as cluster:
        cluster.etcd.kill(0)
        cluster.new_server().start()
        wait_until(lambda: "no etcd endpoint is reachable" in problems(cluster.status()))
        assert "sequencer" not in cluster.run("status", status=1)[0]
        cluster.etcd.start(0)
        with cluster.connect() as log:
            assert log.append("t", "first") == 0


def add_root(auth):
    auth.UserAdd(rpc.AuthUserAddRequest(name="root", password=PASSWORD))
    auth.RoleAdd(rpc.AuthRoleAddRequest(name="root"))
    auth.UserGrantRole(rpc.AuthUserGrantRoleRequest(user="root", role="root"))
    auth.AuthEnable(rpc.AuthEnableRequest())


def test_a_server_waits_while_etcd_refuses_its_login_or_its_writes(tmp_path, monkeypatch):
    def change_password(old, new):
        token = auth.Authenticate(rpc.AuthenticateRequest(name="root", password=old)).token
        change = rpc.AuthUserChangePasswordRequest(name="root", password=new)
        auth.UserChangePassword(change, metadata=[("token", token)])

    def alarm(action):
        token = auth.Authenticate(rpc.AuthenticateRequest(name="root", password=PASSWORD)).token
        request = rpc.AlarmRequest(action=action, memberID=1, alarm="NOSPACE")
        rpc.MaintenanceStub(channel).Alarm(request, metadata=[("token", token)])

    monkeypatch.setenv("PLAIT_ETCD_PASSWORD", PASSWORD)
    with Cluster(tmp_path, "--replicas", "1", "--etcd-user", "root") as cluster:
        [server] = cluster.grow()
        with channel_to(cluster.etcd.urls[0]) as channel, cluster.connect(timeout=10) as log:
            add_root(auth := rpc.AuthStub(channel))
            fill(log, "t")
            change_password(PASSWORD, "another")
            wait_until(lambda: "refused the login of 'root'" in problems(log.status()))
            assert not log.status().writable
            change_password("another", PASSWORD)
            fill(log, "t")

            alarm("ACTIVATE")
            waiting = log.send("t", "waits")
            wait_until(lambda: "is out of space" in problems(log.status()), 5)
            assert len(list(log.read("t"))) == 120
            alarm("DEACTIVATE")
            assert waiting.result() == 120
        assert len(server.output().splitlines()) < 30


def test_etcd_with_tls_and_a_login(tmp_path, monkeypatch):
    authority, ca, pem = trustme.CA(), tmp_path / "ca.pem", tmp_path / "certificate-and-key.pem"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    pem.chmod(0o600)
    secured = [f"--cert-file={pem}", f"--key-file={pem}", f"--trusted-ca-file={ca}", "--client-cert-auth"]
    (tmp_path / "password").write_text(f"{PASSWORD}\n")

    with Cluster(tmp_path, "--etcd-ca", ca, "--etcd-user", "root", etcd_arguments=secured) as cluster:
        credentials = grpc.ssl_channel_credentials(ca.read_bytes(), pem.read_bytes(), pem.read_bytes())
        target = urlsplit(cluster.etcd.urls[0]).netloc
        with grpc.secure_channel(target, credentials, [("grpc.enable_http_proxy", 0)]) as channel:
            add_root(rpc.AuthStub(channel))

        monkeypatch.setenv("PLAIT_ETCD_PASSWORD", "wrong horse")
        assert "certificate" in refusal_of(cluster.new_server())
        cluster.arguments += ["--etcd-cert", pem, "--etcd-key", pem]
        assert "wrong user or password" in refusal_of(cluster.new_server())
        (tmp_path / "password").chmod(0o600)
        cluster.start(cluster.new_server("--etcd-password-file", tmp_path / "password"))
        monkeypatch.setenv("PLAIT_ETCD_PASSWORD", PASSWORD)
        cluster.grow()
        with cluster.connect() as log:
            fill(log, "t")
        assert not any("horse" in server.output() for server in cluster.servers)


def test_a_server_that_a_recovery_went_without_cannot_bring_its_history_back(tmp_path):
    with Cluster(tmp_path) as cluster:
        cluster.grow(3)
        left_out = cluster.sequencer()
        number, others = cluster.id_of(left_out), [s for s in cluster.servers if s is not left_out]
        for server in others:
            server.kill()
        with plait.connect(left_out.address) as log:
            for count in range(100):  # a longer history than the others will reach
                log.create_topic(f"abandoned-{count}")
        left_out.stop()
        cluster.etcd.wipe()
        for server in others:
            server.start()
        with cluster.connect() as log:
            wait_until(lambda: all("halting" in server.output() for server in others))
            log.recover(without=[number])
            fill(log, "t")
            assert left_out.launch().process.wait(30) == 1
            assert "recovered without this server" in left_out.output()
            log.recover()
            fill(log, "t")
            assert len(list(log.read())) == 120
