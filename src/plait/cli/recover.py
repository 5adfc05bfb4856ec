"""`plait recover`."""

from typing import Annotated

from cyclopts import Parameter

from plait.cli.options import Json, Server, connect, parse_server_ids
from plait.cli.output import print_json, say


def recover(
    *,
    without: Annotated[list[str] | None, Parameter(metavar="ID[,...]")] = None,
    server: Server = None,
    json: Json = False,
) -> None:
    """Rebuild a lost or rolled-back etcd from the servers. An etcd that lacks nothing is left alone.

    Args:
        without: Servers that are lost for good. Appends that only they knew to be ordered are lost too.
    """
    lost = parse_server_ids("--without", without)
    with connect(server) as log:
        rebuilt = log.recover(without=lost)
    if json:
        print_json({"rebuilt": rebuilt})
    else:
        say("rebuilt etcd from the servers" if rebuilt else "etcd lacks nothing, and was left alone")
