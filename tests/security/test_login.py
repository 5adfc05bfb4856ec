"""Logins that fail, the limits on strangers, certificates, and the commands that set it all up."""

import asyncio
import base64
import json
import logging
import re
import shutil
import ssl
import stat
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection, HTTPSConnection
from types import SimpleNamespace

import pytest

import plait
from plait.cli import certificates
from plait.cli.config import Config
from plait.cli.init import init
from plait.cluster.messages import GetSnapshot
from plait.errors import Denied, NotNow
from plait.runtime.system import SystemRuntime
from plait.server.access import first_user
from plait.server.access.accounts import Accounts
from plait.server.access.attempts import MAX_FAILURES_OF_HOST, MAX_FAILURES_OF_USER, WINDOW_SECONDS, Attempts
from plait.server.connection import MAX_STRANGER_BYTES
from plait.server.local import check_exposure
from plait.wire import messages as m
from plait.wire.address import Address
from plait.wire.kafka.codes import Code
from tests.cli.conftest import shell  # noqa: F401
from tests.clients.raw import RawClient
from tests.clients.samples import build
from tests.cluster.clusters import Cluster, fill, refusal_of
from tests.security.secured import PASSWORD, Line, Secured, unique
from tests.servers import Server, wait_until


def test_each_mistake_in_a_login_is_named(secured, server, tmp_path):
    init(tmp_path / "else")
    user, ca = secured.new_user(), secured.ca
    for target, login, error, words in [
        (secured, plait.Login(user, "wrong", ca), Denied, "the user or the password is wrong"),
        (secured, plait.Login("nobody", PASSWORD, ca), Denied, "the user or the password is wrong"),
        (secured, plait.Login(ca=ca), Denied, "needs a login"),
        (secured, plait.Login(), Denied, "takes only TLS"),
        (secured, plait.Login(user, PASSWORD, tls=False), Denied, "takes only TLS"),
        (
            secured,
            plait.Login(user, PASSWORD, tmp_path / "else/ca.pem"),
            plait.Unavailable,
            "issuer certificate.*PLAIT_CA",
        ),
        (
            secured,
            plait.Login(user, PASSWORD, tmp_path / "none"),
            plait.Invalid,
            "none as the certificate auth",
        ),
        (secured, plait.Login(user), plait.Invalid, "both a user and a password"),
        (server, plait.Login(user, PASSWORD, ca), plait.Unavailable, r"may have no certificate\)$"),
        (server, plait.Login(user, PASSWORD, tls=False), Denied, "has no login"),
    ]:
        with pytest.raises(error, match=words):
            plait.connect(target.address, login=login, connect_timeout=20 if error is Denied else 2)


def test_guesses_are_cut_off_but_only_from_their_host(secured):
    user = secured.new_user()
    for guess in range(MAX_FAILURES_OF_USER):
        with Line(secured.address, secured.ca, source="127.0.0.2") as line:
            if guess % 2:
                assert line.plain(user, "wrong").error_code == Code.SASL_AUTHENTICATION_FAILED
            else:
                with pytest.raises(Denied):
                    line.log_in(user, "wrong")
            assert line.read_frame() is None
    with (
        Line(secured.address, secured.ca, source="127.0.0.2") as line,
        pytest.raises(NotNow, match=r"too many failed logins from 127\.0\.0\.2"),
    ):
        line.log_in(user, PASSWORD)
    secured.connect(user).close()


def test_a_host_that_tries_many_users_is_cut_off_for_a_while():
    attempts = Attempts()
    for number in range(MAX_FAILURES_OF_HOST):
        attempts.check("host", f"user {number}", 0)
        attempts.failed("host", f"user {number}", 0)
    with pytest.raises(NotNow):
        attempts.check("host", "another", WINDOW_SECONDS - 1)
    attempts.check("host", "another", WINDOW_SECONDS)


def test_a_guess_counts_though_its_sender_hangs_up(secured):
    async def main():
        log = SimpleNamespace(state=SimpleNamespace(head=SimpleNamespace(cut=1)))
        accounts = Accounts(log, SystemRuntime(), first_user.watch(str(secured.secrets / "first-user.json")))
        for _ in range(MAX_FAILURES_OF_USER):
            guess = asyncio.create_task(accounts.check_password("host", "admin", b"wrong"))
            await asyncio.sleep(0)
            guess.cancel()
            await asyncio.wait([guess])
        with pytest.raises(NotNow, match="too many failed logins"):
            accounts.check_attempts("host", "admin")

    asyncio.run(main())


