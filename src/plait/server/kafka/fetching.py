"""Fetch: waits until there is enough to send, and reads it."""

import asyncio
from functools import partial
from random import Random

from plait.errors import Error, Trimmed
from plait.log.archive import Wanted
from plait.log.log import Log
from plait.log.state import Partition, State
from plait.log.transactions import stable_offset
from plait.log.views import View
from plait.log.watchers import DECISIONS, EVERYTHING, Subject
from plait.server.access.permit import Permit
from plait.server.connection import Connection
from plait.server.kafka.brokers import Brokers, is_fresh
from plait.server.kafka.ordered import read_view
from plait.server.kafka.read_ahead import Behind, ReadAhead
from plait.wire.batch import read_header
from plait.wire.kafka import fetch
from plait.wire.kafka.codes import Code, read_code_of
from plait.wire.kafka.fetch import FetchRequest, Found
from plait.wire.messages import Cursor

MAX_WAIT_MS = 60_000
MAX_REPLY_BYTES = 4 << 20  # of batches, though the first one goes whole, and read-ahead may give more
# Each reply costs work for every partition that is asked for, so one for very many may be larger.
WIDE_REPLY_BYTES_PER_PARTITION = 1 << 10
MAX_WIDE_REPLY_BYTES = 12 << 20
PARTITION_REPLY_BYTES = 64


class _Survey:
    """How a request's partitions stand at one moment."""

    def __init__(self, request: FetchRequest, state: State, brokers: Brokers, permit: Permit) -> None:
        self.permit = permit
        self.found: list[Found] = []  # in the order of the request, as yet without batches
        self.partitions: list[Partition] = []
        self.subjects: list[Subject] = []  # whose change may bring more
        self.behind: list[tuple[Wanted, Found]] = []
        self.views: list[tuple[View, int, int, Found]] = []  # those that are behind, with offset and size
        self.doubtful: list[Found] = []  # refusals that would be wrong if this server were behind
        self.cut = state.head.cut
        self.urgent = False  # errors do not wait
        for name, asked in request.topics:
            allowed = permit.may_read(name)
            for index, epoch, offset, max_bytes in asked:
                source = brokers.led_here(name, index, epoch) if allowed else Code.TOPIC_AUTHORIZATION_FAILED
                if isinstance(source, Partition):
                    found = self._of_partition(state, source, offset, max_bytes, committed=request.committed)
                elif isinstance(source, View):
                    found = self._of_view(state, source, offset, max_bytes)
                else:
                    found = Found(source)
                self.urgent |= found.code != Code.NONE
                self.found.append(found)
        self.urgent |= not self.found

    def bytes_ever_written(self) -> int:
        return sum(partition.end.bytes for partition in self.partitions)

    def _of_partition(
        self, state: State, partition: Partition, offset: int, max_bytes: int, *, committed: bool
    ) -> Found:
        found = Found(
            Code.NONE, partition.start_offset, partition.end.offset, stable_offset(state, partition)
        )
        if self._check_range(found, offset, found.end_offset):
            self.partitions.append(partition)
            end = found.stable_offset if committed else found.end_offset
            self.subjects.append(DECISIONS if end < found.end_offset else partition.key)
            if offset < end:
                self.behind.append((Wanted(partition, offset, end, max_bytes), found))
        return found

    def _of_view(self, state: State, view: View, position: int, max_bytes: int) -> Found:
        found = Found(Code.NONE, view.start, view.end, view.end)
        if self._check_range(found, position, state.head.tail):
            self.subjects += view.topics or [EVERYTHING]
            if position < view.end:
                self.views.append((view, position, max_bytes, found))
        return found

    def _check_range(self, found: Found, offset: int, last: int) -> bool:
        if offset > last:
            self.doubtful.append(found)
        if not found.start_offset <= offset <= last:
            found.code = Code.OFFSET_OUT_OF_RANGE
        return found.code == Code.NONE


