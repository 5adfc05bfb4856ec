"""The commands, on a folder, on moto's S3 server, and on a real cluster."""

import json
import os

import pytest

import plait
from tests.cluster.clusters import Cluster, fill, run_plait
from tests.security.secured import Secured
from tests.servers import wait_until


def test_a_folder_from_the_first_backup_to_the_restore(shell, plait_log, tmp_path):
    shell.environment["PLAIT_SERVER"] = plait_log.address
    (tmp_path / "vault").mkdir(mode=0o755)
    plait_log.append("t", b"one")
    assert "1 topic up to position 1" in shell.run("backup", "vault")[1]
    plait_log.append("t", b"two")
    second = json.loads(shell("backup", "vault", "--json"))
    assert 0 < second["added_bytes"] < second["bytes"]
    assert json.loads(shell("backup", "prune", "vault", "--keep", "1", "--json"))["freed_bytes"]
    assert json.loads(shell("backup", "list", "vault", "--json")) == [second]
    assert second["name"] in shell.run("restore", "vault", "--data", "new", "--name", "2")[1]
    assert not [
        path for path in [*tmp_path.glob("vault/**/*"), *tmp_path.glob("new/*")] if path.stat().st_mode & 0o77
    ]
    with plait.open(tmp_path / "new") as restored:
        assert list(restored.read()) == list(plait_log.read())

    assert "no folder typo" in shell.fails("restore", "typo", "--data", "other")
    assert "at least 1" in shell.fails("backup", "prune", "vault", "--keep", "0", status=2)
    assert not (tmp_path / "typo").exists() and not (tmp_path / "other").exists()
    piece = min(tmp_path.glob("vault/pieces/*/*"))
    piece.write_bytes(piece.read_bytes()[:-1] + b"?!")
    assert piece.parent.name in shell.fails("backup", "verify", "vault")
    assert b"damaged" in shell("backup", "list", "vault")


def test_a_backup_over_tls_brings_back_the_users_and_their_grants(shell, tmp_path):
    with Secured(tmp_path) as server:
        user = server.new_user("read topic:t")
        with server.connect() as log:
            log.append("t", b"secret")
        shell.environment["PLAIT_SERVER"] = server.address
        shell.environment["PLAIT_LOGIN"] = str(server.secrets / "client.toml")
        shell("backup", "vault")
    server.data = tmp_path / "restored"
    assert "since it has users" in shell.run("restore", "vault", "--data", server.data)[1]
    with server, server.connect(user) as log:
        assert [record.value for record in log.read("t")] == [b"secret"]
        with pytest.raises(plait.Denied):
            log.append("t", b"")


def test_a_cluster_that_has_lost_a_server_goes_through_s3_to_a_new_cluster(s3, tmp_path):
    (tmp_path / "old").mkdir(), (tmp_path / "new").mkdir()
    with Cluster(tmp_path / "old") as old:
        old.grow(3)
        with old.connect() as log:
            fill(log, "t", padding=5000)
            log.counter("c").add(3)
            for server in old.servers:
                with plait.connect(server.address) as client:
                    client.available.counter("hits").add(1)
            old.run("backup", s3.url)
            old.servers[0].kill()
            fill(log, "t")
            wait_until(lambda: log.available.counter("hits").get() == 3)
            records = list(log.read())
        assert f"{old.servers[0].address} could not be asked" in old.run("backup", s3.url)[1]
    with Cluster(tmp_path / "new") as new:
        founder = new.new_server()
        run_plait("restore", s3.url, "--data", founder.data)
        new.start(founder)
        new.grow(2)
        with new.connect() as log:
            assert (log.counter("c").add(1), log.available.counter("hits").get()) == (4, 3)
            assert list(log.read()) == records
            assert log.append("t", os.urandom(8), partition=0).offset == 20
