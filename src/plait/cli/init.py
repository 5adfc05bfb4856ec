"""`plait init`."""

import os
import secrets
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, TypeVar

from cryptography import x509
from cyclopts import Parameter

from plait.cli import certificates
from plait.cli.failures import Misuse
from plait.cli.options import Flag, misuse_if_invalid
from plait.cli.output import say
from plait.client import users
from plait.errors import Conflict, Invalid
from plait.runtime.paths import expanded
from plait.runtime.secret_files import write_whole
from plait.server.access import first_user
from plait.wire.scram import verifiers_of
from plait.wire.users import check_user_name

CA, CA_KEY, CERT, KEY = "ca.pem", "ca.key", "server.pem", "server.key"
FIRST_USER, SERVER_SETTINGS, CLIENT_LOGIN = "first-user.json", "plait.toml", "client.toml"
LOOPBACK = ("localhost", "127.0.0.1", "::1")

_SETTINGS = f'tls_cert = "{CERT}"\ntls_key = "{KEY}"\ntls_ca = "{CA}"\nfirst_user = "{FIRST_USER}"\n'

T = TypeVar("T")


def init(
    folder: Path = Path("plait-secrets"),
    /,
    *,
    host: Annotated[list[str] | None, Parameter(metavar="NAME[,...]", consume_multiple=True)] = None,
    user: Annotated[str | None, Parameter(metavar="NAME")] = None,
    renew: Flag = False,
    new_password: Flag = False,
) -> None:
    """Make certificates and a first user, for one server or a cluster.

    Args:
        folder: Where to put them.
        host: Each name or address at which a server is reached, besides loopback. It may begin with *.
        user: The first user's name; admin by default. It may do everything.
        renew: Replace the servers' certificate with a new one, for the same hosts and any that are given.
        new_password: Give the first user a new password.
    """
    folder = expanded(folder)
    hosts = [certificates.parse_host(name) for names in host or () for name in names.split(",")]
    if not (renew or new_password):
        _create(folder, hosts, "admin" if user is None else user)
        return
    if user is not None or (hosts and not renew):
        raise Misuse("--user is only for a new folder, and --host for that or --renew")
    if renew:
        _renew(folder, hosts)
    if new_password:
        _write_first_user(folder, first_user.watch(str(folder / FIRST_USER))().name)
        say(f"the new password is in {folder / CLIENT_LOGIN}; give each server the new {FIRST_USER}")


def _create(folder: Path, hosts: list[x509.GeneralName], user: str) -> None:
    with misuse_if_invalid():
        check_user_name(user)
    for name in (CA, CA_KEY, CERT, KEY, FIRST_USER, SERVER_SETTINGS, CLIENT_LOGIN):
        if os.path.lexists(folder / name):
            raise Conflict(f"{folder / name} exists, so nothing was written; see --renew and --new-password")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    signer_key, key = certificates.new_key(), certificates.new_key()
    signer = certificates.authority(signer_key)
    hosts = [*hosts, *map(certificates.parse_host, LOOPBACK)]
    write_whole(folder / CA_KEY, certificates.pem_of(signer_key))
    write_whole(folder / CA, certificates.pem_of(signer), private=False)
    write_whole(folder / KEY, certificates.pem_of(key))
    _write_certificate(folder, certificates.member(key, hosts, signer, signer_key))
    _write_first_user(folder, user)
    write_whole(folder / SERVER_SETTINGS, _SETTINGS.encode())
    say(f"made user {user}, whose password is in {folder / CLIENT_LOGIN}")
    say(f"start a server:  plait serve --config {shlex.quote(str(folder / SERVER_SETTINGS))}")
    say(f"then log in:     export PLAIT_LOGIN={shlex.quote(str((folder / CLIENT_LOGIN).absolute()))}")


def _renew(folder: Path, hosts: list[x509.GeneralName]) -> None:
    """The key stays, so that only one file changes and no server can load half of a pair."""
    old, signer = (_load(folder / name, x509.load_pem_x509_certificate) for name in (CERT, CA))
    key, signer_key = (_load(folder / name, certificates.parse_key) for name in (KEY, CA_KEY))
    if signer.public_key() != signer_key.public_key():
        raise Invalid(f"{folder / CA_KEY} is not the key of the first authority in {folder / CA}")
    hosts = [*certificates.hosts_of(old), *hosts]
    _write_certificate(folder, certificates.member(key, hosts, signer, signer_key))
    say(f"give each server the new {folder / CERT}; it needs no restart")


def _write_certificate(folder: Path, certificate: x509.Certificate) -> None:
    write_whole(folder / CERT, certificates.pem_of(certificate), private=False)
    hosts = ", ".join(str(host.value) for host in certificates.hosts_of(certificate))
    say(f"made a certificate for {hosts}, good until {certificate.not_valid_after_utc:%Y-%m-%d}")


def _write_first_user(folder: Path, user: str) -> None:
    password = users.new_password()
    write_whole(folder / CLIENT_LOGIN, f'user = "{user}"\npassword = "{password}"\nca = "{CA}"\n'.encode())
    write_whole(folder / FIRST_USER, first_user.encode(user, verifiers_of(password, secrets.token_bytes)))


def _load(path: Path, parse: Callable[[bytes], T]) -> T:
    try:
        return parse(path.read_bytes())
    except (ValueError, TypeError):
        raise Invalid(f"{path} is not as `plait init` made it") from None
