"""Decides what to send and what each reply means. It does no I/O, so any one thread can drive it."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from plait.client.bulk import Slice
from plait.client.delivery import Delivery
from plait.client.lane import MAX_UNANSWERED_BATCHES, Batch, Item, Lane
from plait.client.route import Placement, Route
from plait.errors import Conflict, Error, NotFound, OutcomeUnknown, Unavailable, UnknownProducer
from plait.runtime.seams import Runtime
from plait.wire import messages as m

REQUEST_BYTES = 1 << 20
MAX_LOOKUPS_IN_FLIGHT = 256


class Flight(NamedTuple):
    """A request to send, and what to call with its reply or refusal."""

    request: m.Request[Any]
    land: Callable[[Any], None]


class Producer:
    def __init__(
        self, runtime: Runtime, placement: Placement | None, on_failure: Callable[[Item, Exception], None]
    ) -> None:
        self._runtime = runtime
        self._placement = placement
        self._on_failure = on_failure
        self._routes: dict[str, Route] = {}
        self._unplaced: dict[Route, None] = {}  # those with items that are in no lane
        self._active: dict[Lane, None] = {}  # those with items, least recently served first
        self._appends_in_flight = 0
        self._lookups_in_flight = 0
        self._tail = 0
        self._layout = 0
        self.replies = 0
        self.settled_bytes = 0

    @property
    def idle(self) -> bool:
        return not (self._active or self._unplaced or self._appends_in_flight or self._lookups_in_flight)

    def submit(self, items: Iterable[Item]) -> None:
        name = None
        for item in items:
            if item.topic is not name:
                name = item.topic
                route = self._routes.get(name)
                if route is None:
                    route = self._routes[name] = Route(name, self._placement, self._runtime.random)
                self._unplaced[route] = None
            assert route
            if type(item) is Slice and item.bulk.error:  # the rest of its call has stopped
                self._fail([item], item.bulk.error)
            else:
                route.waiting.append(item)

    def unsettled(self) -> list[Delivery]:
        """The sends that have no outcome yet."""
        items = [item for lane in self._active for item in lane.items()]
        items += [item for route in self._unplaced for item in (*route.returned, *route.waiting)]
        return [item for item in items if isinstance(item, Delivery)]

    def next_flight(self) -> Flight | None:
        for route in list(self._unplaced):
            if route.known:
                del self._unplaced[route]
                route.place(self._active, self._fail)
            elif (
                not route.looking_up
                and self._lookups_in_flight < MAX_LOOKUPS_IN_FLIGHT
                and route.is_drained()
            ):
                route.looking_up = True
                self._lookups_in_flight += 1
                return Flight(m.DescribeTopics(route.name, create=True), partial(self._looked_up, route))
        if not self._active or self._appends_in_flight == MAX_UNANSWERED_BATCHES:
            return None
        sent: list[tuple[Lane, Batch]] = []
        size, now_ms = 0, self._runtime.now_ms()
        for lane in self._active:
            if batch := lane.next_batch(self._tail, now_ms):
                sent.append((lane, batch))
                size += len(batch.message.data)
                if size >= REQUEST_BYTES or len(sent) == m.MAX_BATCHES_PER_APPEND:
                    for served, _ in sent:  # the others go first next time
                        self._active[served] = self._active.pop(served)
                    break
        if not sent:
            return None
        self._appends_in_flight += 1
        return Flight(m.Append([batch.message for _, batch in sent]), partial(self._appended, sent))

    def disconnected(self) -> None:
        """No flight will land."""
        self._appends_in_flight = self._lookups_in_flight = 0
        for lane in self._active:
            lane.disconnected()
        for route in self._unplaced:
            route.looking_up = False

    def give_up(self, cause: Unavailable) -> None:
        """Fail everything. Call it after `disconnected`."""
        for lane in list(self._active):
            self._fail_lane(lane, cause)
        unplaced, self._unplaced = self._unplaced, {}
        for route in unplaced:
            self._fail(route.take(), cause)

    def _looked_up(self, route: Route, reply: m.Topics | Error) -> None:
        self.replies += 1
        self._lookups_in_flight -= 1
        route.looking_up = False
        if isinstance(reply, Error):
            del self._unplaced[route], self._routes[route.name]
            self._fail(route.take(), reply)
        else:
            self._observe(reply.tail, reply.layout)
            route.learn(reply.topics[0])
            route.place(self._active, self._fail)
            del self._unplaced[route]

    def _observe(self, tail: int, layout: int) -> None:
        self._tail = tail
        if layout != self._layout:
            self._layout = layout
            if self._placement:  # it must see the shard map as it is now
                for route in self._routes.values():
                    route.known = False

    def _appended(self, sent: list[tuple[Lane, Batch]], reply: m.Appended | Error) -> None:
        self.replies += 1
        self._appends_in_flight -= 1
        if isinstance(reply, Error):
            reply = m.Appended([m.Failure.of(reply)] * len(sent), self._tail, self._layout)
        self._observe(reply.tail, reply.layout)
        for (lane, batch), result in zip(sent, reply.results, strict=True):
            if not lane.unanswered or lane.unanswered[0] is not batch:
                continue  # the lane has restarted since
            if isinstance(result, m.Stored):
                lane.answered()
                number = 0
                for item in batch.items:
                    item.succeed(lane.partition, result, number)
                    number += item.count
                    self.settled_bytes += item.size
            else:
                self._refused(lane, batch, result.error())
            if not (lane.queued or lane.unanswered):
                self._active.pop(lane, None)

    def _refused(self, lane: Lane, batch: Batch, error: Error) -> None:
        expected = batch.message.expect_offset
        if isinstance(error, Conflict) and (not batch.in_doubt or (error.next_offset or 0) > (expected or 0)):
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
        del self._active[lane]
        if in_doubt:
            self._fail(sent, OutcomeUnknown(f"the records were sent, and may or may not be stored: {cause}"))
            if not isinstance(cause, Unavailable):
                cause = Unavailable(f"not sent, because the outcome of earlier records is unknown: {cause}")
        else:
            self._fail(sent, cause)
        self._fail(queued, cause)

    def _fail(self, items: list[Item], error: Exception) -> None:
        for item in items:
            self.settled_bytes += item.size
            self._on_failure(item, error)  # first, so that a flush which the failure ends finds it
            item.fail(error)
