"""Users and what they may do. `User` is also a stored format."""

import re
from typing import Annotated, Literal, NamedTuple, get_args

from msgspec import Meta, Struct

from plait.errors import Invalid
from plait.wire.messages import Natural, Request
from plait.wire.scram import Verifier

MAX_USERS = 10_000
MAX_GRANTS_PER_USER = 1000
MAX_PATTERN_CHARACTERS = 750
MAX_TOKEN_BYTES = 2048
_NAME = re.compile(r"[A-Za-z0-9._@-]{1,100}")

Action = Literal["read", "write", "manage"]
Kind = Literal["topic", "group", "transaction", "job", "object", "available", "cluster"]


class Grant(NamedTuple):
    """`pattern` is a name, or a prefix followed by `*`."""

    action: Action
    kind: Kind
    pattern: Annotated[str, Meta(max_length=MAX_PATTERN_CHARACTERS)]

    def __str__(self) -> str:
        return f"{self.action} {self.kind}" + (f":{self.pattern}" if self.kind != "cluster" else "")


ADMIN = Grant("manage", "cluster", "")


class User(Struct, frozen=True):
    name: str
    verifiers: dict[str, Verifier]  # by mechanism
    grants: tuple[Grant, ...]


class UserInfo(Struct, frozen=True):
    """The `first` user comes from the server's settings, and is changed there."""

    name: str
    grants: tuple[Grant, ...]
    first: bool


class Authenticate(Request[bytes]):
    """One step of a login by SCRAM-SHA-256."""

    token: Annotated[bytes, Meta(max_length=MAX_TOKEN_BYTES)]


class Users(Struct, array_like=True):
    users: list[UserInfo]
    version: int


class ListUsers(Request[Users]):
    """Whoever does not manage the cluster sees only itself."""


class UserEdit(Struct, frozen=True):
    """None leaves a part as it is, and with both None the user is removed.

    It is a Conflict unless the users are at version `after`, so a late copy cannot undo a newer edit.
    """

    name: str
    verifiers: dict[str, Verifier] | None
    grants: Annotated[tuple[Grant, ...], Meta(max_length=MAX_GRANTS_PER_USER)] | None
    after: Natural
    version: Natural


class EditUser(Request[None]):
    edit: UserEdit


def check_user_name(name: str) -> None:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise Invalid(
            f"{name!r:.200} is not a user's name; use 1 to 100 ASCII letters, digits, '.', '_', '@' and '-'"
        )


def parse_grants(actions: str, resource: str) -> list[Grant]:
    """From such as "read,write" and "topic:orders.*"."""
    kind, _, pattern = resource.partition(":")
    kinds = {known: known for known in get_args(Kind)}
    if kind.lower() not in kinds:
        raise Invalid(f"{resource!r:.200} must begin with one of {', '.join(kinds)}, as in topic:orders")
    kind = kind.lower()
    if (kind == "cluster") == bool(pattern):
        raise Invalid(
            "cluster takes no name" if pattern else f"give a name or a prefix, as in {kind}:billing*"
        )
    if "*" in pattern[:-1] or len(pattern) > MAX_PATTERN_CHARACTERS:
        raise Invalid(f"{pattern!r:.200} is not a name, nor a prefix with one * at its end")
    if kind == "object" and "/" not in pattern and pattern != "*":
        pattern = f"default/{pattern}"
    allowed = {known: known for known in get_args(Action) if (known, kind) != ("write", "cluster")}
    named = [action.strip().lower() for action in actions.split(",")]
    if unknown := [action for action in named if action not in allowed]:
        raise Invalid(f"{unknown[0]!r:.200} is not an action on a {kind}; use {', '.join(allowed)}")
    return [Grant(allowed[action], kinds[kind], pattern) for action in named]
