"""`KeyValues` on etcd 3.4 to 3.6, over gRPC."""

import asyncio
import os
import re
import ssl
from collections.abc import Mapping
from enum import Enum, auto
from pathlib import Path
from typing import Any

from plait.errors import Denied, Error, Invalid, TooLarge, Unavailable
from plait.runtime.etcd_settings import EtcdSettings

# grpc reads this as it loads. What it would print reaches the caller in our errors.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

import grpc
from aetcd.rpc import rpc_pb2, rpc_pb2_grpc

__all__ = ["Etcd", "EtcdSettings"]

_pb: Any = rpc_pb2  # its classes are made at run time

CALL_SECONDS = 1.0
SLOW_CALL_SECONDS = 4.0  # for the repeat of a read or login that timed out on a healthy member
DIAGNOSIS_SECONDS = 0.25  # how long a failed call waits to learn what is wrong
SETTLE_SECONDS = 3.0  # how long after a failure to stay put, so as not to flap back to a sick leader
REDIAL_SECONDS = 5.0
RELOGIN_SECONDS = 1.0  # from a refusal to the next login
MAX_RESPONSE_BYTES = 65 << 20

_OPTIONS = (
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.service_config_disable_resolution", 1),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_receive_message_length", MAX_RESPONSE_BYTES),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 250),
    ("grpc.min_reconnect_backoff_ms", 2000),  # despite its name, the time allowed for connecting
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    ("grpc.keepalive_time_ms", 10_000),  # etcd hangs up on pings less than 5 s apart
    ("grpc.keepalive_timeout_ms", 3000),  # also TCP_USER_TIMEOUT, which ends a black-holed connection
)
# With this, a member that knows no leader says so at once instead of waiting for one.
_NEEDS_LEADER = (("hasleader", "true"),)
_LOWEST_KEY = _NO_END = b"\0"
_TIMED_OUT = "no answer in time"
_MAY_BE_SLOW = ("Range", "Authenticate")

# etcd's status codes vary between releases. Its own client goes by the text too.
_NO_LOGIN = "user name is empty"
_NO_PERMISSION = "permission denied"  # without a token, etcd takes a certificate's name for the user
_LOGIN_MAY_HELP = re.compile(
    f"invalid auth token|revision (of auth store|in header) is old|{_NO_LOGIN}|{_NO_PERMISSION}"
)
_TOO_LARGE = re.compile("request is too large|too many operations|larger than max")
_BAD_CERTIFICATE = re.compile("certificate|hostname verification|unknown_ca", re.IGNORECASE)


class _Health(Enum):
    SILENT = auto()
    UNTRUSTED = auto()
    LEADERLESS = auto()
    SERVING = auto()


class _Member:
    """One endpoint, and what the latest probe found there."""

    def __init__(self, url: str, credentials: Any) -> None:
        self.url = url
        self.health = _Health.SILENT
        self.trouble = ""
        self.leads_term = 0
        self.cluster = 0  # the id of its etcd, if that has a leader
        self._credentials = credentials
        self._dial()

    def _dial(self) -> None:
        target = "dns:///" + self.url.partition("://")[2]
        if self._credentials is None:
            self.channel = grpc.aio.insecure_channel(target, _OPTIONS)
        else:
            self.channel = grpc.aio.secure_channel(target, self._credentials, _OPTIONS)
        stubs: Any = rpc_pb2_grpc
        self.calls = vars(stubs.KVStub(self.channel)) | {
            "Authenticate": stubs.AuthStub(self.channel).Authenticate,
            "Status": stubs.MaintenanceStub(self.channel).Status,
        }
        self._dialed_at = asyncio.get_running_loop().time()

    async def probe(self, metadata: Any) -> None:
        self.leads_term = 0
        try:
            status = await self.calls["Status"](_pb.StatusRequest(), timeout=CALL_SECONDS, metadata=metadata)
        except grpc.aio.AioRpcError as error:
            self.health, self.trouble, self.cluster = _Health.SILENT, _reason(error), 0
            if "no leader" in self.trouble:
                self.health = _Health.LEADERLESS
            elif self.trouble.startswith(("etcdserver:", "auth:")):
                self.health = _Health.SERVING  # 3.6 shows its status only to some users
            elif _BAD_CERTIFICATE.search(self.trouble):
                self.health = _Health.UNTRUSTED
            # No option caps grpc's backoff after a failed name lookup, but a new channel forgets it.
            stale = asyncio.get_running_loop().time() - self._dialed_at > REDIAL_SECONDS
            if stale and self.channel.get_state() == grpc.ChannelConnectivity.TRANSIENT_FAILURE:
                old = self.channel
                self._dial()
                await old.close(SLOW_CALL_SECONDS)
        else:
            self.health, self.trouble = _Health.SERVING, ""
            self.cluster = status.header.cluster_id if status.leader else 0
            self.leads_term = status.raftTerm if status.leader == status.header.member_id else 0


