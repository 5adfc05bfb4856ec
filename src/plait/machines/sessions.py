"""What a machine remembers of its clients, so that a command which comes twice takes effect once."""

from collections import OrderedDict
from collections.abc import Callable, Iterator

from msgspec import Raw, Struct

from plait.errors import Error, Invalid, TooLarge, UnknownProducer
from plait.machines.machine import Step
from plait.wire.messages import MAX_OPEN_COMMANDS, Failure, Once

SESSION_IDLE_MS = 10 * 60_000
MAX_SESSIONS = 100_000


class Session(Struct, array_like=True, gc=False):
    client: int
    known_from: int  # the client's commands that were first sent at this tail or later are all known
    floor: int = 0
    last_ms: int = 0
    last_position: int = 0


class Receipt(Struct, array_like=True, gc=False):
    """A result in a snapshot."""

    client: int
    sequence: int
    result: Raw
    failure: Failure | None


class Sessions:
    def __init__(self) -> None:
        self.known_from = 0  # for a client without a session
        self.all: OrderedDict[int, Session] = OrderedDict()  # the longest idle first
        self._results: dict[int, dict[int, object]] = {}  # by client and sequence

    def apply(self, once: Once, step: Step, work: Callable[[], object]) -> object:
        """What `work` returns, or returned the first time."""
        session = self.all.get(once.client) or Session(once.client, self.known_from)
        results = self._results.get(once.client, {})
        if once.sequence in results:
            return results[once.sequence]
        if once.sequence < session.floor:
            return Invalid("this is a late copy of a command that its client has done with")
        if once.since < session.known_from:
            return UnknownProducer("the server no longer remembers what this client has sent")
        if once.floor > session.floor:
            passed = range(session.floor, once.floor)
            for sequence in passed if len(passed) <= len(results) else [s for s in results if s < once.floor]:
                results.pop(sequence, None)
            session.floor = once.floor
        if len(results) >= MAX_OPEN_COMMANDS:
            return TooLarge(f"a client may have at most {MAX_OPEN_COMMANDS} commands open")
        session.last_ms, session.last_position = step.time_ms, step.position
        self.all[once.client], self._results[once.client] = session, results
        self.all.move_to_end(once.client)
        result = results[once.sequence] = work()
        return result

    def expire(self, time_ms: int) -> None:
        while (oldest := next(iter(self.all.values()), None)) and (
            len(self.all) > MAX_SESSIONS or oldest.last_ms + SESSION_IDLE_MS <= time_ms
        ):
            self.known_from = max(self.known_from, oldest.last_position + 1)
            del self.all[oldest.client]
            self._results.pop(oldest.client, None)

    def receipts(self, encode: Callable[[object], bytes]) -> Iterator[Receipt]:
        """As of this call, though they are made as they are taken."""
        copies = [(client, list(results.items())) for client, results in self._results.items()]
        return (
            Receipt(client, sequence, Raw(encode(None)), Failure.of(result))
            if isinstance(result, Error)
            else Receipt(client, sequence, Raw(encode(result)), None)
            for client, results in copies
            for sequence, result in results
        )

    def restore(self, receipt: Receipt) -> None:
        result = receipt.failure.error() if receipt.failure else receipt.result.copy()
        self._results.setdefault(receipt.client, {})[receipt.sequence] = result
