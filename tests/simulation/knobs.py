"""Shrinks the product's limits by the seed, so that a few hundred records reach its rare paths."""

from contextlib import ExitStack
from random import Random
from unittest.mock import patch

from plait.storage.limits import Limits

# The small values that a constant may take in place of its own.
CONSTANTS = {
    "plait.client.bulk.SLICE_RECORDS": [3, 8],
    "plait.client.lane.BATCH_BYTES": [1, 500],
    "plait.client.outbox.MAX_BUFFERED_BYTES": [500, 4000],
    "plait.client.producer.REQUEST_BYTES": [1, 1000],
    "plait.log.rewrite.SMALL_RUN_BYTES": [0, 1000],
    "plait.server.connection.INBOUND_BYTES": [1000, 10_000],
    "plait.server.connection.OUTBOUND_BYTES": [1],
}


def shrink_constants(random: Random, stack: ExitStack) -> None:
    for name, values in CONSTANTS.items():
        if random.random() < 0.5:
            stack.enter_context(patch(name, random.choice(values)))


def small_limits(random: Random) -> Limits:
    pick = random.choice
    return Limits(
        segment_bytes=pick([3000, 10_000, 50_000]),
        segment_batches=pick([8, 40, 1000]),
        block_bytes=pick([300, 4000]),
        index_cache_bytes=pick([4000, 20_000, 1 << 20]),
        journal_reserve_bytes=pick([500, 2000]),
        journal_growth_bytes=pick([100, 4000]),
        disk_reserve_bytes=pick([2000, 20_000]),
        page_bytes=pick([500, 5000, 1 << 20]),
        page_batches=pick([3, 4096]),
        page_records=pick([10, 1 << 16]),
        producer_idle_ms=pick([300, 3000, 1 << 30]),
        producers=pick([3, 1000]),
        upkeep_seconds=pick([0.1, 0.5]),
        sort_after_seconds=pick([0, 1, 30]),
        dead_data_seconds=pick([0.5, 3]),
    )
