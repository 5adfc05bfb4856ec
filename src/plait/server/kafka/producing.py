"""Produce: hands a request's batches to the log, and tells the client what became of them."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import islice

from plait.errors import Error, Invalid
from plait.log.append import Outcome
from plait.log.state import State
from plait.server.access import kafka as access
from plait.server.access.permit import Forbidden
from plait.server.connection import Connection
from plait.wire import records
from plait.wire.kafka import produce
from plait.wire.kafka.codes import Code, Refusal
from plait.wire.messages import OutgoingBatch

MAX_BLAMED_RECORDS = 10_000  # in one batch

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
            send(
                [
                    _blame(state, batch, o) if isinstance(o, Error) else (o.offset, start_of(o.key))
                    for batch, o in zip(request.batches, outcomes, strict=True)
                ]
            )
        elif error := next((outcome for outcome in outcomes if isinstance(outcome, Error)), None):
            hang_up(error)

    def hang_up(why: Error | Refusal) -> None:
        """The only way to tell a producer that wants no reply that something is wrong."""
        connection.abort(f"a batch sent with acks=0 was refused: {why}")

    def refuse(why: Refusal, _: list[Outcome]) -> None:
        if request.acks == _NO_REPLY:
            hang_up(why)
        else:
            send([why] * len(request.batches))

    if refusal := _refusal_of(request, connection):  # answered in its turn among the connection's appends
        connection.append(frame, (), partial(refuse, refusal))
    else:
        connection.append(frame, request.batches, reply)


def _refusal_of(request: produce.ProduceRequest, connection: Connection) -> Refusal | None:
    if request.acks not in _ACKS:
        return Refusal(Code.INVALID_REQUIRED_ACKS, f"acks must be 0, 1 or all, not {request.acks}")
    try:
        access.check_transactional_id(connection.permit(), request)
    except Forbidden as why:
        return Refusal(access.code_of(why), str(why))
    return None


def _blame(state: State, batch: OutgoingBatch, error: Error) -> Error | Refusal:
    """Name the records for which a compacted topic refused a batch: those without a key."""
    topic = state.find(batch.topic)
    if type(error) is Invalid and topic and topic.retention.compaction:
        with suppress(Error):  # it has another fault, and is not safe to take apart
            records.check_batch(batch.data)
            found = enumerate(records.records(records.uncompressed(batch.data)))
            keyless = (place for place, record in found if record.key is None)
            return produce.BadRecords(str(error), list(islice(keyless, MAX_BLAMED_RECORDS)))
    return error
