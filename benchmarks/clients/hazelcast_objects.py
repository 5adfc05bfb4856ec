"""Hazelcast's CP subsystem. Its CP map is not free, so each key is an atomic reference."""

import os
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from time import perf_counter
from typing import Any

from hazelcast import HazelcastClient

from benchmarks.clients.base import Stopwatch, Timing
from benchmarks.clients.objects import TASKS, Objects, Operation, share
from benchmarks.load import Load

PROBES = 100


class HazelcastObjects(Objects):
    def __init__(self, address: str) -> None:
        """Through the member that answers soonest, as a rule the leader: the others forward to it."""
        clients = [HazelcastClient(cluster_members=[at], smart_routing=False) for at in address.split(",")]
        for client in clients:
            _latency(client)  # warms the members up
        best, *others = sorted(clients, key=_latency)
        for client in others:
            client.shutdown()
        self._cp = best.cp_subsystem
        # Threads that open the session at once each get their own, and lose their locks. This keeps one open.
        self._cp.get_lock(f"session-{os.getpid()}").blocking().lock()
        self._threads = ThreadPoolExecutor(TASKS)

    def delete(self, load: Load) -> None:
        """Its objects are tiny, and destroying one would leave a marker in its place."""

    def adder(self) -> Operation:
        counters = self._each(self._cp.get_atomic_long)
        return lambda task: counters[task].add_and_get(1)

    def putter(self) -> Operation:
        references = self._each(self._cp.get_atomic_reference)
        return lambda task: references[task].set(bytearray(self.values[task]))

    def getter(self) -> Operation:
        references = self._each(self._cp.get_atomic_reference)
        return lambda task: references[task].get().continue_with(lambda done: bytes(done.result()))

    def locker(self) -> Operation:
        locks = [lock.blocking() for lock in self._each(self._cp.get_lock)]

        def cycle(task: int) -> None:
            self.fences[self.names[task]].append(locks[task].lock())
            locks[task].unlock()

        return cycle

    def drive(self, operation: Operation, load: Load) -> tuple[Timing, list[list[Any]]]:
        """Each task is a chain of callbacks on the client's own thread, which spares all switching."""
        results: list[list[Any]] = [[] for _ in range(TASKS)]
        ends: list[Future[None]] = [Future() for _ in range(TASKS)]

        def go_on(task: int) -> None:
            if len(results[task]) < share(load, task):
                sent_at = perf_counter()
                operation(task).add_done_callback(partial(answered, task, sent_at))
            else:
                ends[task].set_result(None)

        def answered(task: int, sent_at: float, answer: Any) -> None:
            if error := answer.exception():
                ends[task].set_exception(error)
                return
            watch.acknowledged(sent_at)
            results[task].append(answer.result())
            go_on(task)

        watch = Stopwatch()
        for task in range(TASKS):
            go_on(task)
        for end in ends:
            end.result()
        return watch.stop(), results

    def drive_locks(self, operation: Operation, load: Load) -> tuple[Timing, list[list[Any]]]:
        """A lock belongs to a thread, so here each task must be one."""

        def work(task: int) -> list[Any]:
            for _ in range(share(load, task)):
                sent_at = perf_counter()
                operation(task)
                watch.acknowledged(sent_at)
            return []

        watch = Stopwatch()
        results = list(self._threads.map(work, range(TASKS)))
        return watch.stop(), results

    def _each(self, get_proxy: Any) -> list[Any]:
        proxies = {name: get_proxy(name) for name in dict.fromkeys(self.names)}
        return [proxies[name] for name in self.names]


def _latency(client: HazelcastClient) -> float | None:
    counter, watch = client.cp_subsystem.get_atomic_long("probe").blocking(), Stopwatch()
    for _ in range(PROBES):
        sent_at = perf_counter()
        counter.get()
        watch.acknowledged(sent_at)
    return watch.stop().p50_ms
