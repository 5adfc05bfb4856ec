"""etcd through asyncio gRPC, straight to its leader, with the fewest calls that each operation can take."""

import grpc
from aetcd.rpc import rpc_pb2, rpc_pb2_grpc

from benchmarks.clients.etcd_swaps import OPTIONS, leader
from benchmarks.clients.objects import TASKS, AsyncObjects, Operation
from benchmarks.load import Load

LEASE_SECONDS = 600


class EtcdObjects(AsyncObjects):
    def __init__(self, address: str) -> None:
        super().__init__()
        self._channel = grpc.aio.insecure_channel(leader(address), OPTIONS)
        self._store = rpc_pb2_grpc.KVStub(self._channel)
        self._leases: list[int] = []

    def delete(self, load: Load) -> None:
        prefix = load.topic.encode()
        self.run(
            self._store.DeleteRange(rpc_pb2.DeleteRangeRequest(key=prefix + b"-", range_end=prefix + b"."))
        )

    def adder(self) -> Operation:
        """A key's version counts its puts. That can only add 1, but needs no compare-and-swap to retry."""

        async def add(task: int) -> int:
            reply = await self._store.Put(rpc_pb2.PutRequest(key=self.names[task].encode(), prev_kv=True))
            return int(reply.prev_kv.version) + 1

        return add

    def putter(self) -> Operation:
        put = self._store.Put
        return lambda task: put(rpc_pb2.PutRequest(key=self.names[task].encode(), value=self.values[task]))

    def getter(self) -> Operation:
        async def get(task: int) -> bytes:
            return (await self._store.Range(rpc_pb2.RangeRequest(key=self.names[task].encode()))).kvs[0].value

        return get

    def locker(self) -> Operation:
        """etcd's own lock service, which queues waiters in the server. Each task keeps one lease."""
        if not self._leases:
            self._leases = list(range(1, TASKS + 1))
            for lease in self._leases:
                request = rpc_pb2.LeaseGrantRequest(ID=lease, TTL=LEASE_SECONDS)
                self.run(rpc_pb2_grpc.LeaseStub(self._channel).LeaseGrant(request))
        lock = self._channel.unary_unary("/v3lockpb.Lock/Lock")

        async def cycle(task: int) -> None:
            name, lease = self.names[task].encode(), self._leases[task]
            # aetcd lacks this service's messages. Both numbers fit one byte, and every reply begins alike.
            reply = await lock(b"\x0a%c%s\x10%c" % (len(name), name, lease))
            self.fences[self.names[task]].append(rpc_pb2.CompactionResponse.FromString(reply).header.revision)
            await self._store.DeleteRange(rpc_pb2.DeleteRangeRequest(key=b"%s/%x" % (name, lease)))

        return cycle
