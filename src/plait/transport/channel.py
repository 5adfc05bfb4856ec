"""Keeps a connection to one of some servers, and makes calls over it until they are answered."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import nullcontext, suppress
from copy import copy
from typing import Any, TypeVar, cast

from plait.errors import Denied, Error, Invalid, NotNow, OutcomeUnknown, Unavailable, in_doubt
from plait.runtime.seams import Runtime
from plait.transport.link import Link
from plait.transport.login import Credentials
from plait.transport.trouble import Cause, Trouble, advice_on
from plait.wire.address import Address
from plait.wire.messages import Call, Ping, Pong, Reply

FIRST_RETRY_SECONDS = 0.01
MAX_RETRY_SECONDS = 0.25
MAX_PATIENCE_SECONDS = 2.5
PATIENCE_WITH_A_CHOICE_SECONDS = 0.5  # when there is another server to turn to
HEAD_START_SECONDS = 0.2
MAX_OPEN_CALLS = 500
_LOST = object()

T = TypeVar("T")
# Looks at who has answered, and returns why it will not do, if it will not.
Greeting = Callable[[Pong], str | None]
Locate = Callable[[], Awaitable[Address]]


class Closed(Invalid):
    def __init__(self) -> None:
        super().__init__("the client is closed")


class Channel:
    """`on_change` is called when a link is made, and when every address has been tried in vain.

    With `locate`, it has no addresses of its own, and asks for one before each attempt to connect.
    With `credentials` it is a client's, and its calls raise Denied if the servers will not let it in.
    """

    def __init__(
        self,
        runtime: Runtime,
        addresses: Iterable[Address],
        timeout: float,
        greet: Greeting = lambda pong: None,
        on_change: Callable[[], object] = lambda: None,
        locate: Locate | None = None,
        credentials: Credentials | None = None,
    ) -> None:
        self._credentials = credentials
        self._refusal: Denied | None = None  # in this round of attempts
        self._locate = locate
        self._unlocated: Error | None = None
        self._runtime = runtime
        self.timeout = timeout
        self._greet = greet
        self._on_change = on_change
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._on_link: dict[Callable[[], object], None] = {}
        self._turns = asyncio.Semaphore(MAX_OPEN_CALLS)
        self._connecting = False
        self._trouble: dict[Address, Trouble] = {}  # the addresses, in the order in which to try them
        self.link: Link | None = None
        self.unreachable = False
        self.denied: Denied | None = None  # why it is unreachable, if waiting will not help
        self.closed = False
        self.learn(addresses)

    def learn(self, addresses: Iterable[Address]) -> None:
        for address in addresses:
            self._trouble.setdefault(address, Trouble())

    def addresses(self) -> list[Address]:
        return list(self._trouble)

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run a task that ends, at the latest, with the channel."""
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def start(self, work: Callable[[], Coroutine[Any, Any, object]]) -> None:
        if not self.closed:
            self.spawn(work())

    def when_linked(self, callback: Callable[[], object]) -> None:
        """Connect, and call back once there is a link or the channel is closed."""
        self._on_link[callback] = None
        if not (self._connecting or self.closed):
            self._connecting = True
            self.spawn(self._connect())

    def stop_waiting(self, callback: Callable[[], object]) -> None:
        self._on_link.pop(callback, None)

    def turn_away(self, link: Link | None, reason: str) -> None:
        """Give up on a server that cannot serve now, if there is another."""
        if link and link is self.link and self._has_a_choice():
            link.drop(reason)

    def troubles(self) -> str:
        return "; ".join(f"{address} ({trouble.words})" for address, trouble in self._trouble.items())

    def unavailable(self) -> Unavailable:
        if isinstance(self._unlocated, Unavailable):
            return self._unlocated
        if self.link:
            message = f"{self.link.address} is slow, and did not answer in time; `plait status` may say why"
            return Unavailable(message, "replicas")
        return Unavailable(f"cannot reach Plait at {self.troubles()}{advice_on(self._trouble.values())}")

    async def call(
        self,
        request: Call[Reply],
        *,
        changes: bool = False,
        timeout: float | None = None,
        waits: float = 0,
        doubts: list[object] | None = None,
    ) -> Reply:
        """Every request is safe to repeat. Unanswered, one that `changes` things has an unknown outcome.

        `waits` is how many seconds the server may hold it on purpose. `doubts` gains an item for each
        attempt that may have taken effect unanswered.
        """
        doubts = [] if doubts is None else doubts
        sending = False
        cause: Error | None = None
        delay = FIRST_RETRY_SECONDS
        try:
            async with (
                nullcontext() if waits else self._turns,
                asyncio.timeout((timeout or self.timeout) + waits),
            ):
                while True:
                    link = await self._linked()
                    sending = True
                    reply = await _exchange(link, request)
                    sending = False
                    if reply is _LOST or isinstance(reply, OutcomeUnknown):
                        doubts.append(reply)
                    if isinstance(reply, NotNow | OutcomeUnknown):
                        cause = reply
                        if isinstance(reply, OutcomeUnknown) or reply.another_server_may_help:
                            self.turn_away(link, str(reply))
                    elif reply is not _LOST:
                        break
                    await asyncio.sleep(delay)
                    delay = min(2 * delay, MAX_RETRY_SECONDS)
        except TimeoutError:
            reply = cause if cause and not self.unreachable else self.unavailable()
        except (Closed, Denied) as end:
            reply = end
        if changes and (doubts or sending) and isinstance(reply, Unavailable | Closed | Denied):
            raise in_doubt(reply)
        if isinstance(reply, Error):
            raise reply
        return cast(Reply, reply)

    async def ask(self, request: Call[Reply]) -> Reply:
        """One attempt, for a caller that has other servers to ask."""
        reply = _LOST
        with suppress(TimeoutError, Closed):
            async with asyncio.timeout(self.timeout):
                reply = await _exchange(await self._linked(), request)
        if reply is _LOST:
            raise NotNow(f"no answer from {self.troubles()}", "replicas")
        if isinstance(reply, Error):
            raise reply
        return cast(Reply, reply)

    def shut(self) -> None:
        self.closed = True
        if self.link:
            self.link.drop("the client is closed")
        self._tell_waiters()
        for task in self._tasks:
            task.cancel()

    async def close(self) -> None:
        self.shut()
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
            if self.denied and not self.link:
                raise copy(self.denied)
        return self.link

    async def _connect(self) -> None:
        delay = FIRST_RETRY_SECONDS
        try:
            while self._on_link:
                self._refusal = None
                if link := await self._first_to_answer():
                    self.link, self.unreachable, self.denied = link, False, None
                    link.on_lost[self._forget_link] = None
                    self._loop.call_soon(self._on_change)
                    return
                self.unreachable, self.denied = True, self._refusal
                self._on_change()
                if self.denied:
                    self._tell_waiters()
                await asyncio.sleep(delay * self._runtime.random.uniform(0.5, 1))
                delay = min(2 * delay, MAX_RETRY_SECONDS)
        except asyncio.CancelledError:
            self.closed = True  # the loop is shutting down, so nothing may start another attempt
            raise
        finally:
            self._connecting = False
            self._tell_waiters()

    async def _first_to_answer(self) -> Link | None:
        """The addresses are tried in turn, but a server that hangs holds up the next only briefly."""
        if self._locate:
            try:
                address, self._unlocated = await self._locate(), None
            except Error as error:
                self._unlocated = error
                self._note_refusal(error)
                return None
            self._trouble = {address: self._trouble.get(address, Trouble())}
        untried = list(self._trouble)
        attempts: list[asyncio.Task[Link | None]] = []
        first = None
        try:
            while not first and (untried or not all(attempt.done() for attempt in attempts)):
                if untried:
                    attempts.append(self.spawn(self._try(untried.pop(0))))
                running = [attempt for attempt in attempts if not attempt.done()]
                head_start = HEAD_START_SECONDS if untried else None
                await asyncio.wait(running, timeout=head_start, return_when=asyncio.FIRST_COMPLETED)
                first = next((link for link in _links(attempts) if not link.lost), None)
        finally:
            for attempt in attempts:
                attempt.cancel()
            for link in _links(attempts):
                if link is not first:
                    link.drop("it is not needed")
        return first

    async def _try(self, address: Address) -> Link | None:
        """A link on which the server has answered once, so that nothing is sent into a dead one."""
        link = Link(address, self._patience_seconds)
        try:
            async with asyncio.timeout(4 * self._patience_seconds()):
                await self._runtime.connect(address.host, address.port, link)
        except (OSError, UnicodeError) as error:
            self._note(address, Trouble.of(error))
            return None
        try:
            reply = await self._introduce(link)
        except BaseException:
            link.drop("the client is closed")
            raise
        self._note_refusal(reply, f"{address}: ")
        if objection := self._greet(reply) if isinstance(reply, Pong) else str(reply):
            link.drop(objection)
        if link.lost:
            self._note(address, Trouble(link.lost, Cause.SILENCE if reply is _LOST else Cause.OBJECTION))
            return None
        return link

    async def _introduce(self, link: Link) -> object:
        if self._credentials:
            steps, reply = self._credentials.steps(link.address, self._runtime), None
            try:
                while True:
                    reply = await _exchange(link, steps.send(reply))
            except StopIteration:
                pass
            except Error as error:
                return error
        return await _exchange(link, Ping())

    def _note_refusal(self, reply: object, source: str = "") -> None:
        if self._credentials and isinstance(reply, Denied):
            self._refusal = Denied(f"{source}{reply}")

    def _has_a_choice(self) -> bool:
        return len(self._trouble) > 1 or self._locate is not None

    def _patience_seconds(self) -> float:
        most = PATIENCE_WITH_A_CHOICE_SECONDS if self._has_a_choice() else MAX_PATIENCE_SECONDS
        return min(self.timeout / 8, most)

    def _note(self, address: Address, trouble: Trouble) -> None:
        del self._trouble[address]  # so that the others are tried first
        self._trouble[address] = trouble

    def _forget_link(self) -> None:
        assert self.link
        self._note(self.link.address, Trouble(self.link.lost or ""))
        self.link = None

    def _tell_waiters(self) -> None:
        waiters, self._on_link = self._on_link, {}
        for callback in waiters:
            callback()


def _links(attempts: list[asyncio.Task[Link | None]]) -> list[Link]:
    return [link for task in attempts if task.done() and not task.cancelled() and (link := task.result())]


async def _exchange(link: Link, request: Call[Any]) -> object:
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
