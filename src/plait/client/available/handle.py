"""What every available object's handle has, and what its client remembers of the object."""

from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, ClassVar, Literal, get_args

from plait.available import messages as m
from plait.available.causality import Cell, Context, join
from plait.client.available.courier import Answer, Courier
from plait.client.objects.values import as_name
from plait.client.session import Session
from plait.client.values import as_natural
from plait.clocks.hybrid import HybridTime
from plait.errors import Invalid

CHUNK_BYTES = 256 << 10

Protect = Literal["writes", "reads", "both"]


class View:
    """What one process has seen of one object."""

    def __init__(self, session: Session, name: str) -> None:
        self.reset()

    def reset(self) -> None:
        self.needs = Context()  # a server that lacks any of this would show an older state
        self.stamp: HybridTime | None = None
        self.shares: Cell = ()  # of a counter, with their context
        self.seen = Context()

    def note(self, answer: Answer) -> m.Result:
        result, reply = answer
        if result.time:
            self.needs = self.needs.merge(Context(result.time)).merge(reply.forgotten)
        return result

    def note_stamp(self, stamp: HybridTime | None) -> None:
        if stamp and (self.stamp is None or stamp > self.stamp):
            self.stamp = stamp

    def count(self, answer: Answer) -> int:
        """A counter is small, so the client merges it as a replica would, and never has to wait."""
        result, reply = answer
        self.shares = join(self.shares, self.seen, result.cells[0], reply.seen)
        self.seen = self.seen.merge(reply.seen)
        return sum(map(m.number_of, self.shares))


class Handle:
    KIND: ClassVar[m.Kind]

    def __init__(self, session: Callable[[], Session], name: str, min_servers: int, protect: Protect) -> None:
        self.name = as_name(name)
        if not (min_servers := as_natural("min_servers", min_servers)):
            raise Invalid("min_servers must be at least 1")
        if protect not in get_args(Protect):
            raise Invalid(f"protect is 'writes', 'reads' or 'both', not {protect!r:.100}")
        self._session = session
        self._to_write = m.Target(self.KIND, self.name, 1 if protect == "reads" else min_servers)
        self._to_read = m.Target(self.KIND, self.name, 1 if protect == "writes" else min_servers)
        self._object = self._to_read.object

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"

    async def accept_older(self) -> None:
        """Forget what this client has seen of the object, and go on with what the servers in reach have."""
        self._view().reset()

    def _view(self) -> View:
        """Found anew for each call, since a forked child has its own."""
        return self._session().part(View, self._object)

    async def _call(self, operation: m.Operation) -> Answer:
        return await self._session().part(Courier, "").call(operation)

    async def _pages(self) -> AsyncIterator[m.Result]:
        view, after = self._view(), None
        while True:
            page = view.note(await self._call(m.Scan(self._to_read, after, view.needs.time)))
            yield page
            if (after := page.more_after) is None:
                return

    async def _remove(self, keys: list[bytes], replacing: list[Any] | None = None) -> None:
        view = self._view()
        for chunk in chunks(keys):
            view.note(await self._call(m.Remove(self._to_write, chunk, replacing, view.needs.time)))


def chunks(keys: list[bytes]) -> Iterator[list[bytes]]:
    start = size = 0
    for end, key in enumerate(keys):
        if size >= CHUNK_BYTES or end - start == m.MAX_KEYS_PER_CALL:
            yield keys[start:end]
            start, size = end, 0
        size += len(key)
    if keys:
        yield keys[start:]
