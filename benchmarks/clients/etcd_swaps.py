"""etcd through blocking gRPC, straight to its leader: the quickest compare-and-swap that Python has."""

from collections.abc import Iterator, Sequence
from typing import Any

import grpc
from aetcd.rpc import rpc_pb2, rpc_pb2_grpc

from benchmarks.clients.base import Client, Timing, expect, time_each
from benchmarks.errors import BenchmarkError
from benchmarks.load import Load

OPTIONS = [("grpc.enable_http_proxy", 0)]


def leader(urls: str) -> str:
    for target in urls.replace("http://", "").split(","):
        with grpc.insecure_channel(target, OPTIONS) as channel:
            status = rpc_pb2_grpc.MaintenanceStub(channel).Status(rpc_pb2.StatusRequest())
        if status.leader == status.header.member_id:
            return target
    raise BenchmarkError("etcd has no leader")


class EtcdClient(Client):
    """A topic is one key, and each record replaces the one before."""

    def __init__(self, address: str) -> None:
        super().__init__(address)
        self._store = rpc_pb2_grpc.KVStub(grpc.insecure_channel(leader(address), OPTIONS))

    def create(self, load: Load) -> None:
        self._store.Put(rpc_pb2.PutRequest(key=load.topic.encode()))

    def delete(self, load: Load) -> None:
        self._store.DeleteRange(rpc_pb2.DeleteRangeRequest(key=load.topic.encode()))

    def batches(self, load: Load) -> Iterator[Sequence[bytes]]:
        yield [self._item(load).value]

    def verify(self, load: Load) -> None:
        """A swap that lost would have written nothing, and left the version short."""
        *_, last = load.values()
        item = self._item(load)
        expect("swaps and last value", (item.version - 1, item.value), (load.records, last))

    def write_singly(self, load: Load) -> Timing:
        key, held = load.topic.encode(), b""

        def swap(value: bytes) -> None:
            nonlocal held
            request = rpc_pb2.TxnRequest()
            request.compare.add(key=key, target=rpc_pb2.Compare.VALUE, value=held)
            put = request.success.add().request_put
            put.key = key
            put.value = held = value
            self._store.Txn(request)

        return time_each(swap, load.values())

    def _item(self, load: Load) -> Any:
        return self._store.Range(rpc_pb2.RangeRequest(key=load.topic.encode())).kvs[0]
