"""How a client is told whom to trust, and who it is."""

import os
import tomllib
from dataclasses import dataclass, field, replace
from functools import partial
from os import PathLike
from pathlib import Path

import msgspec

from plait.errors import Invalid, WrongType
from plait.runtime.paths import expanded
from plait.runtime.secret_files import Reloaded, read_password, read_secret
from plait.runtime.system import Contexts, SystemRuntime
from plait.runtime.tls import client_context
from plait.transport.login import Credentials
from plait.wire.users import check_user_name

_SWITCH = {"on": True, "true": True, "1": True, "off": False, "false": False, "0": False}


@dataclass(frozen=True, slots=True)
class Login:
    """`ca` is a file with the authority that signed the servers' certificates; by default, the public ones.

    TLS is used if there is a user or a `ca`, unless `tls` says otherwise.
    """

    user: str | None = None
    password: str | None = field(default=None, repr=False)
    ca: str | PathLike[str] | None = None
    tls: bool | None = None

    def credentials(self) -> Credentials:
        if self.user is None and self.password is None:
            return Credentials()
        if self.user is None or not isinstance(self.password, str):
            raise Invalid("a login needs both a user and a password (PLAIT_USER and PLAIT_PASSWORD)")
        check_user_name(self.user)
        return Credentials(self.user, self.password)

    def runtime(self) -> SystemRuntime:
        return SystemRuntime(self.tls_contexts())

    def tls_contexts(self) -> Contexts | None:
        if not (bool(self.user or self.ca) if self.tls is None else self.tls):
            return None
        ca = os.fspath(self.ca) if self.ca else None
        return Reloaded([ca], partial(client_context, ca))


LoginLike = Login | str | PathLike[str] | None


class _File(msgspec.Struct, forbid_unknown_fields=True):
    user: str | None = None
    password: str | None = None
    ca: str | None = None
    tls: bool | None = None


def as_login(login: LoginLike) -> Login:
    """A path names a TOML file, and None stands for the environment."""
    if isinstance(login, Login):
        return login
    if not isinstance(login, str | PathLike | None):
        raise WrongType(f"login is a plait.Login or the path of a file, not {type(login).__name__}")
    return _from_environment() if login is None else _from_file(expanded(login))


def _from_file(path: Path) -> Login:
    text = read_secret(path, "the login")
    try:
        found = msgspec.convert(tomllib.loads(text), _File)
    except (ValueError, RecursionError) as error:
        raise Invalid(f"{path} is not a login, which has user, password, ca and tls: {error}") from None
    ca = found.ca and (path.parent / expanded(found.ca)).absolute()
    return Login(found.user, found.password, ca, found.tls)


def _from_environment() -> Login:
    """The single variables beat the file."""

    def given(name: str) -> str | None:
        return os.environ.get(f"PLAIT_{name}") or None

    login = _from_file(expanded(path)) if (path := given("LOGIN")) else Login()
    if (user := given("USER")) not in (None, login.user):
        login = replace(login, user=user, password=None)
    if (tls := given("TLS")) and tls.lower() not in _SWITCH:
        raise Invalid(f"PLAIT_TLS is on or off, not {tls!r}")
    password = given("PASSWORD") or (read_password(file) if (file := given("PASSWORD_FILE")) else None)
    return Login(
        login.user,
        password or login.password,
        given("CA") or login.ca,
        _SWITCH[tls.lower()] if tls else login.tls,
    )
