"""The users as one server knows them: checks their passwords, and changes them."""

import asyncio
import hmac
import logging
from collections.abc import Callable

from plait.errors import Denied, Error, Invalid, NotNow, Unavailable
from plait.log.log import Log
from plait.log.queries import Inspect
from plait.runtime.seams import Runtime
from plait.server.access.attempts import Attempts
from plait.server.access.permit import Permit
from plait.server.reports import briefly
from plait.wire import scram
from plait.wire.users import User, UserEdit, UserInfo, Users, check_user_name

_LONGER_THAN_A_NAME = 101

logger = logging.getLogger("plait.strangers")


class Accounts:
    def __init__(self, log: Log, runtime: Runtime, first: Callable[[], User]) -> None:
        self._log = log
        self._first = first
        self._attempts = Attempts()
        self._permits: dict[str, Permit] = {}
        self._turn = asyncio.Lock()
        self.random = runtime.random

    def find(self, name: str) -> User | None:
        return first if name == (first := self._first()).name else self._log.state.users.get(name)

    def permit_of(self, admitted: User) -> Permit:
        """What a user who has logged in may do now."""
        user = self.find(admitted.name)
        if user is None or (
            user.verifiers is not admitted.verifiers and user.verifiers != admitted.verifiers
        ):
            raise Denied(f"user {admitted.name!r} has been removed, or has a new password")
        permit = self._permits.get(user.name)
        if permit is None or permit.user is not user:
            permit = self._permits[user.name] = Permit(user)
        return permit

    def verifier(self, host: str, name: str, mechanism: str) -> tuple[User | None, scram.Verifier]:
        """An unknown name gets a steady verifier that fits no password, and so looks like any other."""
        self.check_attempts(host, name)
        if user := self.find(name):
            return user, user.verifiers[mechanism]
        secret = self._first().verifiers[mechanism].server_key
        salt = hmac.digest(secret, name.encode(), "sha256")[: scram.RANDOM_BYTES]
        return None, scram.Verifier(salt, scram.ITERATIONS, b"", b"")

    def check_attempts(self, host: str, name: str) -> None:
        self._attempts.check(host, name[:_LONGER_THAN_A_NAME], asyncio.get_running_loop().time())

    async def check_password(self, host: str, name: str, password: bytes) -> User:
        async with self._turn:  # so that guesses made at once are still counted one by one
            user, verifier = self.verifier(host, name, scram.SHA_256)
            is_right = False
            try:
                is_right = await asyncio.to_thread(scram.is_password, verifier, password)
            finally:  # a guesser who hangs up has had its share of the processor too
                if not is_right:
                    self.count_failure(host, name)
        if is_right and user:
            return user
        raise await self.refusal(name, user)

    def count_failure(self, host: str, name: str) -> None:
        if self._log.state.head.cut or self.find(name):  # or else it has not joined, and knows no users yet
            self._attempts.failed(host, name[:_LONGER_THAN_A_NAME], asyncio.get_running_loop().time())
            user = name if self.find(name) else None  # any other name may be a password in the wrong field
            fields = {"event": "login_failed", "user": user, "host": host}
            logger.warning("a login from %s as %s failed", host, user or "an unknown user", extra=fields)

    async def refusal(self, name: str, judged: User | None) -> Error:
        """Clients give up when they are refused, so a server that may be behind only puts them off."""
        wrong = "the user or the password is wrong"
        if name != self._first().name:
            stale = await briefly(self._log.order.fresh)
            if isinstance(stale, Unavailable) or self.find(name) is not judged:
                return NotNow(f"{wrong}, unless this server has missed a change of them", "consensus")
        return Denied(wrong)

    def listing(self, asker: Permit) -> Users:
        state, first = self._log.state, self._first()
        users = (state.users | {first.name: first}).values() if asker.unlimited else [asker.user]
        listed = [UserInfo(user.name, user.grants, user is first) for user in users]
        return Users(sorted(listed, key=lambda user: user.name), state.users_version)

    async def edit(self, edit: UserEdit) -> None:
        log = self._log
        check_user_name(edit.name)
        if edit.name == self._first().name:
            raise Invalid(
                f"{edit.name!r} is the first user, who comes from the servers' settings and may do"
                " everything; `plait init --new-password` changes its password"
            )
        if edit.verifiers is not None and edit.verifiers.keys() != scram.HASHES.keys():
            raise Invalid(f"a user needs a verifier for each of {', '.join(scram.HASHES)}")
        await log.edit_user(edit)
        # A server answers such a query only once it has applied the cut.
        query, others = Inspect(log.state.head.cut), set(log.order.overview().cuts) - {log.state.me}
        await asyncio.gather(*(briefly(lambda s=server: log.order.ask(s, query)) for server in others))  # type: ignore[misc]