def test_a_stranger_may_not_send_much(tmp_path):
    # Not the shared server, whose log of strangers other tests may have filled.
    with Secured(tmp_path) as secured, Line(secured.address, secured.ca) as line:
        line.socket.sendall((1 << 20).to_bytes(4) + bytes(MAX_STRANGER_BYTES))
        assert line.read_frame() is None
    assert "bytes without logging in" in secured.output()


def test_without_tls_there_is_scram_but_not_plain_and_strangers_give_way(tmp_path):
    init(tmp_path / "secrets")
    login = plait.client.login.as_login(tmp_path / "secrets/client.toml")
    arguments = ("--first-user", tmp_path / "secrets/first-user.json", "--max-connections", "8")
    with Server(tmp_path, *arguments) as server, ExitStack() as open_:
        with RawClient(server.address) as client:
            reply = client.call(build("SaslHandshake", 1, mechanism="PLAIN"))
            assert reply.error_code == Code.UNSUPPORTED_SASL_MECHANISM and "PLAIN" not in reply.mechanisms
        idle = [open_.enter_context(RawClient(server.address)) for _ in range(20)]
        with plait.connect(server.address, login=plait.Login("admin", login.password, tls=False)) as log:
            log.append("t", "value")
        assert idle[0].read_frame() is None


def served_certificate(address):
    return ssl.get_server_certificate(tuple(Address.parse(address)))


def test_certificates_and_the_first_password_change_without_a_restart(tmp_path, monkeypatch):
    with Secured(tmp_path) as server, server.connect() as log:
        cert, key = server.secrets / "server.pem", server.secrets / "server.key"
        monkeypatch.setattr(certificates, "SERVER_DAYS", 3)
        init(server.secrets, renew=True, host=["plait.example"])
        wait_until(lambda: served_certificate(server.address) == cert.read_text())
        assert "expires in 3 day" in log.status().problems[0].message

        monkeypatch.setattr(certificates, "SERVER_DAYS", -0.5)
        good = cert.read_text()
        init(server.secrets, renew=True)
        wait_until(lambda: "certificate has expired" in log.status().problems[-1].message)
        assert served_certificate(server.address) == good
        (tmp_path / "second").mkdir()
        second = Server(tmp_path / "second", "--config", server.secrets / "plait.toml")
        assert "certificate has expired; `plait init --renew`" in refusal_of(second)

        expired = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        expired.load_cert_chain(cert, key)
        assert "certificate has expired" in refusal_by_client(expired, server.ca)

        init(server.secrets, new_password=True)
        with pytest.raises(Denied, match="new password"):
            wait_until(lambda: log.tail() < 0)
        server.connect().close()


def refusal_by_client(context, ca):
    async def main():
        async with await asyncio.start_server(lambda *_: None, "127.0.0.1", ssl=context) as listener:
            with pytest.raises(plait.Unavailable) as refusal:
                address = str(Address(*listener.sockets[0].getsockname()))
                await plait.aconnect(address, login=plait.Login(ca=ca), connect_timeout=2)
        return str(refusal.value)

    return asyncio.run(main())


def test_users_survive_a_kill_and_the_log_will_not_open_to_all_by_accident(tmp_path):
    with Secured(tmp_path) as server:
        user = server.new_user("write topic:t")
        server.kill()
        assert "this log has users" in refusal_of(Server(tmp_path))
        server.start()
        with server.connect(user) as log:
            log.append("t", "value")
        assert not any(PASSWORD.encode() in path.read_bytes() for path in server.data.iterdir())


