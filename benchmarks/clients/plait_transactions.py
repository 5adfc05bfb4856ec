"""Transactions through Plait's own client."""

from benchmarks.clients.base import Timing, expect
from benchmarks.clients.plait_log import PlaitClient
from benchmarks.clients.transacting import producers, time_producers
from benchmarks.load import Load, checksum


class PlaitTransactions(PlaitClient):
    def transact(self, load: Load) -> Timing:
        log = self._log

        def commit(value: bytes) -> None:
            with log.transaction() as transaction:
                for partition in range(load.partitions):
                    transaction.append(load.topic, value, partition=partition)

        return time_producers([commit] * producers(load), load)

    def verify(self, load: Load) -> None:
        expect("checksum", sum(map(checksum, self.batches(load))), load.partitions * load.checksum())
