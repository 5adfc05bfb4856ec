"""Kills a loaded server with -9, again and again, and checks the whole history.

python -m tests.process.kill_campaign --rounds 200
"""

import argparse
import random
import tempfile
import threading
import time
from array import array
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import plait
from plait.log.verify import verify
from plait.runtime.disk import LocalDisk
from tests.servers import Server, plait_with_limits, wait_until

# Small segments, sorted at once, so that kills also land in rolls and rewrites.
SMALL_SEGMENTS = plait_with_limits(segment_bytes=1 << 20, sort_after_seconds=0, upkeep_seconds=0.03)
KEYS = 16


def value_of(writer, number):
    return b"%d %d " % (writer, number) + bytes(number % 90)


def key_of(number):
    return b"%d" % (number % KEYS)


def one_at_a_time(log, writer, first):
    return [log.append("a", value_of(writer, first), key=key_of(first))]


def pipelined(log, writer, first):
    sent = [log.send("a", value_of(writer, n), key=key_of(n)) for n in range(first, first + 100)]
    return [delivery.result() for delivery in sent]


def in_bulk(log, writer, first):
    numbers = range(first, first + 500)
    return log.append_many("b", [value_of(writer, n) for n in numbers], keys=map(key_of, numbers))


def conditionally(log, writer, first):
    return [log.append("c", value_of(writer, first), expect_offset=first)]


WRITERS = [one_at_a_time, pipelined, in_bulk, conditionally]


def campaign(folder, rounds, seed=0):
    """Returns how many records were checked."""
    chance = random.Random(seed)
    stop = threading.Event()
    acknowledged = [array("q") for _ in WRITERS]  # by writer: the position of each of its records
    followed = array("q")  # the hash of each record that a subscriber saw

    def write(writer):
        with plait.connect(server.address, connect_timeout=30) as log:
            while not stop.is_set():
                newest = max(positions[-1] if positions else -1 for positions in acknowledged)
                positions = WRITERS[writer](log, writer, len(acknowledged[writer]))
                assert min(positions) > newest, "an append was ordered before one that had already returned"
                acknowledged[writer].extend(positions)

    def follow():
        for record in subscription:
            assert record.position == len(followed), "the subscriber skipped or repeated a record"
            followed.append(hash((record.partition, record.offset, record.value)))

    def all_have_written_since(counts):
        for job in jobs:
            if job.done():
                job.result()
        return all(len(positions) > count for positions, count in zip(acknowledged, counts, strict=True))

    with Server(folder, command=SMALL_SEGMENTS) as server, ThreadPoolExecutor(len(WRITERS) + 1) as pool:
        with plait.connect(server.address) as log:
            log.create_topic("a", partitions=8)
            log.create_topic("b", partitions=5)
            subscription = log.subscribe()
            jobs = [pool.submit(follow), *(pool.submit(write, writer) for writer in range(len(WRITERS)))]
            try:
                for _ in range(rounds):
                    counts = list(map(len, acknowledged))
                    wait_until(lambda counts=counts: all_have_written_since(counts))
                    if chance.random() < 0.5:
                        log.finalize_shard(log.add_shard().id - 4)
                    time.sleep(chance.uniform(0, 0.15))
                    server.kill()
                    server.start()
            finally:
                stop.set()
            for job in jobs[1:]:
                job.result()
            total = sum(map(len, acknowledged))
            assert log.tail() == total, "records were lost, or stored twice"
            wait_until(lambda: len(followed) == total or jobs[0].done())
            check(log, acknowledged, followed)
        jobs[0].result()
    with closing(LocalDisk(server.data)) as disk:
        report = verify(disk)
    assert (report.damage, report.records) == ([], total)
    return total


def check(log, acknowledged, followed):
    offsets, numbers, count = {}, {}, 0
    for count, record in enumerate(log.read(), start=1):
        writer, number = map(int, record.value.split()[:2])
        assert record.value == value_of(writer, number)
        assert record.position == count - 1 == acknowledged[writer][number]
        assert followed[record.position] == hash((record.partition, record.offset, record.value))
        assert record.offset == offsets.get((record.topic, record.partition), 0)
        assert number > numbers.get((writer, record.key), -1), (
            "a writer's records with one key were reordered"
        )
        offsets[record.topic, record.partition] = record.offset + 1
        numbers[writer, record.key] = number
    assert count == len(followed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        records = campaign(Path(folder), arguments.rounds, arguments.seed)
    print(f"{arguments.rounds} kills, {records} records: none lost, doubled or out of order")
