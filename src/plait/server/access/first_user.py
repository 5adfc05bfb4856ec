"""The administrator whom a server knows from its settings, whatever state the log is in."""

from functools import partial

import msgspec

from plait.errors import Invalid
from plait.runtime.secret_files import Reloaded, read_secret
from plait.wire.scram import HASHES, Verifier
from plait.wire.users import ADMIN, User, check_user_name

FORMAT = 1


class _Versioned(msgspec.Struct):
    format: int


class _File(_Versioned):
    name: str
    verifiers: dict[str, Verifier]


def encode(name: str, verifiers: dict[str, Verifier]) -> bytes:
    return msgspec.json.format(msgspec.json.encode(_File(FORMAT, name, verifiers))) + b"\n"


def watch(path: str) -> Reloaded[User]:
    return Reloaded([path], partial(_load, path))


def _load(path: str) -> User:
    text = read_secret(path, "the first user")
    try:
        if (version := msgspec.json.decode(text, type=_Versioned).format) > FORMAT:
            raise Invalid(f"{path} is in format {version}, which needs a newer Plait")
        found = msgspec.json.decode(text, type=_File)
        if found.verifiers.keys() != HASHES.keys():
            raise msgspec.DecodeError("a mechanism is missing")
    except (msgspec.DecodeError, RecursionError) as error:
        raise Invalid(f"{path} is not a first user as `plait init` makes one: {error}") from None
    check_user_name(found.name)
    return User(found.name, found.verifiers, (ADMIN,))
