"""Each test breaks the product from outside, and some seed must then fail for the right reason."""

import re
from itertools import count, islice
from unittest.mock import patch

import pytest
from msgspec.structs import replace

from plait.client.group_reading import _Dealt
from plait.cluster.member import Member
from plait.log import producers, transactions
from plait.log.intake import Intake
from plait.log.ordered_reads import OrderedReader
from plait.log.timeouts import Timeouts
from plait.machines.coordinator.machine import Coordinator
from plait.machines.coordinator.writers import Writers
from plait.machines.replay import Replay
from plait.machines.sessions import Sessions
from plait.ordering.sequencer import Tally
from plait.server.kafka import fetching
from plait.storage import index
from plait.storage.journal import Journal, Mark
from plait.storage.store import Store
from tests.simulation.disk import SimulatedDisk, SimulatedFile
from tests.simulation.etcd import EtcdConnection
from tests.simulation.faults import Faults
from tests.simulation.history import Violation
from tests.simulation.scenario import mode_of, simulate

LOSS = r"lost or skipped|one position|stored twice|went back|went before|verify found damage|rolled back"
SHOWN = r"refused record was stored|only a part of a transaction"
MAX_SEEDS = 200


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
    return patch.object(index, "is_intact", lambda *_: True)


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
    return patch.object(producers, "to_hand_over", lambda state, end: replace(end, producers={}))


def no_fresh_read():
    async def stale(member):
        pass

    return patch.object(Member, "fresh", stale)


def no_wait_for_open_transactions():
    return patch.object(transactions, "is_undecided", lambda *_: False)


def no_stable_offset():
    return patch.object(fetching, "stable_offset", lambda state, partition: partition.end.offset)


def no_list_of_aborts():
    return patch.object(transactions, "is_aborted", lambda *_: False)


def no_timeout_of_transactions():
    return patch.object(Timeouts, "overdue", lambda _: [])


def no_fencing_by_epoch():
    """Of a producer whose transaction has timed out."""
    return patch.object(Writers, "fence", lambda *_: None)


def no_fencing_by_generation():
    return patch.object(Coordinator, "_check_may_commit", lambda *_, **__: None)


def no_wait_for_the_reader_before_a_commit():
    settle = _Dealt.settle
    return patch.object(_Dealt, "settle", lambda dealt, progress, **_: settle(dealt, progress, last_too=True))


def no_verdicts_in_snapshots():
    snapshot = Replay.snapshot

    def forgetful(replay):
        with patch.object(replay._step, "verdicts", {}):
            return snapshot(replay)

    return patch.object(Replay, "snapshot", forgetful)


def no_receipts_in_snapshots():
    return patch.object(Sessions, "receipts", lambda *_: iter(()))


def no_sessions():
    return patch.object(Sessions, "apply", lambda sessions, once, step, work: work())


# With the faults that are named, a bug shows within a few seeds. With none, the seed picks them.
BUGS = [
    (no_journal_sync, "records faults", ["lose_power"], LOSS),
    (no_directory_sync, "records faults", ["lose_power"], LOSS + "|directory is empty"),
    (no_deduplication, "records faults", [], "stored twice|more was stored|refused record was stored"),
    (no_rewriting_in_recovery, "records faults", ["fail_sync"], LOSS),
    (no_trimmed_error, "records calm", [], "lost or skipped|offsets have a gap"),
    (no_checksum_on_reads, "records damage", [], "nobody wrote|has moved"),
    (no_removal_of_files, "records calm", [], "stay on disk"),
    (no_wait_for_backups, "records cluster calm", [], "acknowledged before .* had synced it"),
    (
        no_compare_and_swap,
        "records cluster faults",
        ["doubt_etcd", "pause_server"],
        "servers disagree|" + LOSS,
    ),
    (no_producers_handed_over, "records cluster faults", ["crash", "stall"], "stored twice|more was stored"),
    (no_fresh_read, "records cluster faults", ["bridge"], "tail went back|lost or skipped"),
    (no_wait_for_open_transactions, "transactions calm", [], SHOWN),
    (no_list_of_aborts, "transactions calm", [], SHOWN),
    (no_timeout_of_transactions, "transactions faults", ["crash_client"], "is stuck|made no progress"),
    (no_stable_offset, "pipeline calm", [], SHOWN),
    (no_fencing_by_epoch, "pipeline faults", ["pause"], "not exactly one|output was lost|" + SHOWN),
    (no_fencing_by_generation, "pipeline faults", ["pause"], "not exactly one|offset went back"),
    (
        no_wait_for_the_reader_before_a_commit,
        "groups faults",
        ["crash_client"],
        "group never|group skipped|before its record",
    ),
    (no_verdicts_in_snapshots, "machine faults", ["crash"], "differs from the live one.*verdicts"),
    (no_receipts_in_snapshots, "machine calm", [], "differs from the live one.*results"),
    (no_sessions, "machine faults", ["reset", "stall"], "took effect twice"),
]


@pytest.mark.parametrize(("bug", "mode", "faults", "symptom"), BUGS, ids=[bug.__name__ for bug, *_ in BUGS])
def test_it_is_caught(bug, mode, faults, symptom, monkeypatch):
    if faults:
        monkeypatch.setattr(Faults, "some", lambda self: [getattr(self, name) for name in faults])
    with bug():
        for seed in islice((seed for seed in count() if mode_of(seed) == mode), MAX_SEEDS):
            try:
                simulate(seed)
            except Violation as violation:
                if re.search(symptom, str(violation)):
                    return
    pytest.fail("no seed noticed")
