"""TCP between simulated hosts: ordered bytes, in any pieces, after any delay, through a bounded window."""

import asyncio
import errno
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from random import Random

from tests.simulation.loop import Process, Scheduler

RETRANSMIT_SECONDS = 0.3


@dataclass
class Listener:
    network: "Network"
    host: str
    port: int
    process: Process
    accept: Callable[[], asyncio.Protocol]

    def close(self) -> None:
        if self.network.listeners.get((self.host, self.port)) is self:
            del self.network.listeners[self.host, self.port]


class Network:
    def __init__(self, scheduler: Scheduler, random: Random, seen: Counter[str]) -> None:
        self.kernel = Process(scheduler)  # goes on while the processes at either end are paused or dead
        self.random = random
        self.seen = seen
        self.latency_seconds = random.choice([0.0001, 0.001, 0.005])
        self.window_bytes = random.choice([512, 4096, 1 << 16])
        self.split_chance = random.choice([0, 0.1, 0.5])
        self.unreliable = False  # faults have begun
        self.blocked: set[tuple[str, str]] = set()  # from, to
        self.listeners: dict[tuple[str, int], Listener] = {}
        self.sockets: dict[Socket, None] = {}  # those that their process has open

    def delay(self) -> float:
        return self.random.expovariate(1 / self.latency_seconds)

    def listen(self, host: str, port: int, accept: Callable[[], asyncio.Protocol]) -> Listener:
        if (host, port) in self.listeners:
            raise OSError(errno.EADDRINUSE, "Address already in use")
        listener = self.listeners[host, port] = Listener(self, host, port, asyncio.get_running_loop(), accept)
        return listener

    async def connect(self, source: str, host: str, port: int, protocol: asyncio.Protocol) -> None:
        await asyncio.sleep(2 * self.delay())
        while {(source, host), (host, source)} & self.blocked:
            await asyncio.sleep(RETRANSMIT_SECONDS)
        listener = self.listeners.get((host, port))
        if listener is None:
            raise OSError(errno.ECONNREFUSED, "Connection refused")
        near = Socket(self, asyncio.get_running_loop(), (source, self.random.randrange(1 << 15, 1 << 16)))
        far = Socket(self, listener.process, (host, port))
        near.peer, far.peer = far, near
        listener.process.call_soon(lambda: far.attach(listener.accept()))
        near.attach(protocol)

    def drop_process(self, process: Process, *, silently: bool) -> None:
        """The kernel closes a dead process's sockets, unless the power went too."""
        for listener in [listener for listener in self.listeners.values() if listener.process is process]:
            listener.close()
        for socket in [socket for socket in self.sockets if socket.process is process]:
            if silently:
                socket.vanish()
            else:
                socket.abort()


class Socket(asyncio.Transport):
    """One end of a connection. Bytes go from `_unsent` (the process) over `_wire` to the peer's `_unread`."""

    def __init__(self, network: Network, process: Process, address: tuple[str, int]) -> None:
        self.process = process
        self.address = address
        self.peer = self
        self._network = network
        self._protocol: asyncio.Protocol | None = None
        self._unsent = bytearray()
        self._wire = bytearray()
        self._unread = bytearray()
        self._stalled_until = 0.0
        self._carrying = False
        self._reading = True
        self._writing = True
        self._closing = False
        self._closed = False
        self._end_to_send = False
        self._end_received = False
        network.sockets[self] = None

    # Faults

    def stall(self, seconds: float) -> None:
        """Hold what this end sends. It still arrives afterwards, even if this end has given up."""
        self._stalled_until = self.process.time() + seconds

    def reset(self) -> None:
        """This end is told at once, and the other when it next sends."""
        self._wire.clear()
        self._shut(ConnectionResetError())
        self._end_to_send = False

    def vanish(self) -> None:
        self._shut(None)
        self._end_to_send = False

    # The transport

    def attach(self, protocol: asyncio.Protocol) -> None:
        self._protocol = protocol
        protocol.connection_made(self)

    def get_extra_info(self, name, default=None):
        return {"sockname": self.address, "peername": self.peer.address}.get(name, default)

    def write(self, data) -> None:
        if not self._closing:
            self._unsent += data
            self._send()
            if self._writing and len(self._unsent) > self._network.window_bytes:
                self._writing = False
                self._network.seen["writing paused"] += 1
                self._protocol.pause_writing()

    def get_write_buffer_size(self) -> int:
        return len(self._unsent)

    def pause_reading(self) -> None:
        self._network.seen["reading paused"] += 1
        self._reading = False

    def resume_reading(self) -> None:
        self._reading = True
        self.process.call_soon(self._read)

    def is_closing(self) -> bool:
        return self._closing

    def close(self) -> None:
        self._closing = True
        self._send()

    def abort(self) -> None:
        self._shut(None)

    # Inside

    def _shut(self, error: Exception | None) -> None:
        if not self._closed:
            self._closing = self._closed = self._end_to_send = True
            self._unsent.clear()
            self._unread.clear()
            del self._network.sockets[self]
            self.process.call_soon(lambda: self._protocol.connection_lost(error))
            self._carry_soon()
            self.peer.process.call_soon(self.peer._send)

    def _send(self) -> None:
        room = self._network.window_bytes - len(self._wire) - len(self.peer._unread)
        if self._unsent and room > 0:
            self._wire += self._unsent[:room]
            del self._unsent[:room]
            self._carry_soon()
        if not self._unsent:
            if self._closing:
                self._shut(None)
            elif not self._writing:
                self._writing = True
                self._protocol.resume_writing()

    def _carry_soon(self, seconds: float = 0.0) -> None:
        if not self._carrying:
            self._carrying = True
            self._network.kernel.call_later(seconds + self._network.delay(), self._carry)

    def _carry(self) -> None:
        network, peer, wire = self._network, self.peer, self._wire
        self._carrying = False
        if (stall := self._stalled_until - self.process.time()) > 0:
            self._carry_soon(stall)
        elif (self.address[0], peer.address[0]) in network.blocked:
            self._carry_soon(network.random.uniform(0, RETRANSMIT_SECONDS))
        elif peer._closed:
            if wire:  # answered with a reset, which queues behind what the peer had sent
                wire.clear()
                peer._end_to_send = True
                peer._carry_soon()
        elif wire:
            split = network.random.random() < network.split_chance
            size = network.random.randint(1, len(wire)) if split else len(wire)
            peer._unread += wire[:size]
            del wire[:size]
            network.seen["bytes after their sender gave up"] += self._closed
            peer.process.call_soon(peer._read)
            if wire or self._end_to_send:
                self._carry_soon()
        elif self._end_to_send:
            peer._end_received = True
            peer.process.call_soon(peer._read)

    def _read(self) -> None:
        if self._end_received and self._unsent:
            self._shut(BrokenPipeError())
        if self._closing or not self._reading:
            return
        if self._unread:
            data = bytes(self._unread)
            self._unread.clear()
            if self.peer._unsent:
                self.peer.process.call_soon(self.peer._send)
            self._protocol.data_received(data)
        if self._end_received and self._reading:
            self._shut(None)
