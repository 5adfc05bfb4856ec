"""The real asyncio client, with all that it is asked and told written into the history."""

from collections.abc import Iterator, Sequence
from contextlib import aclosing, contextmanager
from datetime import UTC, datetime

from plait.client.aio import AsyncLog
from plait.client.delivery import Delivery, Position
from plait.client.records import Record
from plait.client.session import Options
from plait.client.transaction import Verdict
from plait.errors import Conflict, Error, NotFound, OutcomeUnknown, PartlyAppended, Trimmed, Unavailable
from plait.wire.address import Address
from tests.simulation.history import Removal, Scan, Sighting, Tail, Write, require
from tests.simulation.host import Host
from tests.simulation.world import World

VALUE_PATTERN = rb"<record \d+\.*>"


class Client:
    def __init__(self, world: World, host: Host, timeout: float, addresses: Sequence[Address] = ()) -> None:
        self.log = AsyncLog(Options(host, addresses or [server.address for server in world.servers], timeout))
        self.host = host
        self._world = world
        self._history = world.history
        self._random = host.random
        self._name = f"{host.name} from {world.now}"

    async def append(self, topic: str, key: bytes | None = None, **options) -> Write:
        write = self._begin(topic, key, options.get("partition"), options.get("expect_offset"))
        try:
            self._stored(write, await self.log.append(topic, write.value, key=key, **options))
        except Error as error:
            self._failed(write, error)
        return write

    async def send(self, topic: str, key: bytes | None = None) -> None:
        write = self._begin(topic, key)

        def settled(delivery: Delivery) -> None:
            if error := delivery.exception():
                self._failed(write, error)
            else:
                self._stored(write, delivery.result())

        (await self.log.send(topic, write.value, key=key)).add_done_callback(settled)

    async def append_many(self, topic: str, keys: list[bytes | None]) -> None:
        writes = [self._begin(topic, key) for key in keys]
        positions, failure = [], None
        try:
            positions = await self.log.append_many(
                topic, [write.value for write in writes], keys if any(keys) else None
            )
        except PartlyAppended as error:
            positions, failure = error.positions, error.__cause__
        except Error as error:
            failure = error
        for number, write in enumerate(writes):
            if number < len(positions) and positions[number] is not None:
                self._stored(write, positions[number])
            else:
                self._failed(write, failure)

    async def transact(self, records: list[tuple[str, bytes | None]]) -> list[Write]:
        """Append to these topics, with these keys, all or nothing."""
        writes = self.begin_together([(topic, key, None) for topic, key in records])
        await self.commit(writes)
        return writes

    def begin_together(self, records: list[tuple[str, bytes | None, int | None]]) -> list[Write]:
        """The writes of one transaction, from the topic, key and partition of each."""
        writes, number = [self._begin(*record) for record in records], self._world.count("transactions")
        for write in writes:
            write.transaction = number
        self._history.dense = False
        return writes

    async def commit(self, writes: Sequence[Write], verdict: Verdict | None = None) -> None:
        try:
            transaction = await self.log.transaction().__aenter__()  # left by hand, to name its judge
            for write in writes:
                headers = self._random.choice([None, None, {"alone": b""}])
                place = {"partition": write.partition, "expect_offset": write.expect_offset}
                transaction.append(write.topic, write.value, key=write.key, headers=headers, **place)
            await transaction._appends.commit(verdict)
        except Error as error:
            self._world.seen["transaction failed"] += 1
            for write in writes:
                self._failed(write, error, writes)
        else:
            self._world.seen["transaction committed"] += 1
            for write, position in zip(writes, transaction.positions, strict=True):
                self._stored(write, position)

    async def read(self, *topics: str, follow: bool = False, **where) -> Scan:
        """`where` is any of a Scan's `position`, `time_ms` and `skip_removed`."""
        with self._scanning(Scan(topics, self._world.now, **where)) as scan:
            start = scan.position if scan.time_ms is None else datetime.fromtimestamp(scan.time_ms / 1e3, UTC)
            begin = self.log.subscribe if follow else self.log.read
            async with aclosing(begin(*topics, start=start, skip_removed=scan.skip_removed)) as records:
                async for record in records:
                    scan.records.append(self.saw(record))
        return scan

    async def record_at(self, position: int) -> None:
        with self._scanning(Scan((), self._world.now, position, below=position + 1)) as scan:
            try:
                scan.records.append(self.saw(await self.log.record_at(position)))
            except NotFound:
                self._world.seen["position not given yet"] += 1

    async def tail(self) -> int:
        began = self._world.now
        position = await self.log.tail()
        self._history.tails.append(Tail(began, self._world.now, position))
        return position

    async def remove(self, topic: str, below: int | None = None) -> None:
        """Trim the topic, or delete it."""
        removal = Removal(topic, self._world.now, below)
        self._history.removals.append(removal)
        try:
            await (self.log.delete_topic(topic) if below is None else self.log.trim(topic, before=below))
        except (Unavailable, NotFound):
            self._history.removals.remove(removal)  # so it excuses no loss
            raise
        removal.ended = self._world.now

    def saw(self, r: Record) -> Sighting:
        write = self._history.writes.get(r.value)
        require(write and write.key == r.key, "a record was read that nobody wrote", r)
        return self.sighted(
            Sighting(self._world.now, r.value, r.topic, r.position, r.partition, r.offset, r.timestamp)
        )

    def sighted(self, sighting: Sighting) -> Sighting:
        write = self._history.writes[sighting.value]
        require(write.outcome != "refused", "a refused record was stored, or an undecided one read", write)
        self._history.sightings.append(sighting)
        return sighting

    def _begin(self, topic: str, key: bytes | None, *place: int | None) -> Write:
        padding = b"." * self._random.choice([0, 0, 0, 30, 30, 200, self._random.randrange(1500)])
        value = b"<record %d%s>" % (len(self._history.writes), padding)
        write = self._history.writes[value] = Write(self._name, topic, key, value, self._world.now, *place)
        return write

    def _stored(self, write: Write, position: int) -> None:
        write.outcome = "stored"
        place = (position.partition, position.offset) if isinstance(position, Position) else ()
        self._history.sightings.append(
            Sighting(self._world.now, write.value, write.topic, int(position), *place)
        )

    def _failed(self, write: Write, error: BaseException, together: Sequence[Write] = ()) -> None:
        write.error, write.reason = type(error).__name__, str(error)
        self._world.seen[write.error] += 1
        if isinstance(error, Conflict):
            caused = any(w.expect_offset not in (None, error.next_offset) for w in together or [write])
            require(caused, "Conflict had no cause", write)
        elif not isinstance(error, Unavailable | OutcomeUnknown):
            raise AssertionError(f"{write} failed in a way that it never should") from error
        if not isinstance(error, OutcomeUnknown):
            write.outcome = "refused"

    @contextmanager
    def _scanning(self, scan: Scan) -> Iterator[Scan]:
        self._history.scans.append(scan)
        try:
            yield scan
            scan.outcome = "complete"
        except Trimmed:
            scan.outcome = "trimmed"
            self._world.seen["Trimmed"] += 1
        finally:
            scan.ended = self._world.now
