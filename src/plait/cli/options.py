"""What the commands that talk to a server share."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

from cyclopts import Parameter

import plait
from plait.cli.failures import Misuse
from plait.client.session import DEFAULT_LEASE_SECONDS, parse_servers
from plait.wire.topics import check_topic_name

# Enough for a server that was started a moment ago, and short enough for a person who mistyped a port.
COMMAND_TIMEOUT_SECONDS = 10.0  # someone is waiting; a pipe of records is more patient
CONNECT_TIMEOUT_SECONDS = 2.0

Server = Annotated[
    str | None,
    Parameter(metavar="HOST:PORT[,...]", help="Where Plait is; by default, $PLAIT_SERVER or 127.0.0.1:9092."),
]
Json = Annotated[bool, Parameter(help="Print JSON.", show_default=False)]
Namespace = Annotated[str, Parameter(metavar="NAME", help="The objects' namespace.")]
Flag = Annotated[bool, Parameter(show_default=False)]


def connect(
    server: str | None,
    *topics: str,
    timeout: float = COMMAND_TIMEOUT_SECONDS,
    lease: float = DEFAULT_LEASE_SECONDS,
) -> plait.Log:
    """The address and the names of the `topics` are checked first, since a bad one is misuse."""
    with misuse_if_invalid():
        parse_servers(server)
        for topic in topics:
            check_topic_name(topic)
    return plait.connect(server, timeout=timeout, connect_timeout=CONNECT_TIMEOUT_SECONDS, lease=lease)


@contextmanager
def misuse_if_invalid() -> Iterator[None]:
    try:
        yield
    except plait.Invalid as error:
        raise Misuse(str(error)) from None


def check_range(name: str, number: int | None, least: int = 0, most: int = (1 << 62) - 1) -> None:
    if number is not None and not least <= number <= most:
        bound = f"at least {least}" if number < least else f"at most {most}"
        raise Misuse(f"{name} must be {bound}, not {number}")


def parse_server_ids(name: str, given: list[str] | None) -> tuple[int, ...]:
    """From a flag that may be repeated, and may hold a list with commas."""
    parts = [part.strip() for text in given or () for part in text.split(",")]
    for part in parts:
        if not re.fullmatch(r"[0-9]{1,18}", part):
            raise Misuse(f"{name}: {part!r} is not a server's id; `plait server list` shows them")
    return tuple(sorted(set(map(int, parts))))