def test_init_keeps_secrets_private_and_overwrites_nothing(shell):  # noqa: F811
    _, said = shell.run("init", "s", "--host", "a.example,10.0.0.1", "*.b.example")
    folder = shell.folder / "s"
    assert "a.example, 10.0.0.1, *.b.example, localhost" in said
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    assert re.search(rb'password = "(.*)"', files["client.toml"])[1].decode() not in said
    shared = {path.name for path in folder.iterdir() if stat.S_IMODE(path.stat().st_mode) != 0o600}
    assert shared == {"ca.pem", "server.pem"}
    assert "nothing was written" in shell.fails("init", "s")
    assert "without a port" in shell.fails("init", "t", "--host", "a:9092", status=2)
    assert files == {path.name: path.read_bytes() for path in folder.iterdir()}

    serve = ("serve", "--listen", "127.0.0.1:0")
    assert "both --tls-cert and --tls-key" in shell.fails(*serve, "--tls-cert", "s/server.pem", status=2)
    assert "key values mismatch" in shell.fails(*serve, "--tls-cert", "s/server.pem", "--tls-key", "s/ca.key")
    (folder / "server.key").chmod(0o644)
    assert "chmod o-r" in shell.fails(*serve, "--config", "s/plait.toml")
    (folder / "client.toml").chmod(0o644)
    assert "chmod o-r" in shell.fails("status", env={"PLAIT_LOGIN": "s/client.toml"})


def test_a_member_will_not_start_with_a_certificate_that_the_others_would_refuse(shell):  # noqa: F811
    init(shell.folder / "s")
    serve = ("serve", "--config", "s/plait.toml", "--etcd", "127.0.0.1:1", "--listen", "127.0.0.2:0")
    assert "not valid for '127.0.0.2'; `plait init --renew --host 127.0.0.2`" in shell.fails(*serve)


def test_no_command_takes_a_secret_that_everyone_can_read(shell):  # noqa: F811
    (file := shell.folder / "secret").write_text(PASSWORD)
    file.chmod(0o644)
    mirror = ("mirror", "127.0.0.1:1", "t", "--server", "127.0.0.1:1")
    for command in [
        (*mirror, "--sasl", "PLAIN", "--sasl-user", "u", "--sasl-password-file", file),
        (*mirror, "--tls-cert", file, "--tls-key", file),
        (
            "serve",
            "--listen",
            "127.0.0.1:0",
            "--etcd",
            "127.0.0.1:1",
            "--etcd-cert",
            file,
            "--etcd-key",
            file,
        ),
    ]:
        assert "chmod o-r" in shell.fails(*command, status=2 if command[0] == "serve" else 1)


def test_beyond_loopback_etcd_needs_tls():
    """Making the settings connects to nothing."""
    for far in ("etcd.invalid:2379", "127.0.0.1:1,http://127.0.0.1.invalid:2379"):
        with pytest.raises(
            plait.Invalid, match=r"refusing to reach etcd at http://.*invalid:2379 without TLS"
        ):
            Config(etcd=far).settings()
        assert Config(etcd=far, insecure=True).settings().cluster
    for safe in ("https://etcd.invalid:2379", "localhost:1,127.0.0.2:1,[::1]:1"):
        assert Config(etcd=safe).settings().cluster


def test_beyond_loopback_both_tls_and_login_are_needed(secured):
    tls = {"tls_cert": "server.pem", "tls_key": "server.key", "tls_ca": "ca.pem"}
    tls, login = (
        {k: str(secured.secrets / v) for k, v in tls.items()},
        str(secured.secrets / "first-user.json"),
    )
    for config in (Config(), Config(**tls), Config(first_user=login)):
        with pytest.raises(Denied, match="plait init"):
            check_exposure(Address("0.0.0.0", 0), config.settings().may_be_exposed)
    check_exposure(Address("0.0.0.0", 0), Config(**tls, first_user=login).settings().may_be_exposed)


@pytest.mark.parametrize("name", ["server.pem", "server.key"])
def test_a_file_that_was_copied_by_half_is_said_to_be(tmp_path, name):
    init(tmp_path)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:100])
    with pytest.raises(plait.Invalid, match="not in PEM, is cut short"):
        Config(tls_cert=str(tmp_path / "server.pem"), tls_key=str(tmp_path / "server.key")).settings()


def test_plait_user(secured, shell):  # noqa: F811
    shell.environment |= {
        "PLAIT_SERVER": secured.address,
        "PLAIT_LOGIN": str(secured.secrets / "client.toml"),
    }
    name = unique("cli")
    password = shell("user", "add", name).decode().strip()
    shell("user", "grant", name, "Read, write", f"topic:{name}*", "group:g")
    shell("user", "revoke", name, "read,write", "group:g")
    assert "is not an action" in shell.fails("user", "grant", name, "eat", "topic:t", status=2)
    [listed] = json.loads(
        shell("user", "list", "--json", env={"PLAIT_USER": name, "PLAIT_PASSWORD": password})
    )
    assert listed["grants"] == [f"read topic:{name}*", f"write topic:{name}*"]
    assert shell("user", "password", name, "--ask", input=b"\xef\xbb\xbftyped by hand\r\n") == b""
    secured.connect(name, "typed by hand").close()
    assert password not in secured.output()


