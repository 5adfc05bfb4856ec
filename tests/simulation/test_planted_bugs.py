"""Each test breaks the product from outside, and some seed must then fail for the right reason."""

import re
from unittest.mock import patch

import pytest
from msgspec.structs import replace

from plait.cluster.member import Member
from plait.log import producers
from plait.log.intake import Intake
from plait.log.ordered_reads import OrderedReader
from plait.ordering.sequencer import Tally
from plait.storage import batches
from plait.storage.journal import Journal, Mark
from plait.storage.store import Store
from tests.simulation.disk import SimulatedDisk, SimulatedFile
from tests.simulation.etcd import EtcdConnection
from tests.simulation.faults import Faults
from tests.simulation.history import Violation
from tests.simulation.scenario import mode_of, simulate

LOSS = r"lost or skipped|one position|stored twice|went back|went before|verify found damage|rolled back"


def no_journal_sync():
    append = Journal.append

    def unsynced(*args):
        with patch.object(SimulatedFile, "sync"):
            append(*args)

    return patch.object(Journal, "append", unsynced)


def no_directory_sync():
    return patch.object(SimulatedDisk, "sync_names", lambda disk: None)


def no_deduplication():
    return patch.object(Intake, "_follows", lambda *_: True)


def no_rewriting_in_recovery():
    resume = Journal.resume

    def trusting(disk, segment, end, mark, limits):
        return resume(disk, segment, end, mark and Mark(segment.last, end), limits)

    return patch.object(Journal, "resume", trusting)


def no_trimmed_error():
    return patch.object(OrderedReader, "_check_intact", lambda *_: None)


def no_checksum_on_reads():
    return patch.object(batches, "is_intact", lambda *_: True)


def no_removal_of_files():
    return patch.object(Store, "remove_files", lambda *_: None)


def no_wait_for_backups():
    durable = Tally.durable

    def primary_alone(tally, shards):
        return durable(tally, {n: replace(shard, replicas=shard.replicas[:1]) for n, shard in shards.items()})

    return patch.object(Tally, "durable", primary_alone)


def no_compare_and_swap():
    """Once the cluster is founded, that is."""
    holds = EtcdConnection._holds
    return patch.object(EtcdConnection, "_holds", lambda store, key, old: bool(old) or holds(store, key, old))


def no_producers_handed_over():
    return patch.object(producers, "with_latest", lambda end, count: replace(end, producers={}))


def no_fresh_read():
    async def stale(member):
        pass

    return patch.object(Member, "fresh", stale)


# With the faults that are named, a bug shows within a few seeds. With none, the seed picks them.
BUGS = [
    (no_journal_sync, "faults", ["lose_power"], LOSS),
    (no_directory_sync, "faults", ["lose_power"], LOSS + "|directory is empty"),
    (no_deduplication, "faults", [], "stored twice|more was stored|refused record was stored"),
    (no_rewriting_in_recovery, "faults", ["fail_sync"], LOSS),
    (no_trimmed_error, "calm", [], "lost or skipped|offsets have a gap"),
    (no_checksum_on_reads, "damage", [], "nobody wrote|has moved"),
    (no_removal_of_files, "calm", [], "stay on disk"),
    (no_wait_for_backups, "cluster calm", [], "acknowledged before .* had synced it"),
    (no_compare_and_swap, "cluster faults", ["doubt_etcd", "pause_server"], "servers disagree|" + LOSS),
    (no_producers_handed_over, "cluster faults", ["crash", "stall"], "stored twice|more was stored"),
    (no_fresh_read, "cluster faults", ["bridge"], "tail went back|lost or skipped"),
]


@pytest.mark.parametrize(("bug", "mode", "faults", "symptom"), BUGS, ids=[bug.__name__ for bug, *_ in BUGS])
def test_it_is_caught(bug, mode, faults, symptom, monkeypatch):
    if faults:
        monkeypatch.setattr(Faults, "some", lambda self: [getattr(self, name) for name in faults])
    with bug():
        for seed in (seed for seed in range(800) if mode_of(seed) == mode):
            try:
                simulate(seed)
            except Violation as violation:
                if re.search(symptom, str(violation)):
                    return
    pytest.fail("no seed noticed")
