"""Produce: hands a request's batches to the log, and tells the client what became of them."""

from collections.abc import Sequence

from plait.errors import Error
from plait.log.append import Outcome
from plait.log.state import State
from plait.server.connection import Connection
from plait.wire.kafka import produce
from plait.wire.kafka.codes import Code, Refusal

_NO_REPLY = 0
_ACKS = (-1, _NO_REPLY, 1)  # 1 waits as long as -1 does: no setting weakens an acknowledgement


def serve(state: State, connection: Connection, version: int, correlation: int, frame: memoryview) -> None:
    request = produce.decode_request(frame)

    def send(results: Sequence[produce.Result]) -> None:
        connection.send((produce.encode_reply(version, correlation, request, results),))

    def start_of(key: int) -> int:
        return partition.start_offset if (partition := state.partitions.get(key)) else 0

    def reply(outcomes: list[Outcome]) -> None:
        if request.acks != _NO_REPLY:
            send([o if isinstance(o, Error) else (o.offset, start_of(o.key)) for o in outcomes])
        elif error := next((outcome for outcome in outcomes if isinstance(outcome, Error)), None):
            # The only way to tell such a producer that something is wrong.
            connection.abort(f"a batch sent with acks=0 was refused: {error}")

    async def refuse() -> None:
        refusal = Refusal(Code.INVALID_REQUIRED_ACKS, f"acks must be 0, 1 or all, not {request.acks}")
        send([refusal] * len(request.batches))

    if request.acks in _ACKS:
        connection.append(frame, request.batches, reply)
    else:
        connection.call(frame, refuse, exclusive=True)
