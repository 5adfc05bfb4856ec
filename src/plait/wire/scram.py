"""SCRAM (RFC 5802) as Kafka speaks it, for both sides. The caller brings the random bytes.

Libraries that keep to the RFC will not do: Kafka's clients do not normalize passwords, and librdkafka
before 2.6.1 repeats its nonce in its last message.
"""

import hashlib
import hmac
import re
from base64 import b64decode, b64encode
from collections.abc import Callable
from typing import Annotated

from msgspec import Meta, Struct

from plait.errors import Denied

SHA_256 = "SCRAM-SHA-256"
HASHES = {SHA_256: "sha256", "SCRAM-SHA-512": "sha512"}
MIN_ITERATIONS, ITERATIONS = 4096, 16_384  # Kafka's least and most
RANDOM_BYTES = 24  # of a salt or a nonce

_BASE64 = rb"((?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{4}|[A-Za-z0-9+/]{3}=|[A-Za-z0-9+/]{2}==))"
_CLIENT_FIRST = re.compile(rb"([ny],(?:a=([^,]*))?,)(n=([^,]+),r=([!-+\--~]+)(?:,.*)?)", re.DOTALL)
_SERVER_FIRST = re.compile(rb"r=([^,]+),s=%s,i=([0-9]{1,9})" % _BASE64)
_CLIENT_FINAL = re.compile(rb"(c=([^,]+),r=([^,]+)(?:,.*)?),p=%s" % _BASE64, re.DOTALL)

_Digest = Annotated[bytes, Meta(min_length=16, max_length=64)]


class Verifier(Struct, array_like=True, frozen=True):
    """What a server keeps. It can check a password, but is not enough to log in with."""

    salt: _Digest
    iterations: Annotated[int, Meta(ge=MIN_ITERATIONS, le=ITERATIONS)]
    stored_key: _Digest
    server_key: _Digest


def verifiers_of(password: str, random_bytes: Callable[[int], bytes]) -> dict[str, Verifier]:
    return {
        mechanism: _derive(mechanism, password.encode(), random_bytes(RANDOM_BYTES), ITERATIONS)[1]
        for mechanism in HASHES
    }


def is_password(verifier: Verifier, password: bytes) -> bool:
    """The verifier is that of SCRAM-SHA-256."""
    derived = _derive(SHA_256, password, verifier.salt, verifier.iterations)[1]
    return hmac.compare_digest(derived.stored_key, verifier.stored_key)


class ClientSide:
    def __init__(self, user: str, password: str, nonce: bytes) -> None:
        self._password = password.encode()
        self._nonce = b64encode(nonce)
        self._bare = b"n=%s,r=%s" % (user.encode(), self._nonce)
        self.first = b"n,," + self._bare

    def final(self, challenge: bytes) -> tuple[bytes, bytes]:
        """The proof to send, and the answer that shows that the server knows this user."""
        found = _SERVER_FIRST.fullmatch(challenge)
        if not (found and found[1].startswith(self._nonce) and MIN_ITERATIONS <= int(found[3]) <= ITERATIONS):
            raise Denied("the server's part of the login is malformed")
        client_key, verifier = _derive(SHA_256, self._password, b64decode(found[2]), int(found[3]))
        start = b"c=biws,r=" + found[1]
        said = b",".join((self._bare, challenge, start))
        proof = _xor(client_key, _sign(SHA_256, verifier.stored_key, said))
        return b"%s,p=%s" % (start, b64encode(proof)), _welcome(SHA_256, verifier, said)


class ServerSide:
    def __init__(self, mechanism: str, first: bytes, nonce: bytes) -> None:
        found = _CLIENT_FIRST.fullmatch(first)
        if not found or found[2] not in (None, b"", found[4]):
            raise Denied(f"the first message of {mechanism} is malformed, or asks to act as another user")
        self._mechanism = mechanism
        self._header, self._bare = found[1], found[3]
        self._nonce = found[5] + b64encode(nonce)
        self.user = found[4].decode(errors="replace")

    def challenge(self, verifier: Verifier) -> bytes:
        return b"r=%s,s=%s,i=%d" % (self._nonce, b64encode(verifier.salt), verifier.iterations)

    def welcome(self, verifier: Verifier, final: bytes) -> bytes | None:
        """None unless the client has proved that it knows the password."""
        mechanism, found = self._mechanism, _CLIENT_FINAL.fullmatch(final)
        if not (found and found[2] == b64encode(self._header) and found[3].endswith(self._nonce)):
            return None
        said = b",".join((self._bare, self.challenge(verifier), found[1]))
        client_key = _xor(b64decode(found[4]), _sign(mechanism, verifier.stored_key, said))
        if not hmac.compare_digest(hashlib.new(HASHES[mechanism], client_key).digest(), verifier.stored_key):
            return None
        return _welcome(mechanism, verifier, said)


def _derive(mechanism: str, password: bytes, salt: bytes, iterations: int) -> tuple[bytes, Verifier]:
    salted = hashlib.pbkdf2_hmac(HASHES[mechanism], password, salt, iterations)
    client_key = _sign(mechanism, salted, b"Client Key")
    stored_key = hashlib.new(HASHES[mechanism], client_key).digest()
    return client_key, Verifier(salt, iterations, stored_key, _sign(mechanism, salted, b"Server Key"))


def _welcome(mechanism: str, verifier: Verifier, said: bytes) -> bytes:
    return b"v=" + b64encode(_sign(mechanism, verifier.server_key, said))


def _sign(mechanism: str, key: bytes, message: bytes) -> bytes:
    return hmac.digest(key, message, HASHES[mechanism])


def _xor(left: bytes, right: bytes) -> bytes:
    return bytes(a ^ b for a, b in zip(left, right, strict=False))
