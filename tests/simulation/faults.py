"""What goes wrong. Each seed enables only some kinds, so that one kind does not always mask another."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from plait.storage.blocks import TEMPORARY_SUFFIX
from tests.simulation import bucket
from tests.simulation.disk import CHANGES
from tests.simulation.drive import Inode
from tests.simulation.server import Server, Trap
from tests.simulation.work import Actor
from tests.simulation.world import World

FOR_EVER_SECONDS = 1e6

Fault = Callable[[], Awaitable[None]]


class Faults:
    """Each fault ends by itself, except that a black hole stays one."""

    def __init__(self, world: World, actors: Sequence[Actor]) -> None:
        self._world = world
        self._network = world.network
        self._actors = actors
        self._random = world.random("faults")
        self._pick = self._random.choice

    def all(self) -> list[Fault]:
        return [
            *(self.crash, self.lose_power, self.restart, self.crash_client, self.pause, self.jump_clock),
            *(self.trap, self.trap, self.fail_sync, self.fill_disk, self.slow_disk, self.remove_index),
            *(self.partition, self.reset, self.stall),
        ]

    def some(self) -> list[Fault]:
        kinds = self._random.sample(self.all(), self._random.randint(2, 10))
        if self._world.cold_after_ms is not None:
            of_bucket = [self.refuse_bucket, self.silence_bucket, self.doubt_bucket, self.cut_off_bucket]
            kinds += self._random.sample([*of_bucket, self.slow_bucket], self._random.randint(1, 3))
        return kinds

    async def inject(self, kinds: list[Fault], until: float) -> None:
        """Returns when all have healed."""
        per_second = self._pick([1, 3, 6])
        async with asyncio.TaskGroup() as tasks:
            while self._world.now < until:
                tasks.create_task(self._pick(kinds)())
                await asyncio.sleep(self._random.expovariate(per_second))
        for server in self._world.servers:
            server.traps.clear()

    # Processes

    async def crash(self) -> None:
        self._server().crash()

    async def lose_power(self) -> None:
        for server in self._pick([[self._server()], self._world.servers]):
            server.crash(power=True)

    async def restart(self) -> None:
        self._server().stop()

    async def crash_client(self) -> None:
        actor = self._pick(self._actors)
        actor.host.crash(power=self._pick([False, True]))
        actor.start()

    async def pause(self) -> None:
        process = self._pick(self._world.hosts).process
        process.pause()
        await self._a_while()
        process.resume()

    async def jump_clock(self) -> None:
        self._pick(self._world.hosts).skews_ms.append(self._pick([-1, 1]) * self._pick([50, 1000, 10**8]))
        skews = [
            skew for host in self._world.hosts if host.name.startswith("server") for skew in host.skews_ms
        ]
        self._world.history.clock_spread_seconds = (max(skews) - min(skews)) / 1000

    # Disks

    async def trap(self) -> None:
        """A second trap soon after the first falls into the recovery."""
        server = self._server()
        for _ in range(self._pick([1, 1, 2])):
            calls = self._pick([CHANGES, (self._pick(CHANGES),)])
            effect = self._pick(["crash", "power loss", "error"])
            await self._spring(server, Trap(calls, self._random.randrange(6), effect))

    async def fail_sync(self) -> None:
        """What the failed sync left in the cache alone is found out only when the power goes."""
        server = self._server()
        await self._spring(server, Trap(("sync",), 0, "error"))
        await asyncio.sleep(self._random.uniform(0, 1))
        server.crash(power=True)

    async def fill_disk(self) -> None:
        drive = self._server().drive
        drive.fill(self._pick([0, 0, 300, 3000, 25_000]))
        await self._a_while()
        drive.free()

    async def slow_disk(self) -> None:
        await self._for_a_while(self._server().drive, "latency_seconds", 0.1)

    async def remove_index(self) -> None:
        drive = self._server().drive
        if names := [name for name in drive.files if name.endswith(".index")]:
            drive.change_names({self._pick(names): None})

    def damage(self) -> tuple[Server, Inode, bool]:
        """Flip a bit in a synced file, or cut it short. Returns too whether it is a closed segment."""
        server = self._server()
        files = server.drive.files
        journals = sorted(name for name in files if name.endswith(".journal") and name[0].isdigit())
        closed = journals[:-1] + [name for name in files if name.endswith((".run", ".cold"))]
        every = [name for name in files if not name.endswith(TEMPORARY_SUFFIX)]
        name = self._pick(self._pick([every, closed or every, journals[-1:]]))
        inode = files[name]
        inode.sync()
        at = self._random.randrange(len(inode.cache.rstrip(b"\0")))
        if self._random.random() < 0.7:
            inode.write(at, bytes([inode.cache[at] ^ 1 << self._random.randrange(8)]))
        else:
            inode.resize(at)
        inode.sync()
        server.damaged = True
        if name in journals[-1:] and self._random.random() < 0.8:  # before it rolls, so recovery meets it
            server.crash()
        return server, inode, name in closed

    # The bucket

    async def refuse_bucket(self) -> None:
        await self._for_a_while(self._world.bucket, "refuses", True)

    async def silence_bucket(self) -> None:
        await self._for_a_while(self._world.bucket, "is_silent", True)

    async def doubt_bucket(self) -> None:
        await self._for_a_while(self._world.bucket, "doubt_chance", 0.2)

    async def slow_bucket(self) -> None:
        await self._for_a_while(self._world.bucket, "latency_seconds", 0.5)

    async def cut_off_bucket(self) -> None:
        direction = (self._server().host.name, bucket.NAME)
        self._network.blocked.add(direction)
        await self._a_while()
        self._network.blocked.discard(direction)

    # The network

    async def partition(self) -> None:
        server = self._server().host
        a, b = server.name, self._pick([host for host in self._world.hosts if host is not server]).name
        directions = self._pick([{(a, b)}, {(b, a)}, {(a, b), (b, a)}])
        self._network.blocked |= directions
        await self._a_while()
        self._network.blocked -= directions

    async def reset(self) -> None:
        if self._network.sockets:
            self._pick(list(self._network.sockets)).reset()

    async def stall(self) -> None:
        if self._network.sockets:
            seconds = self._pick([0.3, 1, 3, FOR_EVER_SECONDS])
            self._pick(list(self._network.sockets)).stall(seconds)

    def _server(self) -> Server:
        return self._pick(self._world.servers)

    async def _a_while(self) -> None:
        await asyncio.sleep(self._pick([0.1, 1, 3]) * self._random.random())

    async def _for_a_while(self, part: object, name: str, value: object) -> None:
        if (usual := getattr(part, name)) != value:
            setattr(part, name, value)
            await self._a_while()
            setattr(part, name, usual)

    async def _spring(self, server: Server, trap: Trap) -> None:
        server.traps.append(trap)
        deadline = self._world.now + 1
        while trap.after >= 0 and self._world.now < deadline:
            await asyncio.sleep(0.01)
