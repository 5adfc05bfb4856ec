"""Writes to Plait as one of Kafka's transactional producers: that takes whole batches, and is fenced."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Self

from plait.cli.mirroring.batches import Batch, sign
from plait.cli.mirroring.brokers import Brokers, Place, by_topic, name_of
from plait.cli.mirroring.marks import TOPIC
from plait.errors import Denied, Error, Invalid, Unavailable
from plait.wire.address import Address
from plait.wire.batch import SEQUENCE_MODULUS
from plait.wire.kafka.apis import Api
from plait.wire.kafka.codes import Code
from plait.wire.messages import MAX_BATCHES_PER_APPEND

# Readers wait this long for a mirror that dies while it commits, unless another takes over.
TRANSACTION_TIMEOUT_MS = 20_000
ABORT_SECONDS = 2.0
REQUEST_EXPANDED_BYTES = 16 << 20
_TRANSACTIONAL_ID = 1  # a type of key
_ALL_COPIES = -1
_BAD_BATCH = (Code.MESSAGE_TOO_LARGE, Code.INVALID_RECORD, Code.CORRUPT_MESSAGE)
_FORBIDDEN = (Code.TOPIC_AUTHORIZATION_FAILED, Code.TRANSACTIONAL_ID_AUTHORIZATION_FAILED)

Entry = tuple[Place, Batch]


class Writer:
    """It is of no more use after any failure. The next one settles what it left open."""

    def __init__(self, brokers: Brokers, coordinator: Address, name: str, producer: int, epoch: int) -> None:
        self._brokers = brokers
        self._coordinator = coordinator
        self._name, self._producer, self._epoch = name, producer, epoch
        self._sequences: dict[Place, int] = {}
        self._leaders: dict[Place, Address] = {}

    @classmethod
    async def take_over(cls, brokers: Brokers, name: str) -> Self:
        """From now on, no earlier writer of this name can commit."""
        found = await brokers.call(None, Api.FindCoordinator, key=name, key_type=_TRANSACTIONAL_ID)
        _check(found.error_code)
        coordinator = Address(found.host, found.port)
        given = await brokers.call(
            coordinator,
            Api.InitProducerId,
            transactional_id=name,
            transaction_timeout_ms=TRANSACTION_TIMEOUT_MS,
        )
        _check(given.error_code)
        return cls(brokers, coordinator, name, given.producer_id, given.producer_epoch)

    async def find_leaders(self, topics: Sequence[str]) -> None:
        _, layouts = await self._brokers.layouts(topics)
        led = self._brokers.by_leader(layouts)
        self._leaders = {place: leader for leader, places in led.items() for place in places}

    async def commit(self, entries: Sequence[Entry]) -> None:
        shares: dict[Address, list[Entry]] = {}
        for place, batch in entries:
            sequence = self._sequences.get(place, 0)
            sign(batch, self._producer, self._epoch, sequence)
            self._sequences[place] = (sequence + batch.records) % SEQUENCE_MODULUS
            shares.setdefault(self._leaders[place], []).append((place, batch))
        try:
            await self._begin(by_topic(dict.fromkeys(place for place, _ in entries)))
            sending = (self._send(leader, share) for leader, share in shares.items())
            for failure in filter(None, await asyncio.gather(*sending, return_exceptions=True)):
                raise failure
        except BaseException:
            with suppress(Error, TimeoutError):
                await asyncio.wait_for(self._end(commit=False), ABORT_SECONDS)
            raise
        await self._end(commit=True)

    async def _begin(self, partitions: dict[str, list[int]]) -> None:
        reply = await self._brokers.call(
            self._coordinator,
            Api.AddPartitionsToTxn,
            v3_and_below_transactional_id=self._name,
            v3_and_below_producer_id=self._producer,
            v3_and_below_producer_epoch=self._epoch,
            v3_and_below_topics=[{"name": name, "partitions": some} for name, some in partitions.items()],
        )
        for topic in reply.results_by_topic_v3_and_below:
            for partition in topic.results_by_partition:
                _check(partition.partition_error_code)

    async def _send(self, leader: Address, entries: list[Entry]) -> None:
        """Unlike Kafka, Plait takes several batches for one partition in a request."""
        for some in _requests(entries):
            topics: dict[str, list[dict[str, object]]] = {}
            for place, batch in some:
                topics.setdefault(place.topic, []).append({"index": place.partition, "records": batch.data})
            reply = await self._brokers.call(
                leader,
                Api.Produce,
                transactional_id=self._name,
                acks=_ALL_COPIES,
                topic_data=[{"name": name, "partition_data": data} for name, data in topics.items()],
            )
            for topic in reply.responses:
                for result in topic.partition_responses:
                    if result.error_code in _BAD_BATCH:
                        place = Place(topic.name, result.index)
                        raise Invalid(f"Plait refuses a batch of {place}: {result.error_message}")
                    _check(result.error_code, result.error_message)

    async def _end(self, *, commit: bool) -> None:
        reply = await self._brokers.call(
            self._coordinator,
            Api.EndTxn,
            transactional_id=self._name,
            producer_id=self._producer,
            producer_epoch=self._epoch,
            committed=commit,
        )
        _check(reply.error_code)


def _requests(entries: list[Entry]) -> Iterator[list[Entry]]:
    some: list[Entry] = []
    size = 0
    for place, batch in entries:
        size += batch.expanded_bytes
        if some and (size > REQUEST_EXPANDED_BYTES or len(some) == MAX_BATCHES_PER_APPEND):
            yield some
            some, size = [], batch.expanded_bytes
        some.append((place, batch))
    yield some


def _check(code: int, message: str | None = None) -> None:
    if code in _FORBIDDEN:
        grants = f"`write` on each topic, on `topic:{TOPIC}` and on `transaction:{TOPIC}-*`"
        raise Denied(f"Plait refuses the mirror ({message or name_of(code)}); it needs {grants}")
    if code:
        raise Unavailable(f"Plait did not take a transaction: {message or name_of(code)}")
