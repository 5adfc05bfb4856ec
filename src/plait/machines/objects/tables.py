"""What the tables of a namespace share: the positions of their changes, and their keys' deadlines."""

import heapq
from collections import deque

from plait.machines.objects.table import ENTRY_OVERHEAD_BYTES, Table, weight, weight_of_all

# Changes are kept for watchers until either is passed.
HISTORY_CHANGES = 50_000
HISTORY_BYTES = 8 << 20
EXPIRED_AT_ONCE = 5000
_WATCHED = ("map", "reference")


class Tables:
    def __init__(self) -> None:
        self.all: dict[str, Table] = {}
        self.position = 0  # of the next change
        self.bytes = 0
        self.changed: dict[str, None] = {}  # the names of tables, for the service to take
        self._history: deque[Table] = deque()  # the table of each change that is kept, oldest first
        self._history_bytes = 0
        self._deadlines: list[tuple[int, str, bytes]] = []  # a heap, in which some are out of date
        self._deadline_count = 0

    def put(self, table: Table, key: bytes, value: bytes | None, deadline_ms: int | None = None) -> bool:
        """Returns whether the key was there."""
        old = table.put(key, value)
        if old is None or value is None:
            self.bytes += weight(key, value) - weight(key, old)
        else:
            self.bytes += len(value) - len(old)
        if table.deadlines and table.deadlines.pop(key, None) is not None:
            self._deadline_count -= 1
        if deadline_ms is not None and value is not None:
            self.set_deadline(table, key, deadline_ms)
        if table.kind in _WATCHED and not (old is None and value is None):
            self.remember(table, self.position, key, value)
            self.position += 1
            self.changed[table.name] = None
        return old is not None

    def set_deadline(self, table: Table, key: bytes, deadline_ms: int) -> None:
        table.deadlines[key] = deadline_ms
        self._deadline_count += 1
        heapq.heappush(self._deadlines, (deadline_ms, table.name, key))
        if len(self._deadlines) > 2 * self._deadline_count + EXPIRED_AT_ONCE:
            self._deadlines = list(set(filter(self._is_live, self._deadlines)))
            heapq.heapify(self._deadlines)

    def remember(self, table: Table, position: int, key: bytes, value: bytes | None) -> None:
        if table.changes is None:
            table.changes = deque()
        table.changes.append((position, key, value))
        self._history.append(table)
        self._history_bytes += len(key) + len(value or b"") + ENTRY_OVERHEAD_BYTES  # `weight`, without a call
        while len(self._history) > HISTORY_CHANGES or self._history_bytes > HISTORY_BYTES:
            oldest = self._history.popleft()
            assert oldest.changes
            position, key, value = oldest.changes.popleft()
            oldest.changes_from, oldest.changes = position + 1, oldest.changes or None
            self._history_bytes -= len(key) + len(value or b"") + ENTRY_OVERHEAD_BYTES

    def history(self) -> list[tuple[str, int, bytes, bytes | None]]:
        changes = {table.name: iter(table.changes) for table in self.all.values() if table.changes}
        return [(table.name, *next(changes[table.name])) for table in self._history]

    def drop(self, table: Table) -> None:
        del self.all[table.name]
        self.bytes -= sum(map(weight_of_all, table.buckets.values()))
        self._deadline_count -= len(table.deadlines)
        if table.changes:
            self._history = deque(other for other in self._history if other is not table)
            self._history_bytes -= sum(weight(key, value or b"") for _, key, value in table.changes)
        self.changed[table.name] = None

    def has_due(self, time_ms: int) -> bool:
        heap = self._deadlines
        while heap and heap[0][0] <= time_ms and not self._is_live(heap[0]):
            heapq.heappop(heap)
        return bool(heap) and heap[0][0] <= time_ms

    def expire(self, time_ms: int) -> None:
        for _ in range(EXPIRED_AT_ONCE):
            if not self.has_due(time_ms):
                break
            _, name, key = heapq.heappop(self._deadlines)
            self.put(self.all[name], key, None)

    def _is_live(self, deadline: tuple[int, str, bytes]) -> bool:
        table = self.all.get(deadline[1])
        return table is not None and table.deadlines.get(deadline[2]) == deadline[0]
