"""No spoilt message of a login lets anyone in, or raises anything but a refusal."""

import asyncio
import hashlib
from types import SimpleNamespace

import pytest

from plait.errors import Denied
from plait.server.access.gate import PLAIN, Gate
from plait.server.settings import Settings
from plait.wire import scram
from plait.wire.users import User
from tests.fuzz.mutations import damaged, garbled_bytes, refused_only_by, rounds

PASSWORD, NONCE = "secret", bytes(scram.RANDOM_BYTES)


@pytest.fixture
def user(monkeypatch):
    derive = hashlib.pbkdf2_hmac  # with one iteration, to be quick
    monkeypatch.setattr(hashlib, "pbkdf2_hmac", lambda *given: derive(*given[:3], 1))
    return User("ann", scram.verifiers_of(PASSWORD, bytes), ())


def spoilt(message, rng):
    return damaged(message, rng) if rng.random() < 0.3 else garbled_bytes(message.decode(), rng)


class Visitor:
    """As much of a connection as a new gate needs."""

    certificate, is_encrypted, peer_host = None, True, "127.0.0.1"

    def __init__(self, user, mechanism, rng):
        async def fresh():
            pass

        state = SimpleNamespace(users={}, head=SimpleNamespace(cut=0))
        log = SimpleNamespace(state=state, order=SimpleNamespace(fresh=fresh))
        self._gate = Gate(log, SimpleNamespace(random=rng, now_ms=int), Settings(first_user=lambda: user))
        self._gate.arrive(self)
        self._gate.choose(self, mechanism)

    async def say(self, token):
        return await self._gate.step(self, token)


@pytest.mark.parametrize("step", [0, 1])
def test_what_a_client_says_by_scram(user, step, rng, outcomes):
    async def main():
        for _ in range(rounds(500)):
            visitor, client = Visitor(user, scram.SHA_256, rng), scram.ClientSide("ann", PASSWORD, NONCE)
            good = client.first if step == 0 else client.final(await visitor.say(client.first))[0]
            with refused_only_by(Denied, token := spoilt(good, rng), outcomes):
                reply = await visitor.say(token)
                if step == 0:
                    await visitor.say(client.final(reply)[0])
            assert visitor.is_stranger or token == good, token

    asyncio.run(main())


def test_what_a_client_says_by_plain(user, rng, outcomes):
    async def main():
        for _ in range(rounds(500)):
            visitor = Visitor(user, PLAIN, rng)
            with refused_only_by(Denied, token := spoilt(b"ann\0ann\0secret", rng), outcomes):
                await visitor.say(token)
            assert visitor.is_stranger != (token.removeprefix(b"ann") == b"\0ann\0secret"), token

    asyncio.run(main())


def test_what_a_server_says(user, rng, outcomes):
    client, verifier = scram.ClientSide("ann", PASSWORD, NONCE), user.verifiers[scram.SHA_256]
    server = scram.ServerSide(scram.SHA_256, client.first, NONCE)
    for _ in range(rounds(500)):
        with refused_only_by(Denied, challenge := spoilt(server.challenge(verifier), rng), outcomes):
            proof, welcome = client.final(challenge)
            assert (server.welcome(verifier, proof) == welcome) == (challenge == server.challenge(verifier))