class Fetcher:
    def __init__(self, log: Log, brokers: Brokers, random: Random) -> None:
        self._log = log
        self._brokers = brokers
        self._random = random
        self._ahead = ReadAhead()

    async def serve(
        self, connection: Connection, version: int, correlation: int, request: FetchRequest
    ) -> None:
        if request.incremental:
            connection.send((fetch.encode_unknown_session(version, correlation),))
            return
        now = asyncio.get_running_loop().time
        deadline = now() + min(request.max_wait_ms, MAX_WAIT_MS) / 1000
        max_bytes = _reply_bytes(request)
        min_bytes = min(request.min_bytes, max(max_bytes, 1))
        enough_at = 0  # once a read has come up short: how much must have been written before the next
        confirmed = False
        state, read = self._log.state, partial(self._read, committed=request.committed)
        while True:
            survey = _Survey(request, state, self._brokers, connection.permit())
            if survey.doubtful and not confirmed:
                confirmed = True
                if await is_fresh(self._log):
                    continue
                for found in survey.doubtful:
                    found.code = Code.NOT_LEADER_OR_FOLLOWER
            due = survey.urgent or min_bytes <= 0 or now() >= deadline
            enough = survey.behind and (not enough_at or survey.bytes_ever_written() >= enough_at)
            if due or enough or survey.views:
                written = survey.bytes_ever_written() if min_bytes > 1 else 0
                room = max(_room(survey, max_bytes), self._ahead.held_bytes(connection))
                async with connection.room_to_reply(room):
                    size, pace = self._ahead.take(connection, request, survey.behind)
                    size = size or await read(survey.behind, max_bytes)
                    due |= await self._read_views(survey, max_bytes - size)
                    due |= size >= min_bytes or not all(_is_caught_up(*pair) for pair in survey.behind)
                    if due:
                        connection.send(fetch.encode_reply(version, correlation, request, survey.found))
                if due:
                    left = () if survey.views else self._ahead.note_reply(connection, request, survey.behind)
                    del survey  # and its batches
                    if left and pace:
                        await self._ahead.prepare(connection, left, max_bytes, pace, read)
                    return
                enough_at = written + min_bytes - size if size else 0
                if state.head.cut != survey.cut:
                    continue
            subjects = survey.subjects
            del survey  # and its batches
            await self._log.watchers.wait(subjects, deadline - now())

    async def _read_views(self, survey: _Survey, max_bytes: int) -> bool:
        """Fill in their batches, and return whether any has something to tell."""
        told = False
        for view, position, size, found in survey.views:
            if max_bytes <= 0 and any(other.batches for other in survey.found):
                return True
            try:
                self._log.order.check_following()
                cursor = Cursor(self._log.state.cluster_id, position, view.end, survey.cut)
                batches = await read_view(
                    survey.permit.reader(self._log.ordered), view, cursor, min(size, max_bytes)
                )
            except Error as error:  # after a removal, the next survey says whether it was missed
                found.code = Code.NONE if isinstance(error, Trimmed) else read_code_of(error)
                batches = []
            if batches is None:
                found.stable_offset = position
                survey.subjects.append(DECISIONS)
            else:
                found.batches, told = batches, True
                max_bytes -= sum(map(len, batches))
        return told

    async def _read(self, behind: Behind, max_bytes: int, *, committed: bool) -> int:
        """Fill in the batches, and return their size."""
        if not behind:
            return 0
        if len(behind) > 1:  # the limit favours those that come first, so any of them may
            first = self._random.randrange(len(behind))
            behind = [*behind[first:], *behind[:first]]
        size = 0
        outcomes = await self._log.archive.fetch(
            [wanted for wanted, _ in behind], max_bytes, committed=committed
        )
        for (wanted, found), outcome in zip(behind, outcomes, strict=True):
            if wanted.partition.key not in self._log.state.partitions:  # what is left of it may have gaps
                found.code = Code.UNKNOWN_TOPIC_OR_PARTITION
            elif isinstance(outcome, Error):
                found.code = read_code_of(outcome)
            else:
                found.batches = outcome
                size += sum(map(len, outcome))
        return size


def _reply_bytes(request: FetchRequest) -> int:
    wide = WIDE_REPLY_BYTES_PER_PARTITION * sum(len(asked) for _, asked in request.topics)
    return min(request.max_bytes, max(MAX_REPLY_BYTES, min(wide, MAX_WIDE_REPLY_BYTES)))


def _room(survey: _Survey, max_bytes: int) -> int:
    batch_bytes = min(max_bytes, sum(wanted.max_bytes for wanted, _ in survey.behind))
    batch_bytes += MAX_REPLY_BYTES if survey.views else 0  # a page, and its copy
    return max(batch_bytes, 0) + PARTITION_REPLY_BYTES * len(survey.found)


def _is_caught_up(wanted: Wanted, found: Found) -> bool:
    """If not, a limit or an error ended the read, and waiting would add nothing to it."""
    return bool(found.batches) and read_header(found.batches[-1]).end_offset >= wanted.end
