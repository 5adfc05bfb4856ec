"""Shrinks the product's limits by the seed, so that a few hundred records reach its rare paths."""

from contextlib import ExitStack
from dataclasses import replace
from random import Random
from unittest.mock import patch

from plait.storage.limits import Limits

# The small values that a constant may take in place of its own.
CONSTANTS = {
    "plait.client.bulk.SLICE_RECORDS": [3, 8],
    "plait.client.lane.BATCH_BYTES": [1, 500],
    "plait.client.inbox.MAX_BUFFERED_BYTES": [500, 4000],
    "plait.client.producer.REQUEST_BYTES": [1, 1000],
    "plait.log.rewrite.SMALL_RUN_BYTES": [0, 1000],
    "plait.server.connection.INBOUND_BYTES": [1000, 10_000],
    "plait.server.connection.OUTBOUND_BYTES": [1],
}
CLUSTER_CONSTANTS = {
    "plait.cluster.follower.MAX_CUTS_AHEAD": [3],
    "plait.cluster.follower.MAX_UNJOURNALED_CUTS": [1, 10],
    "plait.cluster.replica.MESSAGE_BYTES": [1, 500],
    "plait.cluster.sequencing.MAX_WRITE_BYTES": [1, 300],
    "plait.log.shards.MAX_SPENT_SHARDS_LISTED": [2],
    "plait.ordering.box.CUTS_PER_READ": [1, 5],
    "plait.ordering.box.MAX_WRITE_KEYS": [2],
}
MACHINE_CONSTANTS = {
    "plait.machines.host.ENTRY_BYTES": [1],
    "plait.machines.host.LOAD_BYTES": [1, 500],
    "plait.machines.replay.CHUNK_BYTES": [30, 200],
    "plait.machines.coordinator.machine.OFFSETS_PER_PART": [1],
}
# These make calls fail, so a calm run keeps them.
FORGETFUL_CONSTANTS = {
    "plait.machines.sessions.SESSION_IDLE_MS": [100, 1000],
    "plait.machines.sessions.MAX_SESSIONS": [1, 2],
}
SLOW_HEARTBEAT_SECONDS = 0.3


def shrink_machine_constants(random: Random, stack: ExitStack, *, calm: bool) -> None:
    shrink_constants(random, stack, MACHINE_CONSTANTS)
    stack.enter_context(patch("plait.machines.host.SNAPSHOT_AFTER_BYTES", random.choice([1, 1000, 4000])))
    if not calm:
        shrink_constants(random, stack, FORGETFUL_CONSTANTS)
        # Always, since to wait these out is much of a run's cost.
        stack.enter_context(patch("plait.client.membership.SESSION_MS", random.choice([1000, 2500])))
        stack.enter_context(patch("plait.client.transaction.TIMEOUT_SECONDS", random.choice([0.3, 2])))


def keeping_producers(limits: Limits) -> Limits:
    return replace(limits, producers=Limits().producers, producer_idle_ms=Limits().producer_idle_ms)


def shrink_cluster_constants(random: Random, stack: ExitStack, *, forgetful: bool) -> None:
    shrink_constants(random, stack, CLUSTER_CONSTANTS)
    if forgetful:  # it makes hand-overs forget producers, whose retries then fail
        shrink_constants(random, stack, {"plait.log.producers.HAND_OVER_WEIGHT": [1, 3]})
    stack.enter_context(patch("plait.cluster.tree.FAN_IN", random.choice([2, 2, 16])))
    if random.random() < 0.8:  # heartbeats are much of a run's cost
        for module in ("settings", "peers", "member"):
            stack.enter_context(patch(f"plait.cluster.{module}.HEARTBEAT_SECONDS", SLOW_HEARTBEAT_SECONDS))


def small_cluster_limits(random: Random) -> Limits:
    pick = random.choice
    return replace(
        small_limits(random),
        segment_bytes=pick([10_000, 50_000]),  # a member's checkpoint alone takes a few thousand
        segment_batches=pick([20, 60, 1000]),
        upkeep_seconds=pick([0.2, 0.5]),
        dead_data_seconds=pick([0.5, 1.5]),
        scrub_seconds=pick([2, 5]),
        copy_after_seconds=pick([0.3, 2, 30]),
        prune_cuts=pick([4, 15, 60]),
    )


def with_small_parts(limits: Limits, random: Random) -> Limits:
    pick = random.choice
    return replace(
        limits,
        cold_min_bytes=pick([1, 1, 1000]),
        cold_part_bytes=pick([1500, 4000, 1 << 20]),
        cold_chunk_bytes=pick([100, 2000]),
        cold_cache_bytes=pick([0, 4000, 1 << 20]),
        cold_survey_seconds=pick([2, 10]),
    )


def shrink_constants(random: Random, stack: ExitStack, constants: dict[str, list[int]] = CONSTANTS) -> None:
    for name, values in constants.items():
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
        cold_grace_seconds=0,
    )
