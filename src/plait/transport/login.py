"""The calling side of a login."""

from collections.abc import Generator
from copy import copy
from dataclasses import dataclass, field

from plait.errors import Denied, Error
from plait.runtime.seams import Runtime
from plait.wire import scram
from plait.wire.address import Address
from plait.wire.users import Authenticate


@dataclass(frozen=True, slots=True)
class Credentials:
    """Who a client is. One without a user does not log in."""

    user: str | None = None
    password: str = field(default="", repr=False)
    # A wrong password is not tried again, or it would use up the attempts of others on this host.
    _refusals: dict[Address, Denied] = field(default_factory=dict, repr=False)

    def steps(self, server: Address, runtime: Runtime) -> Generator[Authenticate, object]:
        """Yields each request, and is sent its reply. Raises unless each side has convinced the other."""
        if self.user is None:
            return
        if server in self._refusals:
            raise copy(self._refusals[server])
        side = scram.ClientSide(self.user, self.password, runtime.random.randbytes(scram.RANDOM_BYTES))
        proof, welcome = side.final(_token((yield Authenticate(side.first))))
        if isinstance(reply := (yield Authenticate(proof)), Denied):
            self._refusals[server] = copy(reply)
        if _token(reply) != welcome:
            raise Denied(f"the server cannot prove that it knows user {self.user!r}")


def _token(reply: object) -> bytes:
    if isinstance(reply, bytes):
        return reply
    raise reply if isinstance(reply, Error) else Error("it closed the connection during the login")
