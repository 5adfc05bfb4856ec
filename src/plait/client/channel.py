"""Keeps a connection to one of the servers, and makes calls over it until they are answered."""

import asyncio
import os
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from typing import Any, TypeVar, cast

from plait.client.link import Link
from plait.errors import Error, Invalid, OutcomeUnknown, Unavailable
from plait.runtime.seams import Runtime
from plait.wire.address import Address
from plait.wire.messages import Reply, Request, Tail

FIRST_RETRY_SECONDS = 0.01
MAX_RETRY_SECONDS = 0.25
MAX_PATIENCE_SECONDS = 2.5
_LOST = object()

T = TypeVar("T")


class Closed(Invalid):
    def __init__(self) -> None:
        super().__init__("the client is closed")


class Channel:
    def __init__(self, runtime: Runtime, addresses: Sequence[Address], timeout: float) -> None:
        self._runtime = runtime
        self._addresses = addresses
        self.timeout = timeout
        self._patience_seconds = min(timeout / 8, MAX_PATIENCE_SECONDS)
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._on_link: dict[Callable[[], object], None] = {}
        self._connecting = False
        self._trouble = dict.fromkeys(addresses, "it does not answer")
        self.link: Link | None = None
        self.closed = False

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run a task that ends, at the latest, with the channel."""
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def when_linked(self, callback: Callable[[], object]) -> None:
        """Connect, and call back once there is a link or the channel is closed."""
        self._on_link[callback] = None
        if not self._connecting:
            self._connecting = True
            self.spawn(self._connect())

    def stop_waiting(self, callback: Callable[[], object]) -> None:
        self._on_link.pop(callback, None)

    def unavailable(self) -> Unavailable:
        if self.link:
            return Unavailable(
                f"{self.link.address} did not answer in time; `plait status` may say why", "replicas"
            )
        troubles = "; ".join(f"{address} ({trouble})" for address, trouble in self._trouble.items())
        return Unavailable(f"cannot reach Plait at {troubles}; is `plait serve` running there?")

    async def call(
        self, request: Request[Reply], *, changes: bool = False, timeout: float | None = None
    ) -> Reply:
        """Every request is safe to repeat. If one that `changes` things times out, its outcome is unknown."""
        sent = 0
        try:
            async with asyncio.timeout(self.timeout if timeout is None else timeout):
                while True:
                    link = await self._linked()
                    sent += 1
                    if (reply := await _exchange(link, request)) is not _LOST:
                        break
                    await asyncio.sleep(FIRST_RETRY_SECONDS)
        except TimeoutError:
            reply, sent = self.unavailable(), sent + 1
        if changes and sent > 1 and isinstance(reply, Unavailable):
            raise OutcomeUnknown(f"the change was sent, and may or may not be made: {reply}")
        if isinstance(reply, Error):
            raise reply
        return cast(Reply, reply)

    async def close(self) -> None:
        self.closed = True
        if self.link:
            self.link.drop("the client is closed")
        self._tell_waiters()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _linked(self) -> Link:
        while not self.link:
            if self.closed:
                raise Closed
            linked = asyncio.Event()
            self.when_linked(linked.set)
            try:
                await linked.wait()
            finally:
                self.stop_waiting(linked.set)
        return self.link

    async def _connect(self) -> None:
        delay = FIRST_RETRY_SECONDS
        try:
            while self._on_link:
                for address in self._addresses:
                    if link := await self._try(address):
                        self.link = link
                        link.on_lost[self._forget_link] = None
                        return
                await asyncio.sleep(delay * self._runtime.random.uniform(0.5, 1))
                delay = min(2 * delay, MAX_RETRY_SECONDS)
        finally:
            self._connecting = False
            self._tell_waiters()

    async def _try(self, address: Address) -> Link | None:
        """A link on which the server has answered once, so that nothing is sent into a dead one."""
        link = Link(address, self._patience_seconds)
        try:
            async with asyncio.timeout(4 * self._patience_seconds):
                await self._runtime.connect(address.host, address.port, link)
        except (OSError, UnicodeError) as error:
            number = getattr(error, "errno", None) or 0
            self._trouble[address] = (
                os.strerror(number) if number > 0 else str(error) or "timed out"
            ).lower()
            return None
        try:
            reply = await _exchange(link, Tail())
        except BaseException:
            link.drop("the client is closed")
            raise
        if isinstance(reply, Error):
            link.drop(str(reply))
        if link.lost:
            self._trouble[address] = link.lost
            return None
        return link

    def _forget_link(self) -> None:
        assert self.link
        self._trouble[self.link.address] = self.link.lost or ""
        self.link = None

    def _tell_waiters(self) -> None:
        waiters, self._on_link = self._on_link, {}
        for callback in waiters:
            callback()


async def _exchange(link: Link, request: Request[Any]) -> object:
    """The reply, the refusal, or _LOST."""
    if link.lost:
        return _LOST
    answer: asyncio.Future[object] = asyncio.get_running_loop().create_future()

    def land(reply: object = _LOST) -> None:
        with suppress(asyncio.InvalidStateError):  # cancelled, or answered just before the loss
            answer.set_result(reply)

    link.on_lost[land] = None
    try:
        link.send(request, land)
        return await answer
    finally:
        del link.on_lost[land]
