"""Certificates, and the TLS contexts that are made of them."""

import ssl
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from plait.errors import Invalid
from plait.runtime.seams import reason_of
from plait.runtime.secret_files import Reloaded, read_secret

# Only a certificate with this organizational unit, and from the cluster's authority, is a member's.
MEMBER_UNIT = "Plait servers"
_HANDSHAKE_ROUNDS = 3


@dataclass(frozen=True, slots=True)
class Contexts:
    accepting: ssl.SSLContext
    browsers: ssl.SSLContext  # it never asks for a certificate, which a browser would offer to pick
    dialing: ssl.SSLContext
    visiting: ssl.SSLContext  # for this server's own calls on behalf of a user: it shows no certificate
    expires_ms: int


def server_contexts(
    cert: str, key: str, ca: str | None, member_host: str | None = None
) -> Reloaded[Contexts]:
    """A cluster's member, reached at `member_host`, shows the others its certificate and asks for theirs."""
    return Reloaded((cert, key, ca), partial(_load, cert, key, ca, member_host))


def client_context(ca: str | None) -> ssl.SSLContext:
    """Without a `ca`, the public authorities are trusted."""
    try:
        return ssl.create_default_context(cafile=ca)
    except OSError as error:
        raise Invalid(f"cannot use {ca} as the certificate authority: {reason_of(error)}") from None


def is_member(certificate: Any) -> bool:
    """The certificate has been verified, and is as `getpeercert` gives it."""
    subject = certificate.get("subject", ()) if certificate else ()
    return any(("organizationalUnitName", MEMBER_UNIT) in part for part in subject)


def _load(cert: str, key: str, ca: str | None, member_host: str | None) -> Contexts:
    member = member_host is not None
    read_secret(key, "the certificate's key")
    accepting, browsers, dialing = _server_context(), _server_context(), client_context(ca)
    try:
        for context in (accepting, browsers, dialing) if member else (accepting, browsers):
            context.load_cert_chain(cert, key, password="")  # or else OpenSSL would ask at the terminal
        if member:
            accepting.verify_mode = ssl.CERT_OPTIONAL
            accepting.load_verify_locations(ca)
    except OSError as error:
        is_unparsed = isinstance(error, ssl.SSLError) and not error.reason  # OpenSSL says only "PEM lib"
        cause = "one is not in PEM, is cut short, or has a passphrase" if is_unparsed else reason_of(error)
        raise Invalid(f"cannot use {cert} and {key} as a certificate and its key: {cause}") from None
    try:
        certificate = _shake_hands(accepting, dialing, member_host)
    except (ssl.SSLError, ValueError) as error:
        renew = f"--renew --host {member_host}" if member else "--renew"
        advice = (
            f"`plait init {renew}` makes a new one" if ca else "if its authority is private, give --tls-ca"
        )
        raise Invalid(f"cannot use {cert}: {reason_of(error)}; {advice}") from None
    if member and not is_member(certificate):
        raise Invalid(f"the certificate in {cert} is not a cluster member's, which has OU={MEMBER_UNIT}")
    visiting = client_context(ca)
    visiting.check_hostname = member  # a single one calls only itself, by an address that may not be listed
    return Contexts(
        accepting, browsers, dialing, visiting, int(ssl.cert_time_to_seconds(certificate["notAfter"]) * 1000)
    )


def _server_context() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.num_tickets = 0  # a resumed session would outlive its certificate
    context.options |= ssl.OP_NO_TICKET
    return context


def _shake_hands(accepting: ssl.SSLContext, dialing: ssl.SSLContext, host: str | None) -> Any:
    """A handshake in memory finds whatever a peer would object to."""
    there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
    dialing.check_hostname = host is not None
    client = dialing.wrap_bio(back, there, server_hostname=host)
    server = accepting.wrap_bio(there, back, server_side=True)
    dialing.check_hostname = True
    for side in (client, server) * _HANDSHAKE_ROUNDS:
        with suppress(ssl.SSLWantReadError):
            side.do_handshake()
    return client.getpeercert()
