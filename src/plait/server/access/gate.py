"""What stands between a new connection and the fronts: TLS, login, and the limits on strangers."""

import asyncio
import logging
from collections import deque
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

from plait.errors import Denied, Invalid
from plait.log.log import Log
from plait.runtime.seams import Runtime
from plait.runtime.system import is_socket_path
from plait.runtime.tls import is_member
from plait.server.access.accounts import Accounts
from plait.server.access.permit import UNLIMITED
from plait.server.connection import Connection, stranger_logger
from plait.server.settings import Settings
from plait.wire import scram
from plait.wire.messages import Problem
from plait.wire.users import User

LOGIN_SECONDS = 10.0
MAX_STRANGERS = 1000  # connections that have not logged in; past this, the oldest gives way
MAX_LOGGED_A_MINUTE = 60  # of what strangers do
WARNING_DAYS = 30
PLAIN = "PLAIN"
NO_LOGIN = "this server has no login, so connect without a user; `plait init` sets one up"


@dataclass(slots=True)
class _Visit:
    deadline: asyncio.TimerHandle
    mechanism: str | None = None
    exchange: tuple[scram.ServerSide, User | None, scram.Verifier] | None = None


class Gate:
    def __init__(self, log: Log, runtime: Runtime, settings: Settings) -> None:
        if log.state.users and not (
            settings.first_user or settings.insecure or is_socket_path(settings.listen.host)
        ):
            raise Invalid("this log has users, so it needs --first-user; --insecure lets anyone do anything")
        self._tls = settings.tls
        self._now_ms = runtime.now_ms
        self._accounts = Accounts(log, runtime, settings.first_user) if settings.first_user else None
        self._strangers: dict[Connection, _Visit] = {}
        self._max_strangers = min(MAX_STRANGERS, max(settings.connections // 2, 1))
        self._is_open = not (self._tls or self._accounts)

    @property
    def accounts(self) -> Accounts:
        if self._accounts is None:
            raise Denied(NO_LOGIN)
        return self._accounts

    def problems(self) -> list[Problem]:
        if self._tls is None:
            return []
        days = (self._tls().expires_ms - self._now_ms()) / 86_400_000
        when = f"expires in {days:.0f} day(s)" if days > 0 else "has expired"
        found = [f"this server's certificate {when}; see `plait init --renew`"] if days < WARNING_DAYS else []
        if self._tls.failure:
            found.append(f"this server still uses its old certificate: {self._tls.failure}")
        return [Problem("connection", message) for message in found]

    def arrive(self, connection: Connection) -> None:
        connection.is_member = self._is_open or is_member(connection.certificate)
        connection.is_stranger = not connection.is_member and bool(
            self._accounts or self._lacks_tls(connection)
        )
        if not connection.is_stranger:
            connection.permit = lambda: UNLIMITED
            return
        connection.permit = partial(_object, self._objection(connection))
        if len(self._strangers) >= self._max_strangers:
            self._dismiss(next(iter(self._strangers)), "it has not logged in, and others are waiting to")
        reason = f"it did not log in within {LOGIN_SECONDS:.0f} s"
        deadline = asyncio.get_running_loop().call_later(LOGIN_SECONDS, self._dismiss, connection, reason)
        self._strangers[connection] = _Visit(deadline)

    def leave(self, connection: Connection) -> None:
        if visit := self._strangers.pop(connection, None):
            visit.deadline.cancel()

    def mechanisms(self, connection: Connection) -> list[str]:
        return [*scram.HASHES, PLAIN] if connection.is_encrypted else [*scram.HASHES]

    def choose(self, connection: Connection, mechanism: str) -> None:
        """SCRAM gives nothing away, so it may always go on to its first step, whose reply has a message."""
        if mechanism not in scram.HASHES and mechanism not in (offered := self.mechanisms(connection)):
            cause = "sends the password itself, so it needs TLS" if mechanism == PLAIN else "is not offered"
            raise Denied(f"{mechanism!r:.100} {cause}; use {' or '.join(offered)}")
        if visit := self._strangers.get(connection):
            visit.mechanism = visit.mechanism or mechanism

    async def step(self, connection: Connection, token: bytes) -> bytes:
        """The next step of its login. After a failure the caller must close it."""
        visit, host, accounts = self._visit(connection), connection.peer_host, self.accounts
        if visit.mechanism is None:
            raise Denied("a login begins with SaslHandshake")
        if visit.mechanism == PLAIN:
            self._admit(connection, await accounts.check_password(host, *_parse_plain(token)))
            return b""
        if visit.exchange is None:
            side = scram.ServerSide(visit.mechanism, token, accounts.random.randbytes(scram.RANDOM_BYTES))
            visit.exchange = (side, *accounts.verifier(host, side.user, visit.mechanism))
            return side.challenge(visit.exchange[2])
        side, user, verifier = visit.exchange
        accounts.check_attempts(host, side.user)
        if (welcome := side.welcome(verifier, token)) is None or user is None:
            accounts.count_failure(host, side.user)
            raise await accounts.refusal(side.user, user)
        self._admit(connection, user)
        return welcome

    def _visit(self, connection: Connection) -> _Visit:
        if self._lacks_tls(connection):
            raise Denied(self._objection(connection))
        if connection not in self._strangers:
            raise Denied("this connection has logged in already" if self._accounts else NO_LOGIN)
        return self._strangers[connection]

    def _admit(self, connection: Connection, user: User) -> None:
        self.leave(connection)
        connection.permit, connection.is_stranger = partial(self.accounts.permit_of, user), False

    def _dismiss(self, connection: Connection, reason: str) -> None:
        self.leave(connection)
        connection.abort(reason)

    def _objection(self, connection: Connection) -> str:
        if self._lacks_tls(connection):
            return "this server takes only TLS; set PLAIT_LOGIN, or in a Kafka client use SASL_SSL"
        return "this server needs a login; set PLAIT_LOGIN, or in a Kafka client use SASL"

    def _lacks_tls(self, connection: Connection) -> bool:
        return self._tls is not None and not connection.is_encrypted


def _object(reason: str) -> NoReturn:
    raise Denied(reason)


def _parse_plain(token: bytes) -> tuple[str, bytes]:
    parts = token.split(b"\0")
    if len(parts) != 3 or parts[0] not in (b"", parts[1]):
        raise Denied("the message of PLAIN is malformed, or asks to act as another user")
    return parts[1].decode(errors="replace"), parts[2]


_logged: deque[float] = deque(maxlen=MAX_LOGGED_A_MINUTE)


def _has_room(record: logging.LogRecord) -> bool:
    """So that a stranger cannot fill the disk with warnings."""
    if len(_logged) == MAX_LOGGED_A_MINUTE and 0 <= record.created - _logged[0] < 60:
        return False
    _logged.append(record.created)
    return True


stranger_logger.addFilter(_has_room)
