"""The etcd client against real etcd processes."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from urllib.parse import urlsplit

import grpc
import pytest
import trustme
import uvloop
from aetcd import rpc

from plait.errors import Denied, Invalid, TooLarge, Unavailable
from plait.runtime.etcd import Etcd
from plait.runtime.etcd_settings import EtcdSettings
from plait.runtime.local_etcd import LocalEtcd
from tests.cluster.test_consensus import PASSWORD, add_root
from tests.keyvalues_contract import KeyValuesContract, everything
from tests.servers import require_program, wait_until

QUICK = ["--heartbeat-interval=30", "--election-timeout=300", "--bcrypt-cost=4"]


def local_etcd(folder, *arguments, nodes=1):
    require_program("etcd")
    return LocalEtcd(folder, nodes, [*QUICK, *arguments])


def play(scenario, endpoints, **settings):
    async def main():
        store = Etcd(EtcdSettings(endpoints, **settings))
        try:
            return await scenario(store)
        finally:
            await store.close()

    return uvloop.run(main())


async def eventually(call):
    async with asyncio.timeout(30):
        while True:
            try:
                return await call()
            except Unavailable:
                await asyncio.sleep(0.02)


async def read(store):
    return await eventually(lambda: everything(store))


async def fails_with(text, call):
    async with asyncio.timeout(30):
        while True:
            try:
                await call()
            except Unavailable as error:
                assert error.layer == "consensus"
                if text in str(error):
                    return str(error)
            await asyncio.sleep(0.02)


async def leader_of(etcd):
    async with asyncio.timeout(30):
        while True:
            for node, url in enumerate(etcd.urls):
                found = await status(url)
                if found.leader == found.header.member_id:
                    return node
            await asyncio.sleep(0.02)


def channel_to(url):
    return rpc.insecure_channel(urlsplit(url).netloc, [("grpc.enable_http_proxy", 0)])


async def status(url):
    async with channel_to(url) as channel:
        return await rpc.MaintenanceStub(channel).Status(rpc.StatusRequest(), timeout=30, wait_for_ready=True)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with local_etcd(tmp_path_factory.mktemp("etcd")) as etcd:
        yield etcd


@pytest.fixture
def run(shared):
    play(lambda store: eventually(lambda: store.delete(b"", b"\xff\xff")), shared.urls)
    return lambda scenario: play(scenario, shared.urls)


@pytest.fixture
def idle_port():
    """A port of ours on which nothing listens yet."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held


def url_of(held):
    return f"http://127.0.0.1:{held.getsockname()[1]}"


def test_endpoints_of_different_clusters_are_refused_until_one_is_gone(shared, tmp_path):
    async def scenario(store):
        await fails_with("belong to different etcd clusters", lambda: everything(store))
        other.close()
        await read(store)

    with local_etcd(tmp_path) as other:
        play(scenario, shared.urls + other.urls)


class TestEtcd(KeyValuesContract):
    pass


def test_large_responses_arrive_and_large_requests_are_refused(run):
    async def scenario(store):
        value = bytes(1 << 20)
        for n in range(12):  # grpc's own limit is 4 MB
            await eventually(lambda n=n: store.swap(b"k", None, {bytes([1, n]): value}))
        assert [found for _, found in await read(store)] == [value] * 12
        for puts in [{b"k": value * 3}, {b"k": bytes(1_700_000)}, {b"%d" % n: b"" for n in range(200)}]:
            with pytest.raises(TooLarge):
                await store.swap(b"k", None, puts)

    run(scenario)