class Etcd:
    """Talks to one endpoint at a time: the leader if it is among them, and another after a failure.

    It connects at the first call, and from then on belongs to that event loop.
    """

    def __init__(self, settings: EtcdSettings) -> None:
        self._settings = settings
        self._credentials = _credentials(settings) if settings.tls else None
        self._members: list[_Member] = []  # the first is in use
        self._metadata: tuple[tuple[str, str], ...] = _NEEDS_LEADER
        self._login: asyncio.Task[None] | None = None
        self._must_log_in = bool(settings.user)
        self._may_log_in_at = 0.0
        self._was_let_in = False
        self._probes: dict[_Member, asyncio.Task[None]] = {}
        self._term = 0  # the Raft term whose leader was last looked for
        self._settled_at = 0.0
        self._slow_request: Any = None
        self._closed = False

    async def range(self, start: bytes, end: bytes | None, limit: int) -> list[tuple[bytes, bytes]]:
        start = start or _LOWEST_KEY
        if limit <= 0 or (end is not None and end <= start):
            return []  # etcd would take a zero limit, or a zero byte as the end, to mean no bound
        reply = await self._call("Range", _pb.RangeRequest(key=start, range_end=end or _NO_END, limit=limit))
        return [(item.key, item.value) for item in reply.kvs]

    async def swap(self, key: bytes, expected: bytes | None, puts: Mapping[bytes, bytes]) -> bool:
        request = _pb.TxnRequest()
        if expected is None:
            request.compare.add(key=key, target=_pb.Compare.VERSION, version=0)
        else:
            request.compare.add(key=key, target=_pb.Compare.VALUE, value=expected)
        for name, value in puts.items():
            put = request.success.add().request_put
            put.key, put.value = name, value
        return bool((await self._call("Txn", request)).succeeded)

    async def delete(self, start: bytes, end: bytes) -> None:
        start = start or _LOWEST_KEY
        if start < end:
            await self._call("DeleteRange", _pb.DeleteRangeRequest(key=start, range_end=end))

    async def compact(self) -> None:
        reply = await self._call("Range", _pb.RangeRequest(key=_LOWEST_KEY, count_only=True))
        await self._call("Compact", _pb.CompactionRequest(revision=reply.header.revision))

    async def close(self) -> None:
        self._closed = True
        tasks = [*self._probes.values(), *filter(None, [self._login])]
        for probe in self._probes.values():
            probe.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        members, self._members = self._members, []
        # Without a grace period, grpc would raise CancelledError in callers that nobody cancelled.
        await asyncio.gather(*(member.channel.close(SLOW_CALL_SECONDS + 1) for member in members))

    async def _call(self, method: str, request: Any, *, renewed: bool = False) -> Any:
        if self._must_log_in and method != "Authenticate":
            await self._share_login()
        if self._closed:
            raise Unavailable("the connection to etcd is closed", "consensus")
        if not self._members:
            self._members = [_Member(url, self._credentials) for url in self._settings.endpoints]
        self._check_one_cluster()
        member, metadata = self._members[0], self._metadata
        slow = self._slow_request is not None and self._slow_request == request
        if slow:
            self._slow_request = None
        try:
            seconds = SLOW_CALL_SECONDS if slow else CALL_SECONDS
            reply = await member.calls[method](request, timeout=seconds, metadata=metadata)
        except grpc.aio.AioRpcError as error:
            reason = _reason(error)
            if method == "Compact" and "has been compacted" in reason:
                return None
            if method == "Authenticate" and "authentication is not enabled" in reason:
                return _pb.AuthenticateResponse()
            if self._settings.user and not renewed and _LOGIN_MAY_HELP.search(reason):
                # Refused, not applied: the one case in which sending again is safe.
                self._must_log_in |= metadata is self._metadata
                return await self._call(method, request, renewed=True)
            failure = self._refusal(member, error) or await self._fail_over(member, reason)
            # Not for writes: one that a follower passed to a dead leader is never answered.
            if reason == _TIMED_OUT and member.health is _Health.SERVING and method in _MAY_BE_SLOW:
                self._slow_request = request
            if isinstance(failure, Denied) and self._was_let_in:
                self._may_log_in_at = asyncio.get_running_loop().time() + RELOGIN_SECONDS
                failure = Unavailable(str(failure), "consensus")
            raise failure from None
        self._was_let_in |= method != "Authenticate"
        if reply.header.raft_term != self._term and asyncio.get_running_loop().time() >= self._settled_at:
            self._term = reply.header.raft_term
            if len(self._members) > 1:
                self._probe_all()
        return reply

    def _check_one_cluster(self) -> None:
        """A swap is atomic only within one. The id may change with time, as when etcd is made anew."""
        clusters = {member.cluster: member.url for member in self._members if member.cluster}
        if len(clusters) > 1:
            self._probe_all()
            raise Unavailable(
                f"{' and '.join(sorted(clusters.values()))} belong to different etcd clusters;"
                " give the nodes of just one",
                "consensus",
            )

    async def _share_login(self) -> None:
        """All waiting calls share one login, since each costs etcd a bcrypt hash."""
        if self._login is None or self._login.done():
            self._login = asyncio.create_task(self._log_in())
            # Its waiters raise its error. If they were all cancelled, the next call will try again.
            self._login.add_done_callback(lambda task: task.cancelled() or task.exception())
        await asyncio.shield(self._login)

    async def _log_in(self) -> None:
        await asyncio.sleep(self._may_log_in_at - asyncio.get_running_loop().time())
        self._metadata = _NEEDS_LEADER  # etcd refuses even a login that comes with a stale token
        request = _pb.AuthenticateRequest(name=self._settings.user, password=self._settings.password)
        if token := (await self._call("Authenticate", request, renewed=True)).token:
            self._metadata = (*_NEEDS_LEADER, ("token", token))
        self._must_log_in = False

    def _refusal(self, member: _Member, error: Any) -> Error | None:
        """The error for an answer that every member would give."""
        reason, etcd, user = _reason(error), f"etcd at {member.url}", self._settings.user
        if "database space exceeded" in reason:
            return Unavailable(
                f"{etcd} is out of space: compact it or raise its --quota-backend-bytes, "
                "then run `etcdctl defrag` and `etcdctl alarm disarm`",
                "consensus",
            )
        if "authentication failed" in reason:
            return Denied(f"{etcd} refused the login of {user!r}: wrong user or password")
        if _NO_LOGIN in reason and not user:
            return Denied(f"{etcd} requires a login: give a user and a password")
        if _NO_PERMISSION in reason:
            return Denied(f"{etcd} denied permission to {user or 'this client'}: grant it etcd's root role")
        if _TOO_LARGE.search(reason):
            return TooLarge(f"a call to {etcd} is past a limit: {reason}")
        if "key is not provided" in reason:
            return Invalid("a key in etcd cannot be empty")
        return None

    async def _fail_over(self, failed: _Member, reason: str) -> Error:
        """Move to another endpoint, and find out what to tell the caller."""
        if self._closed:
            return Unavailable("the connection to etcd is closed", "consensus")
        self._term = 0
        self._settled_at = asyncio.get_running_loop().time() + SETTLE_SECONDS
        members = self._members
        if members[0] is failed:  # calls that fail together move on only once
            members.append(members.pop(0))
        self._probe_all()
        _, late = await asyncio.wait(self._probes.values(), timeout=DIAGNOSIS_SECONDS)
        for member, probe in self._probes.items():
            if probe in late:
                member.health, member.trouble = _Health.SILENT, _TIMED_OUT
        members.sort(key=lambda member: member.health is not _Health.SERVING)

        found = {member.health for member in members}
        each = ", ".join(sorted(f"{member.url} ({member.trouble or reason})" for member in members))
        serving = [member for member in members if member.health is _Health.SERVING]
        if reason == _TIMED_OUT and failed in serving and 2 * len(serving) <= len(members):
            # A member goes on naming its leader for an election timeout or two after the quorum is lost.
            return Unavailable(f"etcd seems to have no quorum: {each}", "consensus")
        if serving:
            moved = "" if members[0] is failed else f"; moving to {members[0].url}"
            return Unavailable(f"a call to etcd at {failed.url} failed ({reason}){moved}", "consensus")
        if _Health.LEADERLESS in found:
            return Unavailable(f"etcd has no quorum or leader: {each}", "consensus")
        if failed.health is _Health.UNTRUSTED:
            return Denied(f"a certificate was refused; check the CA, certificate and key for etcd: {each}")
        return Unavailable(f"no etcd endpoint is reachable: {each}", "consensus")

    def _probe_all(self) -> None:
        for member in [] if self._closed else self._members:
            if member not in self._probes or self._probes[member].done():
                self._probes[member] = asyncio.create_task(self._probe(member))

    async def _probe(self, member: _Member) -> None:
        await member.probe(self._metadata)
        if 0 < self._term <= member.leads_term:  # a deposed leader still claims an older term
            self._members.sort(key=lambda other: other is not member)


