"""How to reach etcd. Apart from `etcd.py`, so that reading options does not import grpc."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from plait.errors import Invalid, WrongType

_ENDPOINT = re.compile(r"(?:(https?)://)?([\w.-]+|\[[0-9a-f:.]+\]):(\d{1,5})/?", re.ASCII | re.IGNORECASE)
_LOOPBACK = re.compile(r"http://(localhost|127(\.\d+){3}|\[::1\]):", re.ASCII | re.IGNORECASE)


@dataclass(frozen=True)
class EtcdSettings:
    """`endpoints` are http:// or https:// URLs, or bare host:port, each perhaps a list with commas.

    They are kept as a tuple of URLs. A bare one uses TLS if a TLS file or an https:// URL is given.
    Without `ca_file`, TLS trusts the public authorities.
    """

    endpoints: Sequence[str]
    ca_file: str | Path | None = None
    cert_file: str | Path | None = None
    key_file: str | Path | None = None
    user: str | None = None
    password: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        given = [self.endpoints] if isinstance(self.endpoints, str) else list(self.endpoints)
        if not all(isinstance(item, str) for item in given):
            raise WrongType("etcd endpoints must be strings such as 'http://127.0.0.1:2379'")
        if any("@" in item for item in given):  # not echoed, since it may hold a password
            raise Invalid("an etcd endpoint cannot hold a login: give the user and password apart from it")
        parsed = [_parse(part.strip()) for item in given for part in item.split(",") if part.strip()]
        if not parsed:
            raise Invalid("give at least one etcd endpoint, such as http://127.0.0.1:2379")

        files = {"CA": self.ca_file, "certificate": self.cert_file, "key": self.key_file}
        schemes = {scheme for scheme, _ in parsed}
        tls = "https" in schemes or any(path is not None for path in files.values())
        if tls and "http" in schemes:
            raise Invalid("an http:// etcd endpoint cannot go with TLS files or https:// ones: use https://")
        if (self.cert_file is None) != (self.key_file is None):
            raise Invalid("a client certificate for etcd needs both its certificate file and its key file")
        if bool(self.user) != bool(self.password):
            raise Invalid("a login to etcd needs both a user and a password")
        for kind, path in files.items():
            if path is not None and (Path(path).is_dir() or not os.access(path, os.R_OK)):
                raise Invalid(f"cannot read the {kind} file for etcd, {path}")

        urls = (f"{'https' if tls else 'http'}://{address}" for _, address in parsed)
        object.__setattr__(self, "endpoints", tuple(dict.fromkeys(urls)))

    @property
    def tls(self) -> bool:
        return self.endpoints[0].startswith("https://")

    def exposed(self) -> str | None:
        """An endpoint that is reached over a network without TLS, if there is one."""
        return None if self.tls else next((url for url in self.endpoints if not _LOOPBACK.match(url)), None)


def _parse(endpoint: str) -> tuple[str, str]:
    match = _ENDPOINT.fullmatch(endpoint)
    if match is None or not 0 < int(match[3]) < 65536:
        raise Invalid(
            f"{endpoint!r} is not an etcd endpoint: write http://HOST:PORT, https://HOST:PORT or "
            "HOST:PORT (etcd's usual port is 2379)"
        )
    return (match[1] or "").lower(), f"{match[2]}:{int(match[3])}"
