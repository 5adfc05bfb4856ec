"""One large map of Plait's. A load's records are its entries."""

import asyncio
from time import perf_counter

import uvloop

import plait
from benchmarks.clients.base import Stopwatch, Timing, expect
from benchmarks.load import Load

ENTRIES_PER_CALL = 20_000
FILLER = bytes(16 << 10)
PROBE_SECONDS = 0.001


class BigMap:
    def __init__(self, address: str) -> None:
        self._address = address
        self._connect = plait.connect  # any lazy import happens here, before a clock starts
        self._laps = 0

    def write_all(self, load: Load) -> Timing:
        """Give every key a new value."""
        self._laps += 1
        with self._connect(self._address) as log:
            entries, watch = log.map(load.topic), Stopwatch()
            for first in range(0, load.records, ENTRIES_PER_CALL):
                numbers = range(first, min(first + ENTRIES_PER_CALL, load.records))
                entries.put_many(map(self._entry, numbers))
            return watch.stop()

    def first_read(self, load: Load) -> None:
        key, value = self._entry(load.records - 1)
        with self._connect(self._address, timeout=120) as log:
            expect("a value", log.map(load.topic).get(key), value)

    def verify(self, load: Load) -> None:
        with self._connect(self._address) as log:
            found = dict(log.map(load.topic).items())
        expect("the map", found == dict(map(self._entry, range(load.records))), True)

    def time_snapshots(self, load: Load) -> Timing:
        """Times a call that needs only the server's loop, while cheap writes make the map's snapshot due."""
        return uvloop.run(self._time_snapshots(load))

    async def _time_snapshots(self, load: Load) -> Timing:
        async def fill() -> None:
            # A snapshot is due once the log is as long as the last one, and goes out between the writes.
            for _ in range(2 * (load.records * load.record_bytes + (8 << 20)) // len(FILLER)):
                await log.reference("filler").set(FILLER)

        async with plait.aconnect(self._address) as log:
            filling, watch = asyncio.create_task(fill()), Stopwatch()
            while not filling.done():
                sent_at = perf_counter()
                await log.tail()
                watch.acknowledged(sent_at)
                await asyncio.sleep(PROBE_SECONDS)
            await filling
            return watch.stop()

    def _entry(self, number: int) -> tuple[str, str]:
        return f"key-{number:08}", f"value-{self._laps:04}-{number:09}"
