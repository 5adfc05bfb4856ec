"""Replication: a server sends batches on as a primary, takes them as a backup, and syncs both kinds."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable, Sequence

from plait.cluster.follower import Follower
from plait.cluster.messages import Replicate
from plait.cluster.peers import Peers
from plait.errors import Corrupt
from plait.log.append import Append
from plait.log.ledger import void
from plait.log.local import Local
from plait.log.recovery import unpack_batches
from plait.log.scribe import stamped
from plait.transport.link import Link
from plait.wire import native
from plait.wire.batch import is_intact

MESSAGE_BYTES = 2 << 20


class Stream:
    """The batches of a shard that its primary has admitted, and no cut has yet ordered."""

    def __init__(self, length: int, now: float) -> None:
        self.length = length
        self.unordered: deque[Append] = deque()
        self.unsent: list[Append] = []
        self.links: dict[int, Link] = {}  # by backup: the link that has carried all but the unsent
        self.waiting_since = now


class Replica:
    """`synced` is called when more batches are on disk."""

    def __init__(
        self, local: Local, follower: Follower, peers: Peers, incarnation: int, synced: Callable[[], None]
    ) -> None:
        self._local = local
        self._ledger = local.ledger
        self._state = local.ledger.state
        self._follower = follower
        self._peers = peers
        self._incarnation = incarnation
        self._synced = synced
        self._loop = asyncio.get_running_loop()
        self.streams: dict[int, Stream] = {}
        self._received: dict[int, int] = {}  # by shard, as a backup: its length with all that has come
        self._unwritten: list[Append] = []
        self._sending = False
        self._cuts_due = False

    @property
    def joined(self) -> bool:
        """Until then, the open shards that name this server are its earlier incarnation's."""
        me = self._state.servers.get(self._state.me)
        return me is not None and me.incarnation == self._incarnation

    def extend(self, append: Append) -> None:
        partition = self._state.partitions[append.key]
        shard, append.leader_epoch = partition.shard, partition.epoch
        stream = self.streams.get(shard)
        if stream is None:
            stream = self.streams[shard] = Stream(self._state.shards[shard].length, self._loop.time())
        elif not stream.unordered:
            stream.waiting_since = self._loop.time()
        append.shard, append.place = shard, stream.length
        stream.length += append.header.count
        stream.unordered.append(append)
        stream.unsent.append(append)
        self._unwritten.append(append)
        if not self._sending:
            self._sending = True
            self._loop.call_soon(self.send)  # before the write, so that the copies sync side by side
            self._local.scribe.wake()

    def send(self) -> None:
        self._sending = False
        for shard, stream in self.streams.items():
            unsent, stream.unsent = stream.unsent, []
            for backup in self._state.shards[shard].replicas[1:] if stream.unordered else ():
                if backup not in self._peers.all:  # this server is stopping
                    continue
                channel = self._peers.all[backup].data
                if (link := channel.link) is None:
                    channel.when_linked(self.send)
                    continue
                # On a new link all goes again, and the backup skips what it has.
                appends = unsent if stream.links.get(backup) is link else stream.unordered
                stream.links[backup] = link
                link.on_lost[self._send_soon] = None
                for some in _messages(appends):
                    keys, incarnation = [a.key for a in some], self._state.servers[backup].incarnation
                    message = Replicate(incarnation, shard, some[0].place, keys, native.LATER)
                    link.tell(native.encode_head(message, sum(len(a.data) for a in some)), *stamped(some))

    def receive(self, message: Replicate) -> None:
        shard, place = message.shard, message.place
        if message.incarnation != self._incarnation or self._ledger.is_final(shard):
            return
        length = self._received.get(shard, 0)
        for append in unpack_batches(message.data, [(shard, key) for key in message.keys]):
            if place == length:
                if not is_intact(append.data, append.offset, append.leader_epoch, append.header.crc):
                    raise Corrupt(f"a batch of shard {shard} was damaged on its way here")
                length = self._received[shard] = place + append.header.count
                self._unwritten.append(append)
                self._local.scribe.wake()
            place += append.header.count

    def take_settled(self, *, reconfigured: bool) -> list[Append]:
        """After a cut: the batches of this primary that it ordered or voided."""
        settled = []
        for shard, stream in list(self.streams.items()):
            unordered = stream.unordered
            if unordered and unordered[0].settled:
                stream.waiting_since = self._loop.time()
                while unordered and unordered[0].settled:
                    settled.append(unordered.popleft())
            if reconfigured and self._ledger.is_final(shard):
                for append in self.streams.pop(shard).unordered:
                    void(append)
                    settled.append(append)
        if reconfigured:
            self._received = {
                s: length for s, length in self._received.items() if not self._ledger.is_final(s)
            }
        return settled

    def waited_seconds(self, shard: int) -> float:
        """How long the shard has had batches without any being ordered."""
        stream = self.streams.get(shard)
        return self._loop.time() - stream.waiting_since if stream and stream.unordered else 0.0

    def write_cuts(self) -> None:
        if self._follower.unjournaled:
            self._cuts_due = True
            self._local.scribe.wake()

    async def commit(self, everything: bool) -> bool:
        """Cuts are durable in the box, so they wait a moment to go to disk with the next batches."""
        follower = self._follower
        due, self._cuts_due = self._cuts_due, False
        appends = [append for append in self._unwritten if not self._ledger.is_final(append.shard)]
        self._unwritten = []
        if follower.broken:
            return False
        if appends and not await self._write(appends):
            self._unwritten[:0] = appends  # until there is room, or their shards are finalized
        if follower.unjournaled and (everything or due) and not await self._write([]):
            follower.condense()
        return not (follower.unjournaled or follower.broken)

    async def _write(self, appends: Sequence[Append]) -> bool:
        follower = self._follower
        steps, follower.unjournaled, cut = follower.unjournaled, [], self._state.head.cut
        if not await self._local.scribe.write(appends, steps):
            follower.unjournaled[:0] = steps
            return False
        follower.durable_cut = cut
        self._synced()
        return True

    def _send_soon(self) -> None:
        self._loop.call_soon(self.send)


def _messages(appends: Iterable[Append]) -> Iterable[list[Append]]:
    some: list[Append] = []
    size = 0
    for append in appends:
        some.append(append)
        size += len(append.data)
        if size >= MESSAGE_BYTES:
            yield some
            some, size = [], 0
    if some:
        yield some
