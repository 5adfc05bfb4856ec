"""What the commands that talk to a server share."""

from typing import Annotated

from cyclopts import Parameter

import plait
from plait.cli.failures import Misuse
from plait.client.session import parse_servers
from plait.wire.topics import check_topic_name

# Enough for a server that was started a moment ago, and short enough for a person who mistyped a port.
CONNECT_TIMEOUT_SECONDS = 2.0

Server = Annotated[
    str | None,
    Parameter(metavar="HOST:PORT[,...]", help="Where Plait is; by default, $PLAIT_SERVER or 127.0.0.1:9092."),
]
Json = Annotated[bool, Parameter(help="Print JSON.", show_default=False)]
Flag = Annotated[bool, Parameter(show_default=False)]


def connect(server: str | None, *topics: str) -> plait.Log:
    """The address and the names of the `topics` are checked first, since a bad one is misuse."""
    try:
        parse_servers(server)
        for topic in topics:
            check_topic_name(topic)
    except plait.Invalid as error:
        raise Misuse(str(error)) from None
    return plait.connect(server, connect_timeout=CONNECT_TIMEOUT_SECONDS)


def check_range(name: str, number: int | None, least: int = 0, most: int = (1 << 62) - 1) -> None:
    if number is not None and not least <= number <= most:
        bound = f"at least {least}" if number < least else f"at most {most}"
        raise Misuse(f"{name} must be {bound}, not {number}")
