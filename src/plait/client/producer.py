"""Decides what to send where, and what each reply means. It does no I/O, so any one thread can drive it."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from plait.client.lane import MAX_UNANSWERED_BATCHES, Batch, Lane
from plait.client.route import ANY_SERVER, Placement, Route
from plait.client.slices import Slice, build_batch
from plait.errors import (
    Conflict,
    Error,
    Moved,
    NotFound,
    NotNow,
    OutcomeUnknown,
    Unavailable,
    UnknownProducer,
)
from plait.runtime.seams import Runtime
from plait.wire import messages as m

REQUEST_BYTES = 1 << 20
MAX_LOOKUPS_IN_FLIGHT = 256
TICKS_BEFORE_LOOKUP = 2  # a server that is this slow to answer may have been replaced


class Flight(NamedTuple):
    """A request to send, and what to call with its reply or refusal."""

    server: str
    request: m.Request[Any]
    land: Callable[[Any], None]


class Producer:
    def __init__(
        self, runtime: Runtime, placement: Placement | None, on_failure: Callable[[Slice, Exception], None]
    ) -> None:
        self._runtime = runtime
        self._placement = placement
        self._on_failure = on_failure
        self._routes: dict[str, Route] = {}
        self._unplaced: dict[Route, None] = {}  # those with items that are in no lane
        self._stale: dict[Route, int] = {}  # those whose homes may have moved, and as of which layout
        self._looking_up: set[Route] = set()
        self._active: dict[Lane, None] = {}  # those with items, least recently served first
        self._in_flight: Counter[str] = Counter()  # appends, by server
        self._tail = 0
        self._layout = 0
        self.unsettled_bytes = 0

    @property
    def idle(self) -> bool:
        return not (self._active or self._unplaced or self._looking_up or any(self._in_flight.values()))

    def submit(self, items: Iterable[Slice]) -> None:
        for item in items:
            route = self._routes.get(item.topic)
            if route is None:
                route = self._routes[item.topic] = Route(item.topic, self._placement, self._runtime.random)
            self._unplaced[route] = None
            self.unsettled_bytes += item.size
            if error := item.owner.stopped_by:
                self._fail([item], error)
            else:
                route.waiting.append(item)
                if item.partition:
                    route.expect(item.partition + 1)

    def topic_has(self, name: str, partitions: int) -> None:
        """This only raises a flag, so it need not be called by the thread that drives."""
        if route := self._routes.get(name):
            route.expect(partitions)

    def only_batch(self, item: Slice) -> m.OutgoingBatch | None:
        """For a caller that sends a transaction's one item itself. It needs no baton: nothing changes."""
        if not ((route := self._routes.get(item.topic)) and (place := route.only_place(item))):
            return None
        return m.OutgoingBatch(
            *place, memoryview(build_batch([item], 0, 0, self._runtime.now_ms())), self._tail
        )

    def unsettled(self) -> list[Slice]:
        items = [item for lane in self._active for item in lane.items()]
        return items + [item for route in self._unplaced for item in (*route.returned, *route.waiting)]

    def next_flight(self, linked: Callable[[str], bool]) -> Flight | None:
        """`linked` is asked about each server for which there is something to send."""
        for route in list(self._unplaced):
            if route.known:
                self._place(route)
            elif route.is_drained() and (flight := self._lookup(route, linked)):
                return flight
        for route in list(self._stale):
            if route.is_drained() and route not in self._unplaced:
                del self._stale[route]
                route.known = False
            elif flight := self._lookup(route, linked):
                return flight
        return self._append(linked) if self._active else None

    def disconnected(self, server: str) -> None:
        """No flight to this server will land."""
        self._in_flight.pop(server, None)
        for lane in self._active:
            if lane.server == server:
                lane.send_again()
        if server == ANY_SERVER:
            self._looking_up.clear()

    def unreachable(self, server: str) -> None:
        for lane in self._active:
            if lane.server == server:
                self._doubt(lane)

    def tick(self, limit: float, cause: Callable[[str], Error]) -> None:
        """Fail whatever has made no progress for more than `limit` ticks."""
        for lane in list(self._active):
            lane.silent_ticks += 1
            if lane.silent_ticks > limit:
                lane.send_again()
                told = lane.cause or self._routes[lane.topic].cause
                self._fail_lane(lane, told if told and limit else cause(lane.server or ANY_SERVER))
            elif lane.silent_ticks >= TICKS_BEFORE_LOOKUP and lane.server != ANY_SERVER:
                self._doubt(lane)
        for route in list(self._unplaced):
            route.silent_ticks += route.is_drained()
            if route.silent_ticks > limit:
                del self._unplaced[route]
                route.silent_ticks = 0
                self._fail(route.take(), route.cause if route.cause and limit else cause(ANY_SERVER))

    def _place(self, route: Route) -> None:
        del self._unplaced[route]
        route.silent_ticks = 0
        route.place(self._active, self._fail)

    def _doubt(self, lane: Lane, layout: int | None = None) -> None:
        """If a refusal's `layout` is newer than the route's, the lookup must not wait for one newer still."""
        route = self._routes[lane.topic]
        self._stale.setdefault(route, route.layout if layout is None else min(layout, route.layout))

    def _lookup(self, route: Route, linked: Callable[[str], bool]) -> Flight | None:
        if (
            route in self._looking_up
            or len(self._looking_up) >= MAX_LOOKUPS_IN_FLIGHT
            or not linked(ANY_SERVER)
        ):
            return None
        self._looking_up.add(route)
        request = m.FindTopic(route.name, self._stale.get(route), create=route.is_drained())
        return Flight(ANY_SERVER, request, partial(self._looked_up, route))

    def _append(self, linked: Callable[[str], bool]) -> Flight | None:
        sent: list[tuple[Lane, Batch, int]] = []
        server, full = None, set()
        size, now_ms = 0, self._runtime.now_ms()
        for lane in self._active:
            if lane.server is None:
                self._doubt(lane)
                continue
            if lane.server != server:
                if sent or lane.server in full:
                    continue
                if self._in_flight[lane.server] == MAX_UNANSWERED_BATCHES or not linked(lane.server):
                    full.add(lane.server)
                    continue
                server = lane.server
            if batch := lane.next_batch(self._tail, now_ms):
                sent.append((lane, batch, lane.round))
                size += len(batch.message.data)
                if size >= REQUEST_BYTES or len(sent) == m.MAX_BATCHES_PER_APPEND:
                    for served, _, _ in sent:  # the others go first next time
                        self._active[served] = self._active.pop(served)
                    break
        if server is None or not sent:
            return next(filter(None, (self._lookup(route, linked) for route in self._stale)), None)
        self._in_flight[server] += 1
        request = m.Append([batch.message for _, batch, _ in sent])
        return Flight(server, request, partial(self._appended, server, sent))

    def _looked_up(self, route: Route, reply: m.Topics | Error) -> None:
        self._looking_up.discard(route)
        self._stale.pop(route, None)
        if isinstance(reply, NotNow | OutcomeUnknown):
            route.cause = reply if isinstance(reply, NotNow) else NotNow(str(reply), "sequencer")
            self._stale[route] = route.layout
        elif isinstance(reply, NotFound):
            route.abandon()
        elif isinstance(reply, Error):
            self._unplaced.pop(route, None)
            self._fail(route.take(), reply)
        else:
            self._observe(reply.tail, reply.layout)
            route.learn(reply)
            if route.known and route in self._unplaced:
                self._place(route)

    def _observe(self, tail: int, layout: int) -> None:
        self._tail = max(self._tail, tail)
        if layout > self._layout:
            self._layout = layout
            if self._placement:  # it must see the shard map as it is now
                for route in self._routes.values():
                    route.known = False

    def _appended(self, server: str, sent: list[tuple[Lane, Batch, int]], reply: m.Appended | Error) -> None:
        self._in_flight[server] -= 1
        if isinstance(reply, Error):
            reply = m.Appended([m.Failure.of(reply)] * len(sent), self._tail, self._layout)
        self._observe(reply.tail, reply.layout)
        for (lane, batch, round_), result in zip(sent, reply.results, strict=True):
            if lane.round != round_:
                continue  # the lane has begun again since
            if isinstance(result, m.Stored) and lane.unanswered[0] is batch:
                lane.answered()
                self._routes[lane.topic].expect(result.partitions)
                number = 0
                for item in batch.items:
                    item.owner.succeed(item, lane.partition, result, number)
                    number += len(item.values)
                    self.unsettled_bytes -= item.size
            else:
                self._refused(
                    lane, batch, result.error() if isinstance(result, m.Failure) else None, reply.layout
                )
            if not (lane.queued or lane.unanswered):
                self._active.pop(lane, None)

    def _refused(self, lane: Lane, batch: Batch, error: Error | None, layout: int) -> None:
        expected = batch.message.expect_offset
        if error is None or lane.unanswered[0] is not batch or isinstance(error, NotNow | OutcomeUnknown):
            batch.in_doubt |= error is None or isinstance(error, OutcomeUnknown)
            if lane.unanswered[0] is batch and error and not isinstance(error, Moved):
                lane.cause = error if isinstance(error, NotNow) else NotNow(str(error), "replicas")
            if lane.bounced():
                self._doubt(lane, layout)
        elif isinstance(error, Conflict) and (
            not batch.in_doubt or (error.next_offset or 0) > (expected or 0)
        ):
            lane.conflicted()  # once the offset has passed, no stray copy of the batch can be stored either
            self._fail(batch.items, error)
        elif batch.in_doubt:
            self._fail_lane(lane, error)
        elif isinstance(error, UnknownProducer):
            lane.queued.extendleft(reversed(lane.restart()))
        elif isinstance(error, NotFound):  # the topic was deleted, and an append makes it anew
            route = self._routes[lane.topic]
            route.known = False
            route.returned += [*lane.restart(), *lane.queued]
            lane.queued.clear()
            self._unplaced[route] = None
        else:
            self._fail_lane(lane, error)

    def _fail_lane(self, lane: Lane, cause: Error) -> None:
        """What is queued fails too, so that the records that were stored have no hole between them."""
        in_doubt = bool(lane.unanswered) and lane.unanswered[0].in_doubt
        sent, queued = lane.restart(), list(lane.queued)
        lane.queued.clear()
        lane.silent_ticks, lane.cause = 0, None
        del self._active[lane]
        if in_doubt:
            unknown = OutcomeUnknown(f"the records were sent, and may or may not be stored: {cause}")
            unknown.__cause__ = cause
            self._fail(sent, unknown)
            if not isinstance(cause, Unavailable):
                cause = Unavailable(f"not sent, because the outcome of earlier records is unknown: {cause}")
        else:
            self._fail(sent, cause)
        self._fail(queued, cause)

    def _fail(self, items: list[Slice], error: Exception) -> None:
        for item in items:
            self.unsettled_bytes -= item.size
            if item.writer and not item.writer.failure:
                item.writer.failure = error
            self._on_failure(item, error)  # first, so that a flush which the failure ends finds it
            item.owner.fail(item, error)
