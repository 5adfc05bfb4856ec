"""Emulated storage servers around the real ordering code and a real etcd.

There is one server for each shard, as by default, and it is also the backup of its neighbour's. They
store nothing and there is no network: each step runs here in turn, and is timed by itself.
"""

import asyncio
import random
import time
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from benchmarks.errors import BenchmarkError
from plait.cluster import tree
from plait.cluster.messages import Announce, PeerCall, Report
from plait.log.ledger import Ledger
from plait.log.state import Server, Shard, State
from plait.ordering.box import Box
from plait.ordering.changes import Prune
from plait.ordering.cut import Proposal
from plait.ordering.sequencer import Durable, Tally, make_cut
from plait.storage.index import OpenIndex
from plait.storage.limits import Limits
from plait.wire import native
from plait.wire.frames import LENGTH

TOPIC = 0
MAX_RECORDS_PER_CUT = 1000  # of one shard


@dataclass(frozen=True)
class Round:
    """What one cut cost, in seconds."""

    sequencer: float  # from decoding the reports until it could begin the next cut
    latency: float  # from the reports' arrival at an aggregator until another server has applied the cut
    cut_bytes: int


class Emulation:
    def __init__(self, box: Box, shards: int) -> None:
        self._box = box
        self._random = random.Random(shards)
        self._lengths = [0] * shards
        self._sequencer, self._follower = Ledger(_state(shards)), Ledger(_state(shards))
        self.state = self._sequencer.state
        self._index = OpenIndex()  # it stays empty, as neither ledger's server holds a shard
        self._tally = Tally()
        self._aggregators = [(group, Tally()) for group in tree.groups(self.state)]
        self._prune_cuts = Limits().prune_cuts
        self._pruning: asyncio.Task[None] | None = None

    async def cut(self) -> Round:
        """Every shard advances, and one cut orders them all."""
        self._lengths = [length + self._random.randint(1, MAX_RECORDS_PER_CUT) for length in self._lengths]
        relayed, costs = zip(*(self._aggregate(*each) for each in self._aggregators), strict=True)

        began = perf_counter()
        state = self.state
        for frame in relayed:
            self._tally.merge(_decode(frame).reports)
        due = state.head.cut >= state.pruned_through + self._prune_cuts
        proposals = [Proposal(Prune(state.head.cut))] if due else []
        durable, cut_id = self._tally.durable(state.shards), self._random.getrandbits(63)
        cut = make_cut(state.head, state.shards, durable, proposals, cut_id, time.time_ns() // 10**6)
        if not await self._box.commit(state.cluster_id, cut, None, first=cut.number == 1):
            raise BenchmarkError(f"etcd refused cut {cut.number}")
        encoded = Announce.encode(cut)
        for _, *rest in tree.announcements(state, ()):
            frame = native.encode_request(0, Announce(encoded, rest))
        announced = perf_counter()
        self._sequencer.apply(cut, self._index)
        applied = perf_counter()
        self._follower.apply(_decode(frame).cut(), self._index)
        following = perf_counter() - applied

        if [shard.length for shard in self._follower.state.shards.values()] != self._lengths:
            raise BenchmarkError(f"cut {cut.number} did not order what the shards had reported")
        if due:  # beside the cuts that follow, as in a server
            await self.finish()
            self._pruning = asyncio.create_task(self._box.prune(state.pruned_through, state.kept_cuts()))
        return Round(applied - began, max(costs) + announced - began + following, len(frame))

    async def finish(self) -> None:
        if self._pruning:
            await self._pruning

    def _aggregate(self, group: list[int], tally: Tally) -> tuple[bytearray, float]:
        frames = [self._report(server) for server in group]
        began = perf_counter()
        for frame in frames:
            tally.merge(_decode(frame).reports)
        return native.encode_request(0, Report(tally.take_news(), relayed=True)), perf_counter() - began

    def _report(self, server: int) -> bytearray:
        lengths = self._lengths
        held = {s: Durable(lengths[s], {TOPIC: lengths[s]}) for s in (server, (server - 1) % len(lengths))}
        return native.encode_request(0, Report({server: held}, relayed=False))


def _state(shards: int) -> State:
    """The last server is the sequencer, and holds no shard."""
    return State(
        "emulated",
        owner=shards,
        shards={n: Shard(n, 0, (n, (n + 1) % shards)) for n in range(shards)},
        shards_opened=shards,
        servers={n: Server(n, token=n, up=True) for n in range(shards + 1)},
        replicas=2,
        sequencer=shards,
    )


def _decode(frame: bytearray) -> Any:
    return native.decode_request(native.VERSION, memoryview(frame)[LENGTH.size :], PeerCall)
