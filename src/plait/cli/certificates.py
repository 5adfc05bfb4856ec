"""Makes a private certificate authority, and the certificate that the servers share."""

import ipaddress
import re
import secrets
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from plait.cli.failures import Misuse
from plait.runtime.tls import MEMBER_UNIT

AUTHORITY_DAYS = 3650
SERVER_DAYS = 730
EARLIER = timedelta(days=1)  # for machines whose clocks are behind
_HOST = re.compile(r"(\*\.)?([a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}")

Key = ec.EllipticCurvePrivateKey


def new_key() -> Key:
    return ec.generate_private_key(ec.SECP256R1())


def pem_of(thing: Key | x509.Certificate) -> bytes:
    pem = serialization.Encoding.PEM
    if isinstance(thing, x509.Certificate):
        return thing.public_bytes(pem)
    return thing.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def parse_key(pem: bytes) -> Key:
    if not isinstance(key := serialization.load_pem_private_key(pem, None), Key):
        raise ValueError("it is of another kind")
    return key


def parse_host(text: str) -> x509.GeneralName:
    host = text.strip().lower().removesuffix(".")
    try:
        return x509.IPAddress(ipaddress.ip_address(host.removeprefix("[").removesuffix("]")))
    except ValueError:
        if _HOST.fullmatch(host):
            return x509.DNSName(host)
    raise Misuse(f"--host: {text!r:.300} is not a host's name or address; give it without a port")


def hosts_of(certificate: x509.Certificate) -> list[x509.GeneralName]:
    return list(certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value)


def authority(key: Key) -> x509.Certificate:
    name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"Plait authority {secrets.token_hex(4)}")])
    return (
        _draft(name, name, key, key, AUTHORITY_DAYS)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(_usage(signs_certificates=True), critical=True)
        .sign(key, hashes.SHA256())
    )


def member(
    key: Key, hosts: Iterable[x509.GeneralName], signer: x509.Certificate, signer_key: Key
) -> x509.Certificate:
    name = x509.Name([x509.NameAttribute(NameOID.ORGANIZATIONAL_UNIT_NAME, MEMBER_UNIT)])
    both_ends = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
    return (
        _draft(name, signer.subject, key, signer_key, SERVER_DAYS)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(_usage(signs_certificates=False), critical=True)
        .add_extension(x509.ExtendedKeyUsage(both_ends), critical=False)
        .add_extension(x509.SubjectAlternativeName(dict.fromkeys(hosts)), critical=False)
        .sign(signer_key, hashes.SHA256())
    )


def _draft(
    subject: x509.Name, issuer: x509.Name, key: Key, signer_key: Key, days: int
) -> x509.CertificateBuilder:
    now, public = datetime.now(UTC), key.public_key()
    return (
        x509.CertificateBuilder(issuer, subject, public, x509.random_serial_number())
        .not_valid_before(now - EARLIER)
        .not_valid_after(now + timedelta(days))
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(public), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(signer_key.public_key()), False)
    )


def _usage(*, signs_certificates: bool) -> x509.KeyUsage:
    return x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=signs_certificates,
        crl_sign=signs_certificates,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
