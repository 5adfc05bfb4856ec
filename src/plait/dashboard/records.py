"""The record browser's reads: a page in total order, forwards or backwards, at a bounded cost."""

import asyncio
from codecs import getincrementaldecoder
from collections import deque
from contextlib import aclosing, suppress

from msgspec import Struct

import plait
from plait.wire.messages import Natural

PAGE_RECORDS = 50
SHOWN_BYTES = 2048  # of a value
SHOWN_NAME_BYTES = 256  # of a key, and of a header's name or value
SHOWN_HEADERS = 16
# One request stops looking after about this much of either, and says how far it came.
MAX_SCAN_RECORDS = 10_000
MAX_SCAN_BYTES = 16 << 20
FOLLOWING_SHARE = 0.25  # of that, for a page that follows the tail, since it asks every second
MAX_WINDOWS = 40
WINDOW_SHARE = 0.5  # of all that, the most for one window of a search backwards
WINDOW_GROWTH = 8
WAIT_SECONDS = 5.0


class Query(Struct, forbid_unknown_fields=True):
    """The last matches from `start` up to `end`, or else the tail; with `forwards`, the first."""

    topic: str = ""
    contains: str = ""
    start: Natural = 0
    end: Natural | None = None
    forwards: bool = False


class Shown(Struct):
    """The beginning of some bytes: as text if they are UTF-8, and else in hexadecimal."""

    text: str
    size: int
    binary: bool
    cut: bool


class Row(Struct):
    position: int
    topic: str
    partition: int
    offset: int
    timestamp: int | None
    key: Shown | None
    value: Shown | None
    headers: list[tuple[str, Shown | None]]


class Page(Struct):
    """`rows` are all the matches from `start` up to `end`, oldest first."""

    rows: list[Row]
    start: int
    end: int
    tail: int


async def browse(log: plait.AsyncLog, query: Query) -> Page:
    with suppress(TimeoutError):
        async with asyncio.timeout(WAIT_SECONDS):
            tail = await log.tail()
            if query.topic and not tail:  # no read will say that it is missing
                await log.describe_topic(query.topic)
            end = tail if query.end is None else min(query.end, tail)
            search = _Search(log, query)
            way = search.forwards if query.forwards else search.backwards
            return Page(*await way(min(query.start, end), end), tail)
    raise plait.Unavailable("the records did not come in time; an open transaction may be in the way")


class _Search:
    def __init__(self, log: plait.AsyncLog, query: Query) -> None:
        self._log = log
        self._topics = [query.topic] if query.topic else []
        self._needle = query.contains.encode()
        following = query.start and query.end is None and not query.forwards
        self._price = 1 / FOLLOWING_SHARE if following else 1
        self._spent = 0.0  # the share of what one request may scan

    async def forwards(self, start: int, end: int) -> tuple[list[Row], int, int]:
        rows, reached = await self._scan(start, end, share=1, first=True)
        return rows, start, reached

    async def backwards(self, floor: int, end: int) -> tuple[list[Row], int, int]:
        """The log reads only forwards, so this tries windows: wider while they hold little, and narrower
        when one holds too much to reach its end."""
        rows: list[Row] = []
        reached, width, too_far = end, PAGE_RECORDS, floor
        for _ in range(MAX_WINDOWS):
            if reached == floor or len(rows) >= PAGE_RECORDS or self._spent >= 1:
                break
            start, spent = max(reached - width, too_far if too_far < reached else floor), self._spent
            found, stop = await self._scan(start, reached, share=WINDOW_SHARE, first=False)
            if stop < reached:
                self._spent = spent  # it must not use up what the right window needs
                too_far, width = stop, max((reached - stop) // 2, 1)
            else:
                rows, reached = found + rows, start
                aim, used = 0.8 * WINDOW_SHARE, self._spent - spent
                width = max(int(width * aim / max(used, aim / WINDOW_GROWTH)), 1)
        if len(rows) >= PAGE_RECORDS:
            rows = rows[-PAGE_RECORDS:]
            reached = rows[0].position
        return rows, reached, end

    async def _scan(self, start: int, end: int, *, share: float, first: bool) -> tuple[list[Row], int]:
        """The first matches or the last, and the position up to which it has looked."""
        found: deque[plait.Record] = deque(maxlen=PAGE_RECORDS)
        needle, limit = self._needle, self._spent + share
        reader = self._log.read_batches(*self._topics, start=start, end=end, skip_removed=True)
        async with aclosing(reader):
            async for batch in reader:
                for record in batch:
                    if self._spent >= limit or (first and len(found) == PAGE_RECORDS):
                        return list(map(_row, found)), record.position
                    key, value = record.key or b"", record.value or b""
                    self._spent += self._price * (
                        1 / MAX_SCAN_RECORDS + (len(key) + len(value)) / MAX_SCAN_BYTES
                    )
                    if needle in value or needle in key:
                        found.append(record)
        return list(map(_row, found)), end


def _row(record: plait.Record) -> Row:
    headers = [
        (name[:SHOWN_NAME_BYTES], _shown(value, SHOWN_NAME_BYTES))
        for name, value in record.header_pairs[:SHOWN_HEADERS]
    ]
    key, value = _shown(record.key, SHOWN_NAME_BYTES), _shown(record.value, SHOWN_BYTES)
    return Row(
        record.position, record.topic, record.partition, record.offset, record.timestamp, key, value, headers
    )


def _shown(data: bytes | None, limit: int) -> Shown | None:
    if data is None:
        return None
    head, cut = data[:limit], len(data) > limit
    with suppress(UnicodeError):
        if b"\0" not in head:
            return Shown(getincrementaldecoder("utf-8")().decode(head, not cut), len(data), False, cut)
    return Shown(head.hex(" "), len(data), True, cut)
