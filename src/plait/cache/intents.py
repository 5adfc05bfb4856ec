"""The caches' log: one map, with a key for each path that a writer may be changing.

Putting a key is the intent, and deleting it the invalidation. A key is a name, `//` and a random id.
"""

import os
import secrets
import socket
import time
from collections.abc import Iterable, Iterator

from msgspec import Struct

import plait
from plait.cache.names import ancestors, outermost
from plait.cache.settings import MAX_LEASE_SECONDS

MAP = "intents.v1"
MAX_NAMES = 1000  # in one intent; more go by their folders
FOLLOWERS_SECONDS = 1.5 * MAX_LEASE_SECONDS
_AT_ONCE_SECONDS = 0.001


class Intent(Struct, array_like=True, frozen=True):
    writer: str
    opened: float  # in Unix seconds, for people to read


def keys_for(names: Iterable[str]) -> list[str]:
    some, mark = outermost(list(names)), secrets.token_urlsafe(12)
    while len(some) > MAX_NAMES:
        some = outermost([next(ancestors(name), name) for name in some])
    return [f"{name}//{mark}" for name in some]


def name_in(key: str) -> str:
    return key.rpartition("//")[0]


def prefixes_for(mount: str) -> list[str]:
    """Of the keys of the mount, of what is in it, and of the folders that it is in."""
    return [f"{mount}/", *(f"{above}//" for above in ancestors(mount))]


class Intents:
    def __init__(self, log: plait.Log, namespace: str) -> None:
        self._space = log.namespace(namespace)
        self.map = self._space.map(MAP, type=Intent, key_type=str)

    def open(self, keys: list[str], *, strong: bool, ttl: float | None = None) -> None:
        """If `strong`, no strong cache answers for these paths by itself once this returns."""
        intent = Intent(f"{socket.gethostname()}:{os.getpid()}", time.time())
        self.map.put_many(dict.fromkeys(keys, intent), ttl=ttl)
        if strong:
            try:
                self.map.wait_for_followers(keys, FOLLOWERS_SECONDS)
            except TimeoutError:
                raise plait.Unavailable("a cache keeps its lease, but does not follow the log") from None

    def close(self, keys: list[str], *, strong: bool) -> None:
        if self.map.delete_many(keys) < len(keys):  # someone took this writer for dead
            self.invalidate(map(name_in, keys), strong=strong)

    def invalidate(self, names: Iterable[str], *, strong: bool) -> None:
        """For a change that has been made already: an intent that closes by itself."""
        self.open(keys_for(names), strong=strong, ttl=_AT_ONCE_SECONDS)

    def all(self) -> Iterator[tuple[str, Intent]]:
        return self.map.items()

    def readers(self) -> list[str]:
        """The process of each strong mount."""
        try:
            return [holder.owner for holder in self._space.describe_object(f"{MAP}.followers").holders]
        except plait.NotFound:
            return []

    def identity(self) -> str:
        """It differs if Plait's data has been replaced, so that positions mean something else."""
        reference = self._space.reference("identity", type=str)
        while (identity := reference.get()) is None:
            reference.compare_and_set(None, secrets.token_hex(16))
        return str(identity)
