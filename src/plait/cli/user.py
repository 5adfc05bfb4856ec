"""`plait user`."""

import getpass
import sys
from typing import Annotated

from cyclopts import App, Parameter

from plait.cli.failures import Misuse
from plait.cli.options import Json, Server, connect, misuse_if_invalid
from plait.cli.output import print_json, print_table, say
from plait.client.users import MAX_PASSWORD_CHARACTERS, check_password, new_password
from plait.wire.users import check_user_name, parse_grants

Ask = Annotated[
    bool,
    Parameter(show_default=False, help="Read a password from the terminal or stdin, and make none."),
]

app = App(name="user")


@app.command(name="list", sort_key=0)
def list_users(*, server: Server = None, json: Json = False) -> None:
    """List the users and their grants. Only an administrator sees others."""
    with connect(server) as log:
        users = log.users.all()
    if json:
        print_json([{"name": u.name, "first": u.first, "grants": list(map(str, u.grants))} for u in users])
    else:
        print_table(("name", "grants"), ((u.name, "; ".join(map(str, u.grants)) or "-") for u in users))


@app.command(sort_key=1)
def add(name: str, /, *, ask: Ask = False, server: Server = None) -> None:
    """Add a user who may do nothing yet, and print its password."""
    password = _chosen_password(name, ask)
    with connect(server) as log:
        log.users.add(name, password)
    say(f"added user {name}; `plait user grant` lets it do things")
    _show(password, ask)


@app.command(sort_key=2)
def grant(name: str, actions: str, resource: str, /, *more: str, server: Server = None) -> None:
    """Let a user do something, as in: plait user grant billing read,write 'topic:orders*'

    Args:
        actions: Any of read, write and manage, with commas between.
        resource: topic:, group:, transaction:, job:, object: or available: and then a name, or a prefix
            and *. Or cluster alone.
    """
    resources = _checked(actions, resource, *more)
    with connect(server) as log:
        for one in resources:
            log.users.grant(name, actions, one)
            say(f"user {name} may {actions} {one}")


@app.command(sort_key=3)
def revoke(name: str, actions: str, resource: str, /, *more: str, server: Server = None) -> None:
    """Take back a grant, as it was given."""
    resources = _checked(actions, resource, *more)
    with connect(server) as log:
        for one in resources:
            log.users.revoke(name, actions, one)
            say(f"user {name} has lost the grant to {actions} {one}")


@app.command(sort_key=4)
def password(name: str, /, *, ask: Ask = False, server: Server = None) -> None:
    """Give a user a new password, and print it. Clients that have the old one are refused from now on."""
    password = _chosen_password(name, ask)
    with connect(server) as log:
        log.users.set_password(name, password)
    say(f"user {name} has a new password")
    _show(password, ask)


@app.command(sort_key=5)
def remove(name: str, /, *, server: Server = None) -> None:
    """Remove a user. Its clients are refused from now on."""
    with connect(server) as log:
        log.users.remove(name)
    say(f"removed user {name}")


def _checked(actions: str, *resources: str) -> tuple[str, ...]:
    with misuse_if_invalid():
        for resource in resources:
            parse_grants(actions, resource)
    return resources


def _chosen_password(name: str, ask: bool) -> str:
    with misuse_if_invalid():
        check_user_name(name)
        if not ask:
            return new_password()
        if not sys.stdin.isatty():
            typed = sys.stdin.readline(2 * MAX_PASSWORD_CHARACTERS).removeprefix("\ufeff").rstrip("\r\n")
        elif (typed := getpass.getpass("New password: ")) != getpass.getpass("Again: "):
            raise Misuse("the two passwords differ")
        check_password(typed)
        return typed


def _show(password: str, was_typed: bool) -> None:
    if not was_typed:
        print(password)
