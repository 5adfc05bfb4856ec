"""`plait group`."""

from typing import Annotated

import msgspec
from cyclopts import App, Parameter

import plait
from plait.cli.options import Json, Server, connect
from plait.cli.output import print_fields, print_json, print_table, say
from plait.cli.units import at_least, parse_place

app = App(name="group")


@app.command(name="list", sort_key=0)
def list_groups(*, server: Server = None, json: Json = False) -> None:
    """List the consumer groups, with the lag of each."""
    with connect(server) as log:
        groups = log.groups()
    if json:
        print_json(list(map(_as_json, groups)))
    else:
        print_table(
            ("name", "state", "members", "topics", "lag"),
            ((g.name, g.state, len(g.members), ",".join(_topics(g)) or "-", _lag(g)) for g in groups),
        )


@app.command(sort_key=1)
def describe(name: str, /, *, server: Server = None, json: Json = False) -> None:
    """Show a group's members, and its offset and lag in each partition."""
    with connect(server) as log:
        group = log.describe_group(name)
    if json:
        print_json(_as_json(group))
        return
    print_fields({"group": name, "state": group.state, "generation": group.generation, "lag": _lag(group)})
    if group.members:
        print()
        print_table(
            ("member", "client", "host", "partitions"),
            ((m.id, m.client_id, m.host or "-", sum(map(len, m.partitions.values()))) for m in group.members),
        )
    print()
    print_table(
        ("topic", "partition", "offset", "end offset", "lag", "member"),
        (
            (
                o.topic,
                o.partition,
                "-" if o.offset is None else o.offset,
                at_least(o.end_offset, o.stale),
                at_least(o.lag, o.stale),
                o.member or "-",
            )
            for o in group.offsets
        ),
    )


@app.command(sort_key=2)
def reset(
    name: str,
    /,
    *topics: str,
    to: Annotated[str, Parameter(metavar="earliest|latest|POSITION|TIME")],
    server: Server = None,
    json: Json = False,
) -> None:
    """Set where a group goes on. Its members must be stopped.

    Args:
        topics: By default, all that the group has read.
        to: The first record to read: a position, how long ago (7d), or an ISO 8601 time.
    """
    word = to.strip().lower()
    place = 0 if word in ("earliest", "latest") else parse_place(to)
    with connect(server) as log:
        known = any(group.name == name for group in log.groups())
        log.reset_group(name, *topics, to="latest" if word == "latest" else place)
        group = log.describe_group(name)
    if json:
        print_json(_as_json(group))
    else:
        lag = at_least(f"{group.lag:,}", group.stale)
        say(f"{'group' if known else 'the new group'} {name} now has a lag of {lag}")


@app.command(sort_key=3)
def delete(name: str, /, *, server: Server = None) -> None:
    """Forget a group's offsets. Its members must be stopped."""
    with connect(server) as log:
        log.delete_group(name)
    say(f"deleted group {name}")


def _topics(group: plait.GroupInfo) -> list[str]:
    return list(dict.fromkeys(offset.topic for offset in group.offsets))


def _lag(group: plait.GroupInfo) -> str:
    return at_least(group.lag, group.stale)


def _as_json(group: plait.GroupInfo) -> dict[str, object]:
    return msgspec.structs.asdict(group) | {"lag": group.lag} | ({"stale": True} if group.stale else {})