def _reason(error: Any) -> str:
    if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
        return _TIMED_OUT
    details: str = error.details() or error.code().name
    if "connection refused" in details.lower():
        return "connection refused"
    if "TSI_DATA_CORRUPTED" in details:  # in TLS 1.3 that refusal comes after the handshake, as an alert
        return "TLS alert: the client certificate is missing or not trusted"
    return re.sub(r"^failed to connect to all addresses; last error: \w+: (ipv\d:\S+ )?", "", details)


def _credentials(settings: EtcdSettings) -> Any:
    # grpc says nothing useful about a bad file, so let the ssl module judge them first.
    judge = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if settings.ca_file is not None:
            problem = f"{settings.ca_file} is not a CA certificate in PEM form"
            judge.load_verify_locations(settings.ca_file)
        if settings.cert_file is not None:
            problem = (
                f"{settings.cert_file} and {settings.key_file} are not a certificate and its "
                "unencrypted key in PEM form"
            )
            judge.load_cert_chain(settings.cert_file, settings.key_file, password=b"")
    except OSError as error:
        raise Invalid(f"cannot set up TLS to etcd: {problem}") from error
    files = (settings.ca_file, settings.key_file, settings.cert_file)
    return grpc.ssl_channel_credentials(*(path and Path(path).read_bytes() for path in files))
