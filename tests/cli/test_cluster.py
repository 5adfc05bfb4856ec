import os
import re
import signal
import subprocess
import sys

import pytest

import plait
from plait.cli.config import Config, choose
from plait.clocks.detectors import DeadlineDetector
from plait.runtime import icmp
from tests.servers import Server, require_program, wait_until

ETCD = "http://127.0.0.1:1"  # never dialled


def read_until(process, pattern):
    for line in process.stderr:
        if found := re.search(pattern, line.decode()):
            return found
    pytest.fail(f"it ended without saying {pattern!r}")


def start_cluster(shell, *arguments):
    """Returns the process, and the address and pid of each server and then of etcd."""
    require_program("etcd")
    process = shell.start("cluster", "--port", 0, *arguments, env={"TMPDIR": str(shell.folder)})
    read_until(process, "is writable")
    _, *rows = (process.stdout.readline().decode().split() for _ in range(5))
    return process, [(row[1], int(row[2])) for row in rows]


def has_ended(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return state.strip()[:1] in ("", "Z")


def test_a_killed_server_comes_back_and_a_signal_leaves_nothing(shell):
    process, rows = start_cluster(shell)
    address, pid = rows[0]
    with plait.connect(address) as log:
        log.append("t", "before")
        os.kill(pid, signal.SIGKILL)
        log.append("t", "after")
    returned = int(read_until(process, rf"server 0 is back at {address}, with pid (\d+)")[1])
    assert shell("read", "--server", address) == b"before\nafter\n"
    process.terminate()
    assert process.wait(30) == 0
    assert all(map(has_ended, [returned, *(pid for _, pid in rows)]))
    assert not list(shell.folder.iterdir())


def test_data_outlasts_a_kill_of_the_command_and_new_ports(shell):
    process, rows = start_cluster(shell, "--data", "kept")
    shell("append", "t", "--server", rows[0][0], input=b"kept\n")
    process.kill()
    wait_until(lambda: all(has_ended(pid) for _, pid in rows))
    process, rows = start_cluster(shell, "--data", "kept")
    assert shell("read", "--server", rows[1][0]) == b"kept\n"
    process.send_signal(signal.SIGINT)
    assert process.wait(30) == 0


def test_without_etcd(shell):
    assert "apt install etcd-server" in shell.fails("cluster", "--port", 0, env={"PATH": str(shell.folder)})


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--replicas", 0], "needs --etcd"),
        (["--etcd-user", "root"], "needs --etcd"),
        (["--etcd", ETCD, "--replicas", 4], "from 1 to 3"),
        (["--etcd", ETCD, "--etcd-user", "root"], "both a user and a password"),
        (["--etcd", ETCD, "--etcd-user", "root", "--etcd-password", "x"], "--etcd-password"),
        (["--etcd", ETCD, "--etcd-password-file", "missing"], "missing: no such file"),
    ],
)
def test_misuse_of_a_clusters_settings(shell, arguments, words):
    assert words in shell.fails("serve", "--listen", "127.0.0.1:0", *arguments, status=2)
    assert not list(shell.folder.iterdir())


def test_settings_reach_the_cluster(tmp_path, monkeypatch):
    def password(given=None):
        return choose(given, tmp_path / "plait.toml").settings().cluster.connect.args[0].password

    (tmp_path / "secret").write_text("from a file\n")
    (tmp_path / "plait.toml").write_text(
        f'etcd = "{ETCD}"\netcd_user = "u"\netcd_password = "from the settings"'
    )
    monkeypatch.delenv("PLAIT_ETCD_PASSWORD", raising=False)
    for name, given in (
        ("plait.toml", None),
        ("secret", Config(etcd_password_file=str(tmp_path / "secret"))),
    ):
        (tmp_path / name).chmod(0o644)
        with pytest.raises(plait.Invalid, match="chmod o-r"):
            password(given)
        (tmp_path / name).chmod(0o640)
    assert password() == "from the settings"
    (tmp_path / "plait.toml").write_text(f'etcd = "{ETCD}"\netcd_user = "u"\netcd_password_file = "secret"')
    assert password() == "from a file"
    monkeypatch.setenv("PLAIT_ETCD_PASSWORD", "from the environment")
    assert password() == "from the environment"
    assert password(Config(etcd_password_file=str(tmp_path / "secret"))) == "from a file"

    cluster = Config(etcd=ETCD, detector="deadline", icmp_probe=True).settings().cluster
    assert isinstance(cluster.detector(), DeadlineDetector) and cluster.probe is icmp.host_answers


def test_a_single_server_does_without_grpc(tmp_path):
    with Server(tmp_path, command=[sys.executable, "-X", "importtime", "-m", "plait"]) as server:
        assert "uvloop" in server.output() and "grpc" not in server.output()


def test_a_single_server_has_no_cluster_to_manage(cli, server):
    assert server.address.encode() in cli("server", "list")
    assert "single server" in cli.fails("server", "drain", 0)
    assert "single server" in cli.fails("recover")
    assert "not a server's id" in cli.fails("recover", "--without", "a", status=2)
    assert "cannot go with" in cli.fails("topic", "configure", "t", "--unpin", "--pin-zone", "a", status=2)
