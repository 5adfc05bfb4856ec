"""Gathers the ops of all a client's tasks and threads into requests. One is in flight at a time."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from copy import copy
from typing import Any, TypeVar

from msgspec import Raw

from plait.client import machines
from plait.errors import Corrupt, Denied, Error, OutcomeUnknown, TooLarge, Unavailable, in_doubt
from plait.transport.channel import Channel, Closed
from plait.wire.objects import Op, Read, ReadIf, Results

REQUEST_BYTES = 256 << 10
MAX_OP_BYTES = (1 << 20) - 4096
ITEM_OVERHEAD_BYTES = 16

T = TypeVar("T")
_Pending = tuple[Raw, asyncio.Future[Any], Op]


def encoded(op: object) -> Raw:
    data = machines.encoded(op)
    if len(data) > MAX_OP_BYTES:
        raise TooLarge(f"the change has {len(data)} bytes; the limit is {MAX_OP_BYTES}")
    return data


def misfit(op: Op) -> Error:
    error = Corrupt(f"a reply does not fit its {type(op).__name__}")
    return error if isinstance(op, Read | ReadIf) else in_doubt(error)


def in_requests(items: list[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    """Cut into lists that each fit a request."""
    first = size = 0
    for at, item in enumerate(items):
        if (size := size + size_of(item) + ITEM_OVERHEAD_BYTES) > REQUEST_BYTES and at > first:
            yield items[first:at]
            first, size = at, size_of(item)
    if items:
        yield items[first:]


class Batcher:
    """Ops are applied in the order given. Cancelling an op's future does not withdraw it."""

    def __init__(self, channel: Channel, send: Callable[[list[Any]], Awaitable[Results]]) -> None:
        self._channel = channel
        self._send = send
        self._loop = asyncio.get_running_loop()
        self._queue: deque[_Pending] = deque()
        self._sent: list[_Pending] = []
        self._busy = False

    def add(self, op: Op) -> asyncio.Future[Any]:
        if self._channel.closed:
            raise Closed
        result: asyncio.Future[Any] = self._loop.create_future()
        self._queue.append((encoded(op), result, op))
        if not self._busy:
            self._busy = True
            self._channel.spawn(self._drain()).add_done_callback(self._drained)
        return result

    async def _drain(self) -> None:
        queue, singly = self._queue, 0
        while queue:
            size, room = 0, 0 if singly else REQUEST_BYTES
            singly = max(singly - 1, 0)
            while queue and (not size or size + len(queue[0][0]) <= room):
                self._sent.append(queue.popleft())
                size += len(self._sent[-1][0])
            try:
                self._land(await self._send([data for data, _, _ in self._sent]))
            except Error as error:
                if isinstance(error, Denied) and len(self._sent) > 1:  # it may be for only one of them
                    singly, sent, self._sent = len(self._sent), self._sent, []
                    queue.extendleft(reversed(sent))
                self._fail(error)
            await asyncio.sleep(0)  # the callers that have just been woken may add to the next request
        self._busy = False

    def _land(self, reply: Results) -> None:
        sent, self._sent = self._sent, []
        for number, failure in reply.failures.items():
            if not sent[number][1].done():
                sent[number][1].set_exception(failure.error())
        for (_, future, op), result in zip(sent, reply.results, strict=False):
            if future.done():
                continue
            if op.fits(result):
                future.set_result(result)
            else:
                future.set_exception(misfit(op))
        self._queue.extendleft(reversed(sent[len(reply.results) :]))

    def _fail(self, error: Error) -> None:
        """In an outage, those that waited behind it have waited long enough too."""
        failed, self._sent = [(future, error) for _, future, _ in self._sent], []
        if isinstance(error, Unavailable | OutcomeUnknown):
            unsent = error if isinstance(error, Unavailable) else Unavailable(f"not sent, because {error}")
            failed += [(future, unsent) for _, future, _ in self._queue]
            self._queue.clear()
        for future, cause in failed:
            if not future.done():
                future.set_exception(copy(cause))

    def _drained(self, task: asyncio.Task[None]) -> None:
        if task.cancelled() or task.exception():
            self._busy = False
            self._fail(OutcomeUnknown("the client was closed before the answer came"))
        if not task.cancelled():
            task.result()