def test_proxy_variables_are_ignored(run, monkeypatch, idle_port):
    for name in ("grpc_proxy", "https_proxy", "http_proxy"):
        monkeypatch.setenv(name, url_of(idle_port))
    for name in ("no_grpc_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    assert run(read) == []


def test_closing_cancels_no_caller(run):
    async def scenario(store):
        calls = asyncio.gather(*(everything(store) for _ in range(10)), return_exceptions=True)
        await asyncio.sleep(0)
        await store.close()
        assert all(result == [] or isinstance(result, Unavailable) for result in await calls)
        with pytest.raises(Unavailable, match="closed"):
            await everything(store)

    run(scenario)


@pytest.mark.parametrize("black_hole", [False, True])
def test_a_bad_endpoint_is_named_and_passed_over(shared, run, idle_port, black_hole):
    if black_hole:
        idle_port.listen()
    with pytest.raises(Unavailable, match=f"no etcd endpoint is reachable: {url_of(idle_port)}"):
        play(everything, [url_of(idle_port)])
    assert play(read, [url_of(idle_port), *shared.urls]) == []


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
def test_calls_follow_the_leader_and_outlive_it(tmp_path, fault):
    async def scenario(store):
        await eventually(lambda: store.swap(b"k", None, {b"k": b"1"}))
        async with asyncio.timeout(30):
            while store._members[0].url != etcd.urls[leader := await leader_of(etcd)]:
                await read(store)
        os.kill(etcd.pid(leader), fault)
        await eventually(lambda: store.swap(b"k", b"1", {b"k": b"2"}))
        assert await read(store) == [(b"k", b"2")]

    with local_etcd(tmp_path, nodes=3) as etcd:
        play(scenario, etcd.urls)


def test_no_quorum_is_named_while_the_last_node_still_believes_in_a_leader(tmp_path, monkeypatch):
    async def scenario(store):
        await eventually(lambda: store.swap(b"k", None, {b"k": b"1"}))
        etcd.kill(0)
        etcd.kill(1)
        monkeypatch.setattr("plait.runtime.etcd.CALL_SECONDS", 0.3)  # far less than the election timeout
        message = await fails_with("seems to have no quorum", lambda: store.swap(b"k", b"1", {b"k": b"2"}))
        assert all(url in message for url in etcd.urls)

    with local_etcd(tmp_path, "--election-timeout=4000", nodes=3) as etcd:
        play(scenario, etcd.urls)


def test_no_quorum_is_told_from_no_endpoint_and_both_heal(tmp_path, capfd):
    async def scenario(store):
        await eventually(lambda: store.swap(b"k", None, {b"k": b"1"}))
        etcd.kill(0)
        etcd.kill(1)
        message = await fails_with("etcd has no quorum or leader", lambda: everything(store))
        assert all(url in message for url in etcd.urls)
        etcd.kill(2)
        await fails_with("no etcd endpoint is reachable", lambda: everything(store))
        etcd.start(0)
        etcd.start(1)
        assert await read(store) == [(b"k", b"1")]

    with local_etcd(tmp_path, nodes=3) as etcd:
        play(scenario, etcd.urls)
    assert capfd.readouterr().err == ""


def test_compaction_keeps_etcd_within_a_quota_that_history_would_break(tmp_path):
    async def scenario(store):
        def rewrite():
            return store.swap(b"absent", None, {b"k": bytes(100_000)})

        for _ in range(24):  # three times the quota
            for _ in range(5):
                await eventually(rewrite)
            await eventually(store.compact)
            async with asyncio.timeout(30):  # etcd frees pages in the background, as it commits
                while (await status(etcd.urls[0])).dbSizeInUse > 1_000_000:
                    await eventually(lambda: store.swap(b"absent", None, {b"nudge": b""}))
        assert (await status(etcd.urls[0])).dbSize < 4_000_000
        await fails_with("is out of space", rewrite)
        assert await read(store)

    with local_etcd(tmp_path, "--quota-backend-bytes=4000000", "--backend-batch-interval=10ms") as etcd:
        play(scenario, etcd.urls)


def issue(authority, folder, name):
    certificate = authority.issue_cert("127.0.0.1")
    files = {"cert_file": folder / f"{name}.pem", "key_file": folder / f"{name}.key"}
    certificate.cert_chain_pems[0].write_to_path(files["cert_file"])
    certificate.private_key_pem.write_to_path(files["key_file"])
    return files


def test_tls_with_a_private_authority_and_client_certificates(tmp_path):
    ours, theirs = trustme.CA(), trustme.CA()
    ours.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    theirs.cert_pem.write_to_path(other_ca := tmp_path / "other-ca.pem")
    server, client = issue(ours, tmp_path, "server"), issue(ours, tmp_path, "client")
    stranger = issue(theirs, tmp_path, "stranger")
    arguments = [f"--cert-file={server['cert_file']}", f"--key-file={server['key_file']}"]

    with local_etcd(tmp_path, *arguments, f"--trusted-ca-file={ca}", "--client-cert-auth") as etcd:
        assert play(read, etcd.urls, ca_file=ca, **client) == []
        for wrong in [{"ca_file": other_ca, **client}, {"ca_file": ca, **stranger}, {"ca_file": ca}]:
            with pytest.raises(Denied, match=f"certificate.*{etcd.urls[0]}"):
                play(read, etcd.urls, **wrong)

    with pytest.raises(Invalid, match="not a CA certificate"):
        Etcd(EtcdSettings(etcd.urls, ca_file=client["key_file"]))
    with pytest.raises(Invalid, match="not a certificate and its"):
        Etcd(EtcdSettings(etcd.urls, cert_file=client["cert_file"], key_file=stranger["key_file"]))


def test_login_is_made_when_needed_renewed_and_refused(tmp_path):
    async def scenario(store):
        assert await read(store) == []  # etcd asks for no login yet
        async with channel_to(etcd.urls[0]) as channel:
            auth = rpc.AuthStub(channel)
            for name in ("root", "guest"):
                await auth.UserAdd(rpc.AuthUserAddRequest(name=name, password=PASSWORD))
            await auth.RoleAdd(rpc.AuthRoleAddRequest(name="root"))
            await auth.UserGrantRole(rpc.AuthUserGrantRoleRequest(user="root", role="root"))
            await auth.AuthEnable(rpc.AuthEnableRequest())
            await eventually(lambda: store.swap(b"k", None, {b"k": b"1"}))
            # Setting a password revokes the user's tokens, as their expiry would.
            login = await auth.Authenticate(rpc.AuthenticateRequest(name="root", password=PASSWORD))
            change = rpc.AuthUserChangePasswordRequest(name="root", password=PASSWORD)
            await auth.UserChangePassword(change, metadata=[("token", login.token)])
        assert await asyncio.gather(*(read(store) for _ in range(5))) == [[(b"k", b"1")]] * 5
        await eventually(store.compact)

    with local_etcd(tmp_path) as etcd:
        play(scenario, etcd.urls, user="root", password=PASSWORD)
        for login, text in [
            ({"user": "root", "password": "wrong horse"}, "wrong user or password"),
            ({"user": "guest", "password": PASSWORD}, "denied permission"),
            ({}, "requires a login"),
        ]:
            with pytest.raises(Denied, match=f"{etcd.urls[0]}.*{text}") as caught:
                play(read, etcd.urls, **login)
            assert "horse" not in str(caught.value)


def test_a_client_with_a_named_certificate_logs_in_once_etcd_wants_that(tmp_path):
    async def scenario(store):
        assert await read(store) == []
        credentials = grpc.ssl_channel_credentials(ca.read_bytes(), pem.read_bytes(), pem.read_bytes())
        target = urlsplit(etcd.urls[0]).netloc
        with grpc.secure_channel(target, credentials, [("grpc.enable_http_proxy", 0)]) as channel:
            add_root(rpc.AuthStub(channel))
        assert (
            await everything(store) == []
        )  # without a token, etcd takes the certificate's name for the user

    authority, ca, pem = trustme.CA(), tmp_path / "ca.pem", tmp_path / "certificate-and-key.pem"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1", common_name="x").private_key_and_cert_chain_pem.write_to_path(pem)
    secured = [f"--cert-file={pem}", f"--key-file={pem}", f"--trusted-ca-file={ca}", "--client-cert-auth"]
    with local_etcd(tmp_path, *secured) as etcd:
        play(scenario, etcd.urls, ca_file=ca, cert_file=pem, key_file=pem, user="root", password=PASSWORD)


def test_settings_take_urls_and_bare_addresses():
    settings = EtcdSettings(["a:1, http://b:2/", "[::1]:3", "a:1"], user="u", password=PASSWORD)
    assert settings.endpoints == ("http://a:1", "http://b:2", "http://[::1]:3")
    assert PASSWORD not in repr(settings)
    assert EtcdSettings("a:1", ca_file=__file__).endpoints == ("https://a:1",)


@pytest.mark.parametrize(
    ("endpoints", "settings", "text"),
    [
        ([], {}, "at least one"),
        *((bad, {}, "not an etcd endpoint") for bad in ["a", "a:0", "a:65536", "ftp://a:1", "http://a:1/v3"]),
        ("http://u:horse@a:1", {}, "cannot hold a login"),
        ("http://a:1,https://b:1", {}, "use https"),
        ("http://a:1", {"ca_file": __file__}, "use https"),
        ("a:1", {"cert_file": __file__}, "its key file"),
        ("a:1", {"ca_file": __file__ + ".missing"}, "cannot read the CA"),
        ("a:1", {"password": PASSWORD}, "both a user and a password"),
    ],
)
def test_bad_settings_are_explained(endpoints, settings, text):
    with pytest.raises(Invalid, match=text) as caught:
        EtcdSettings(endpoints, **settings)
    assert "horse" not in str(caught.value)


def test_settings_do_not_import_grpc():
    code = "import sys, plait.runtime.etcd_settings; assert 'grpc' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_local_etcd_keeps_its_data_until_wiped(tmp_path):
    with local_etcd(tmp_path) as etcd:
        play(lambda store: eventually(lambda: store.swap(b"k", None, {b"k": b"1"})), etcd.urls)
    with local_etcd(tmp_path):
        assert play(read, etcd.urls) == [(b"k", b"1")]
    with etcd:
        etcd.wipe()
        assert play(read, etcd.urls) == []


def test_a_local_etcd_ends_with_a_killed_parent(tmp_path):
    require_program("etcd")
    code = (
        "import os, sys; from plait.runtime.local_etcd import LocalEtcd\n"
        "with LocalEtcd(sys.argv[1], 1, sys.argv[2:]) as etcd:\n"
        "    print(etcd.pid(0), flush=True); os.kill(os.getpid(), 9)"
    )
    pid = int(subprocess.run([sys.executable, "-c", code, tmp_path, *QUICK], stdout=subprocess.PIPE).stdout)

    def ended():
        state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
        return state.strip()[:1] in ("", "Z")

    wait_until(ended)


def test_a_local_etcd_says_why_it_cannot_start(tmp_path, monkeypatch):
    with pytest.raises(Unavailable, match="etcd did not start"), local_etcd(tmp_path, "--no-such-flag"):
        pass
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(Invalid, match="apt install etcd-server"):
        LocalEtcd(tmp_path)
