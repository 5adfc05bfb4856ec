"""Keys and values. A map is one; so is a set, without values, and a counter or reference, with one key."""

from collections import deque
from collections.abc import Iterator
from itertools import takewhile

from google_crc32c import value as crc32c

from plait.wire.objects import TableKind

BUCKETS = 1024
ENTRY_OVERHEAD_BYTES = 100
PAGE_BYTES = 256 << 10

Change = tuple[int, bytes, bytes | None]  # position, key and value


def weight(key: bytes, value: bytes | None) -> int:
    return 0 if value is None else len(key) + len(value) + ENTRY_OVERHEAD_BYTES


def weight_of_all(entries: dict[bytes, bytes]) -> int:
    return sum(map(len, entries)) + sum(map(len, entries.values())) + ENTRY_OVERHEAD_BYTES * len(entries)


class Table:
    """Its entries lie in buckets by hash. That gives an order which pages can follow while it changes."""

    __slots__ = ("buckets", "changes", "changes_from", "deadlines", "kind", "name", "size")

    def __init__(self, name: str, kind: TableKind) -> None:
        self.name = name
        self.kind = kind
        self.size = 0
        self.buckets: dict[int, dict[bytes, bytes]] = {}
        self.deadlines: dict[bytes, int] = {}  # of the keys that have one, in Unix milliseconds
        self.changes: deque[Change] | None = None  # the latest, if it has had any
        self.changes_from = 0  # all from this position on are among them

    def get(self, key: bytes) -> bytes | None:
        bucket = self.buckets.get(crc32c(key) % BUCKETS)
        return bucket.get(key) if bucket else None

    def put(self, key: bytes, value: bytes | None) -> bytes | None:
        """Returns what the key had."""
        number = crc32c(key) % BUCKETS
        if (bucket := self.buckets.get(number)) is None:
            if value is None:
                return None
            bucket = self.buckets[number] = {}
        old = bucket.get(key)
        if value is not None:
            bucket[key] = value
            self.size += old is None
        elif old is not None:
            del bucket[key]
            self.size -= 1
            if not bucket:
                del self.buckets[number]
        return old

    def page(self, after: bytes | None) -> tuple[list[tuple[bytes, bytes]], bool]:
        """Entries from just past a key on, and whether they are the last."""
        page: list[tuple[bytes, bytes]] = []
        room = PAGE_BYTES
        for item in self._items(after):
            if room <= 0:
                return page, False
            page.append(item)
            room -= weight(*item)
        return page, True

    def changes_since(self, position: int) -> list[Change]:
        """The first page of them."""
        newest_first = list(takewhile(lambda change: change[0] >= position, reversed(self.changes or ())))
        page, room = [], PAGE_BYTES
        while newest_first and room > 0:
            page.append(change := newest_first.pop())
            room -= weight(change[1], change[2] or b"")
        return page

    def _items(self, after: bytes | None) -> Iterator[tuple[bytes, bytes]]:
        first = -1 if after is None else crc32c(after) % BUCKETS
        for number in sorted(self.buckets):
            if number >= first:
                items = sorted(self.buckets[number].items())
                yield from (item for item in items if after is None or number > first or item[0] > after)
