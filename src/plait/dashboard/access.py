"""The one way from an HTTP request to the log: an ordinary client, with no more rights than its sender."""

import asyncio
import hmac
import secrets
from base64 import b64decode
from http import HTTPStatus
from ipaddress import ip_address

from plait.client.aio import AsyncLog
from plait.client.session import Options
from plait.dashboard.messages import Refusal, Request
from plait.errors import Denied
from plait.log.log import Log
from plait.runtime.system import SystemRuntime
from plait.server.access.accounts import Accounts
from plait.server.settings import Settings
from plait.transport.login import Credentials
from plait.wire.address import Address
from plait.wire.users import User

# Longer than a status waits for etcd and then for a silent server, and well within a scrape's usual 10 s.
TIMEOUT_SECONDS = 4.0
MAX_CLIENTS = 16  # of the users who were here last

_CHALLENGE = ("WWW-Authenticate", 'Basic realm="Plait", charset="UTF-8"')


class Access:
    """`server` is where this process serves clients, on `loop`."""

    def __init__(
        self, server: Address, settings: Settings, log: Log, loop: asyncio.AbstractEventLoop
    ) -> None:
        self._address = (
            settings.advertise if settings.advertise and settings.cluster and settings.tls else server
        )
        self.server = str(self._address)
        self._loop = loop
        self._encrypted = (tls := settings.tls) is not None
        self._runtime = SystemRuntime((lambda: tls().visiting) if tls else None)
        self._accounts = settings.first_user and Accounts(log, self._runtime, settings.first_user)
        self._anonymous = self._connect(Credentials())
        self._pepper = secrets.token_bytes()
        self._clients: dict[bytes, tuple[User, AsyncLog]] = {}  # by a digest of the login, the latest last

    async def client_for(self, request: Request) -> AsyncLog:
        """The client that acts for the request's sender. It may raise a Refusal. Callers do not close it."""
        if self._accounts is None:
            return self._anonymous
        if not (self._encrypted or ip_address(request.peer_host).is_loopback):
            raise Refusal(HTTPStatus.FORBIDDEN, "a password needs TLS, and this server has no certificate")
        name, password = _parse_login(request.headers.get("authorization", ""))
        key = hmac.digest(self._pepper, f"{name}:{password}".encode(), "sha256")
        try:
            user = await self._identify(self._accounts, request.peer_host, name, password, key)
        except Denied as refusal:
            raise Refusal(HTTPStatus.UNAUTHORIZED, str(refusal), _CHALLENGE) from None
        known = self._clients.pop(key, None)
        self._clients[key] = (
            user,
            (client := known[1] if known else self._connect(Credentials(name, password))),
        )
        if len(self._clients) > MAX_CLIENTS:
            await self._clients.pop(next(iter(self._clients)))[1].close()
        return client

    async def close(self) -> None:
        for client in (self._anonymous, *(client for _, client in self._clients.values())):
            await client.close()

    async def _identify(self, accounts: Accounts, host: str, name: str, password: str, key: bytes) -> User:
        """Passwords are checked here, so that wrong ones count against the sender's host, not this one."""
        if known := self._clients.get(key):
            accounts.check_attempts(host, name)  # or else this would tell a guesser that has been cut off
            if (user := accounts.find(name)) and user.verifiers == known[0].verifiers:
                return user
            await self._clients.pop(key)[1].close()
        checking = accounts.check_password(host, name, password.encode())
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(checking, self._loop))

    def _connect(self, credentials: Credentials) -> AsyncLog:
        return AsyncLog(Options(self._runtime, [self._address], TIMEOUT_SECONDS, credentials=credentials))


def _parse_login(header: str) -> tuple[str, str]:
    scheme, _, token = header.partition(" ")
    try:
        name, password = b64decode(token if scheme.lower() == "basic" else "").decode().split(":", 1)
    except ValueError:
        raise Refusal(HTTPStatus.UNAUTHORIZED, "log in as one of Plait's users", _CHALLENGE) from None
    return name, password
