"""Fetch: waits until there is enough to send, and reads it."""

import asyncio
from random import Random

from plait.errors import Error, Unavailable
from plait.log.archive import Wanted
from plait.log.log import Log
from plait.log.state import Partition
from plait.server.connection import Connection
from plait.server.kafka.brokers import Brokers
from plait.wire.batch import read_header
from plait.wire.kafka import fetch
from plait.wire.kafka.codes import Code, read_code_of
from plait.wire.kafka.fetch import FetchRequest, Found

MAX_WAIT_MS = 60_000
MAX_REPLY_BYTES = 4 << 20  # of batches, though the first one goes whole
PARTITION_REPLY_BYTES = 64


class _Survey:
    """How a request's partitions stand at one moment."""

    def __init__(self, request: FetchRequest, brokers: Brokers) -> None:
        self.found: list[Found] = []  # in the order of the request, as yet without batches
        self.partitions: list[Partition] = []
        self.behind: list[tuple[Wanted, Found]] = []
        self.ahead: list[Found] = []
        for name, asked in request.topics:
            for index, epoch, offset, max_bytes in asked:
                partition = brokers.led_here(name, index, epoch)
                if not isinstance(partition, Partition):
                    found = Found(partition)
                elif partition.start_offset <= offset <= partition.end.offset:
                    found = Found(0, partition.start_offset, partition.end.offset)
                    self.partitions.append(partition)
                    if offset < partition.end.offset:
                        self.behind.append((Wanted(partition, offset, max_bytes), found))
                else:
                    found = Found(Code.OFFSET_OUT_OF_RANGE, partition.start_offset, partition.end.offset)
                    if offset > partition.end.offset:
                        self.ahead.append(found)
                self.found.append(found)
        self.urgent = not self.partitions or len(self.partitions) < len(self.found)  # errors do not wait

    def bytes_ever_written(self) -> int:
        return sum(partition.end.bytes for partition in self.partitions)


class Fetcher:
    def __init__(self, log: Log, brokers: Brokers, random: Random) -> None:
        self._log = log
        self._brokers = brokers
        self._random = random

    async def serve(
        self, connection: Connection, version: int, correlation: int, request: FetchRequest
    ) -> None:
        if request.incremental:
            connection.send((fetch.encode_unknown_session(version, correlation),))
            return
        now = asyncio.get_running_loop().time
        deadline = now() + min(request.max_wait_ms, MAX_WAIT_MS) / 1000
        max_bytes = min(request.max_bytes, MAX_REPLY_BYTES)
        min_bytes = min(request.min_bytes, max(max_bytes, 1))
        enough_at = 0  # once a read has come up short: how much must have been written before the next
        confirmed = False
        while True:
            survey = _Survey(request, self._brokers)
            if survey.ahead and not confirmed:  # the offset may be one that this server has yet to hear of
                confirmed = True
                try:
                    await self._log.order.fresh()
                    continue
                except Unavailable:
                    for found in survey.ahead:
                        found.code = Code.NOT_LEADER_OR_FOLLOWER
            due = survey.urgent or min_bytes <= 0 or now() >= deadline
            if due or (survey.behind and (not enough_at or survey.bytes_ever_written() >= enough_at)):
                written = survey.bytes_ever_written() if min_bytes > 1 else 0
                async with connection.room_to_reply(_room(survey, max_bytes)):
                    size = await self._read(survey, max_bytes)
                    if due or size >= min_bytes or not all(_is_caught_up(f) for _, f in survey.behind):
                        for wanted, found in survey.behind:  # the read may have gone past the surveyed end
                            found.end_offset = wanted.partition.end.offset
                        connection.send(fetch.encode_reply(version, correlation, request, survey.found))
                        return
                # Survey again, which lets go of the batches and sees what came during the read.
                enough_at = written + min_bytes - size
            else:
                await self._log.watchers.wait([p.key for p in survey.partitions], deadline - now())

    async def _read(self, survey: _Survey, max_bytes: int) -> int:
        """Fill in the batches, and return their size."""
        if not (behind := survey.behind):
            return 0
        if len(behind) > 1:  # the limit favours those that come first, so any of them may
            first = self._random.randrange(len(behind))
            behind = behind[first:] + behind[:first]
        size = 0
        outcomes = await self._log.archive.fetch([wanted for wanted, _ in behind], max_bytes)
        for (wanted, found), outcome in zip(behind, outcomes, strict=True):
            if wanted.partition.key not in self._log.state.partitions:  # what is left of it may have gaps
                found.code = Code.UNKNOWN_TOPIC_OR_PARTITION
            elif isinstance(outcome, Error):
                found.code = read_code_of(outcome)
            else:
                found.batches = outcome
                size += sum(map(len, outcome))
        return size


def _room(survey: _Survey, max_bytes: int) -> int:
    batch_bytes = min(max_bytes, sum(wanted.max_bytes for wanted, _ in survey.behind))
    return max(batch_bytes, 0) + PARTITION_REPLY_BYTES * len(survey.found)


def _is_caught_up(found: Found) -> bool:
    """If not, a limit or an error ended the read, and waiting would add nothing to it."""
    if not found.batches:
        return False
    last = read_header(found.batches[-1])
    return last.base_offset + last.count >= found.end_offset
