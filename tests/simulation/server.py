"""A real server on a simulated host and drive, which is started again whenever it ends."""

import asyncio
import errno
from collections import Counter
from dataclasses import dataclass, replace
from typing import Literal

import plait.server.kafka.front  # noqa: F401  or else a server would import it on a real thread
from plait.errors import Conflict, Corrupt, Invalid, NotFound, Unavailable
from plait.log.log import Log
from plait.log.verify import verify
from plait.server.server import serve
from plait.server.settings import Settings
from plait.storage.annex import annexed_shards
from plait.storage.segments import cold_numbers
from plait.wire.address import Address
from tests.simulation.bucket import Objects
from tests.simulation.disk import SimulatedDisk, os_error
from tests.simulation.drive import Drive
from tests.simulation.history import NEVER, require
from tests.simulation.host import Host

MAX_OPEN_FILES = 8


@dataclass
class Trap:
    """Springs at a disk call of one of these kinds, once `after` of them have passed."""

    calls: tuple[str, ...]
    after: int
    effect: Literal["crash", "power loss", "error"]


class Server:
    def __init__(
        self, host: Host, drive: Drive, bucket: Objects, settings: Settings, seen: Counter[str]
    ) -> None:
        self.host = host
        self.drive = drive
        self.address = settings.listen
        self.log: Log | None = None  # while it serves
        self.traps: list[Trap] = []
        self.damaged = False  # synced bytes were changed on purpose
        self.refused = False  # to start, because of that
        self.dismissed = False  # it is being removed from its cluster
        self.down_until = 0.0
        self._bucket = bucket
        self._settings = settings
        self._seen = seen
        self._disk = SimulatedDisk(drive)
        self._stop = asyncio.Event()
        self._disk_failed = False
        self._power_lost = False
        self._ended = asyncio.Event()
        self._has_served = False

    async def supervise(self) -> None:
        """Run it outside the server's own process."""
        random = self.drive.random
        loop = asyncio.get_running_loop()
        while not self.refused and self.down_until != NEVER:
            if loop.time() < self.down_until:
                await asyncio.sleep(self.down_until - loop.time())
                continue
            self._disk = SimulatedDisk(self.drive, self._before_disk_call)
            self._stop, self._ended, self._disk_failed = asyncio.Event(), asyncio.Event(), False
            serving = self.host.spawn(self._serve())
            await self._ended.wait()
            if serving.done() and (error := serving.exception()):
                loop.call_exception_handler({"message": f"{self.address} failed", "exception": error})
            if self._power_lost:
                self._power_lost = False
                self.drive.lose_power()
            elif random.random() < 0.2:
                for inode in self.drive.files.values():
                    inode.evict()
            self.verify()
            await asyncio.sleep(random.choice([0, 0.02, 0.2, 1]) * random.random())

    def configure(self, **settings) -> None:
        """For its next start."""
        self._settings = replace(self._settings, **settings)

    async def restart(self) -> None:
        """Returns when its present run has ended."""
        ended = self._ended
        self.stop()
        while not ended.is_set():
            await asyncio.sleep(0.05)

    def stop(self) -> None:
        self._stop.set()

    def crash(self, *, power: bool = False) -> None:
        self._power_lost |= power
        self.log = None
        self._ended.set()
        self._disk.die()
        self.host.crash(power=power)

    def has_stored(self, content: bytes) -> bool:
        """Whether these bytes would outlast any loss of power, on its drive or in its part of the bucket."""
        if self.drive.has_synced(content):
            return True
        mine = {f"{number:016x}" for number in cold_numbers(self.drive.synced_names())}
        return any(key.split("/")[-2] in mine and content in data for key, data in self._bucket.data.items())

    def holds_records(self) -> bool:
        return bool(annexed_shards(self.drive.files) or verify(SimulatedDisk(self.drive)).records)

    def verify(self) -> None:
        try:
            damage = verify(SimulatedDisk(self.drive)).damage
        except NotFound:
            require(not self._has_served, "the data directory is empty")
        else:
            require(self.damaged or not damage, "verify found damage", *damage)

    async def _serve(self) -> None:
        process = self.host.process
        try:
            await serve(self._settings, self.host, self._disk, self._ready, self._stop)
            self._seen["graceful stop"] += 1
        except Unavailable as error:
            if "no room for a new log" in str(error) and self.drive.was_filled and not self._has_served:
                self._seen["refusal to begin a log on a full disk"] += 1
            elif self._disk_failed:
                self._seen["stop on a disk error"] += 1
            else:
                raise
        except Corrupt:
            if not self.damaged:
                raise
            self.refused = True
            self._seen["refusal to start on damage"] += 1
        except Conflict as error:
            if not (self.dismissed and "has been removed" in str(error)):
                raise
            self.down_until = NEVER
        except Invalid as error:
            if not (self.host.network.unreliable and "cannot be reached at" in str(error)):
                raise
        finally:
            if process.alive:
                process.call_soon(self.crash)

    def _ready(self, address: Address, log: Log) -> None:
        self.log, self._has_served = log, True
        self.configure(shards=None)

    def _before_disk_call(self, call: str) -> None:
        require(self._disk.open_files <= MAX_OPEN_FILES, "files are left open")
        for trap in self.traps:
            trap.after -= call in trap.calls
            if trap.after < 0:
                self.traps.remove(trap)
                self._seen[f"{trap.effect} in a disk job"] += 1
                self._seen["fault in recovery"] += self._has_served and self.log is None
                if trap.effect == "error":
                    self._disk_failed = True
                    raise os_error(errno.EIO)
                self.crash(power=trap.effect == "power loss")
                return