def test_http_asks_for_the_same_login_and_grants(secured, admin):
    def get(path, user=None, password=PASSWORD, source="127.0.0.1"):
        token = base64.b64encode(f"{user}:{password}".encode()).decode()
        context = ssl.create_default_context(cafile=secured.ca)
        with closing(HTTPSConnection(address, source_address=(source, 0), context=context)) as connection:
            connection.request("GET", path, headers={"Authorization": f"Basic {token}"} if user else {})
            return connection.getresponse().status

    address = re.search(r"https://(127\.0\.0\.1:\d+)", secured.output())[1]
    watcher, other = secured.new_user("read cluster"), secured.new_user("read topic:*")
    assert [get("/healthz"), get("/readyz")] == [200, 200]
    assert [get("/metrics"), get("/metrics", other), get("/metrics", watcher)] == [401, 403, 200]
    guesses = [get("/metrics", watcher, "wrong", "127.0.0.3") for _ in range(MAX_FAILURES_OF_USER)]
    assert guesses == [401] * MAX_FAILURES_OF_USER
    assert [get("/metrics", watcher, source="127.0.0.3"), get("/metrics", watcher)] == [503, 200]
    admin.users.remove(watcher)
    assert get("/metrics", watcher) == 401
    with closing(HTTPConnection(address)) as plain:
        plain.request("GET", "/healthz")
        assert (reply := plain.getresponse()).status == 400 and b"use https://" in reply.read()


def test_a_failed_login_is_logged_with_its_user_but_never_an_unknown_name(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("plait.strangers"), "filters", [])  # others may have used its share
    init(tmp_path)
    state = SimpleNamespace(head=SimpleNamespace(cut=1), users={})
    admin = first_user.watch(str(tmp_path / "first-user.json"))

    async def fail():
        accounts = Accounts(SimpleNamespace(state=state), SystemRuntime(), admin)
        for name in ("admin", PASSWORD):
            accounts.count_failure("127.0.0.9", name)

    asyncio.run(fail())
    assert [(line.user, line.host) for line in caplog.records] == [
        ("admin", "127.0.0.9"),
        (None, "127.0.0.9"),
    ]
    assert "as admin" in caplog.text and PASSWORD not in caplog.text


def test_a_cluster_replicates_over_tls_and_every_server_knows_the_users(tmp_path, monkeypatch):
    init(secrets := tmp_path / "secrets")
    monkeypatch.setenv("PLAIT_LOGIN", str(secrets / "client.toml"))
    ca = secrets / "ca.pem"
    with Cluster(tmp_path, "--config", secrets / "plait.toml") as cluster:
        cluster.grow(3)
        with cluster.connect() as admin:
            admin.users.add("app", PASSWORD)
            admin.users.grant("app", "read,write", "topic:t")
            admin.users.grant("app", "write", "object:*")
            lines = [Line(server.address, ca, "app") for server in cluster.servers]
            with cluster.connect(login=plait.Login("app", PASSWORD, ca)) as log:
                fill(log, "t")
                log.counter("c").add(1)
                (victim := cluster.sequencer()).kill()
                fill(log, "t")
                assert log.counter("c").add(1) == 2 and len(list(log.read())) == 120
            admin.users.remove("app")
        for server, line in zip(cluster.servers, lines, strict=True):
            with line:
                assert server is victim or isinstance(line.ask(m.Tail()), Denied)

        address = cluster.running()[0].address
        with Line(address, ca, certificate=(secrets / "server.pem", secrets / "server.key")) as member:
            assert isinstance(member.ask(GetSnapshot()), tuple)
        init(tmp_path / "else")
        with (
            Line(
                address, ca, certificate=(tmp_path / "else/server.pem", tmp_path / "else/server.key")
            ) as fake,
            suppress(OSError),
        ):
            assert fake.ask(GetSnapshot()) is None
        monkeypatch.setattr(certificates, "MEMBER_UNIT", "Some other service")
        shutil.copytree(secrets, other := tmp_path / "same authority")
        init(other, renew=True)
        with Line(address, ca, certificate=(other / "server.pem", other / "server.key")) as outsider:
            assert isinstance(outsider.ask(GetSnapshot()), Denied)
