"""Managing a server's users."""

import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress

from plait.client.objects.faces import Face, blocking
from plait.client.session import Session
from plait.errors import Conflict, Invalid, NotFound
from plait.wire import scram
from plait.wire.users import EditUser, Grant, ListUsers, UserEdit, UserInfo, check_user_name, parse_grants

MIN_PASSWORD_CHARACTERS, MAX_PASSWORD_CHARACTERS = 8, 256
NEW_PASSWORD_BYTES = 24

Grants = tuple[Grant, ...]


def new_password() -> str:
    return secrets.token_hex(NEW_PASSWORD_BYTES)


def check_password(password: str) -> None:
    least, most = MIN_PASSWORD_CHARACTERS, MAX_PASSWORD_CHARACTERS
    if not (isinstance(password, str) and least <= len(password) <= most and password.isprintable()):
        raise Invalid(f"a password has from {least} to {most} printable characters")


class AsyncUsers:
    """When a change returns, every server that is up enforces it, on open connections too."""

    def __init__(self, live: Callable[[], Session]) -> None:
        self._live = live

    async def all(self) -> Sequence[UserInfo]:
        return (await self._live().servers.any.call(ListUsers())).users

    async def add(self, name: str, password: str) -> None:
        """The new user may do nothing yet. The password itself never leaves this process."""
        await self._edit(name, password, lambda _: (), new=True)

    async def set_password(self, name: str, password: str) -> None:
        """Connections that logged in with the old one are refused from now on."""
        await self._edit(name, password, lambda _: None)

    async def remove(self, name: str) -> None:
        await self._edit(name, None, lambda _: None)

    async def grant(self, name: str, actions: str, resource: str) -> None:
        """As in `grant("billing", "read,write", "topic:orders.*")`."""
        grants = parse_grants(actions, resource)
        await self._edit(name, None, lambda had: tuple(dict.fromkeys([*had, *grants])))

    async def revoke(self, name: str, actions: str, resource: str) -> None:
        """Takes back grants as they were given. It cannot make an exception to a wider one."""
        grants = parse_grants(actions, resource)

        def without(had: Grants) -> Grants:
            if missing := [grant for grant in grants if grant not in had]:
                listed = "; ".join(map(str, had)) or "none"
                raise NotFound(f"user {name!r} has no grant `{missing[0]}`; its grants are: {listed}")
            return tuple(grant for grant in had if grant not in grants)

        await self._edit(name, None, without)

    async def _edit(
        self, name: str, password: str | None, change: Callable[[Grants], Grants | None], *, new: bool = False
    ) -> None:
        check_user_name(name)
        session, verifiers = self._live(), None
        if new or password is not None:
            check_password(password or "")
            verifiers = scram.verifiers_of(password or "", session.random.randbytes)
        while True:
            listed = await session.servers.any.call(ListUsers())
            found = next((user for user in listed.users if user.name == name), None)
            if new and found:
                raise Conflict(f"user {name!r} already exists")
            grants = change(found.grants if found else ())
            edit = UserEdit(name, verifiers, grants, listed.version, session.new_token())
            with suppress(Conflict):
                return await session.servers.any.call(EditUser(edit), changes=True)


class Users(Face[AsyncUsers]):
    all = blocking(AsyncUsers.all)
    add = blocking(AsyncUsers.add)
    set_password = blocking(AsyncUsers.set_password)
    remove = blocking(AsyncUsers.remove)
    grant = blocking(AsyncUsers.grant)
    revoke = blocking(AsyncUsers.revoke)
