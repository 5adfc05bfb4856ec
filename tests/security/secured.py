"""Servers with TLS and login, and raw connections to them."""

import secrets
import socket
import ssl
from contextlib import suppress

import plait
from plait.cli.init import init
from plait.runtime.system import SystemRuntime
from plait.transport.login import Credentials
from plait.wire import native
from plait.wire.address import Address
from tests.clients.raw import RawClient
from tests.clients.samples import build
from tests.servers import Server

PASSWORD = "correct hörse,=battery"


def unique(stem):
    return f"{stem}-{secrets.token_hex(4)}"


class Secured(Server):
    def __init__(self, folder, *arguments):
        self.secrets = folder / "secrets"
        self.ca = self.secrets / "ca.pem"
        init(self.secrets)
        super().__init__(folder, "--config", self.secrets / "plait.toml", *arguments)

    def connect(self, user=None, password=PASSWORD, **options):
        """As the first user, by default."""
        login = plait.Login(user, password, self.ca) if user else self.secrets / "client.toml"
        return plait.connect(self.address, login=login, **options)

    def new_user(self, *grants):
        name = unique("user")
        with self.connect() as log:
            log.users.add(name, PASSWORD)
            for grant in grants:
                log.users.grant(name, *grant.split())
        return name


class Line(RawClient):
    """A connection over TLS that speaks both protocols. `source` is where on loopback it comes from."""

    def __init__(self, address, ca, user=None, *, source="127.0.0.1", certificate=()):
        context = ssl.create_default_context(cafile=ca)
        if certificate:
            context.load_cert_chain(*certificate)
        plain = socket.create_connection(Address.parse(address), 30, (source, 0))
        self.socket = context.wrap_socket(plain, server_hostname="localhost")
        self._file = self.socket.makefile("rb")
        self._correlation, self._unanswered = 0, []
        if user:
            self.log_in(user, PASSWORD)

    def log_in(self, user, password, exchange=None):
        steps, reply = Credentials(user, password).steps(Address("", 0), SystemRuntime()), None
        with suppress(StopIteration):
            while True:
                reply = (exchange or self.ask)(steps.send(reply))

    def ask(self, request):
        """The reply to one of Plait's own calls, or its refusal, or None if the server hangs up."""
        self.socket.sendall(native.encode_request(0, request))
        frame = self.read_frame()
        return frame and native.decode_reply(request, memoryview(frame))

    def plain(self, user, password):
        assert not self.call(build("SaslHandshake", 1, mechanism="PLAIN")).error_code
        return self.call(build("SaslAuthenticate", 1, auth_bytes=f"\0{user}\0{password}".encode()))
