"""Finds the `PLAIT_` variables that nothing reads, so that a misspelt one does not pass in silence."""

import difflib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, fields

PREFIX = "PLAIT_"
# All but a server's settings, which are the fields of `Config`.
_CLIENTS = {
    "SERVER",
    "LOGIN",
    "USER",
    "PASSWORD",
    "PASSWORD_FILE",
    "CA",
    "TLS",
    "MIRROR_PASSWORD",
    "FENCE",
    "NAMESPACE",
}
# Kubernetes sets these for each service whose name begins with "plait".
_SERVICE_LINK = re.compile(r"\w*(SERVICE_HOST|SERVICE_PORT\w*|PORT_\d+_\w+)=.*|\w*PORT=\w+://.*")
_LIKENESS = 0.75  # two letters swapped in four


@dataclass(frozen=True, slots=True)
class Stray:
    name: str
    meant: str | None
    meant_for_server: bool

    def __str__(self) -> str:
        guess = f"; did you mean {PREFIX}{self.meant}?" if self.meant else ""
        return f"{PREFIX}{self.name} is set, but is not a setting{guess}"


def strays() -> Iterator[Stray]:
    names = {
        name.removeprefix(PREFIX)
        for name, value in os.environ.items()
        if name.startswith(PREFIX) and value and not _SERVICE_LINK.fullmatch(f"{name}={value}")
    }
    if names <= _CLIENTS:
        return
    from plait.cli.config import Config  # it loads the server, which most commands do without

    servers = {"CONFIG", *(setting.name.upper() for setting in fields(Config))}
    for name in sorted(names - _CLIENTS - servers):
        [meant] = difflib.get_close_matches(name.upper(), _CLIENTS | servers, 1, _LIKENESS) or [""]
        yield Stray(name, meant or None, meant in servers)
