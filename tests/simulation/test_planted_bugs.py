"""Each test breaks the product from outside, and some seed must then fail for the right reason."""

import re
from unittest.mock import patch

import pytest

from plait.log.intake import Intake
from plait.log.ordered_reads import OrderedReader
from plait.storage import batches
from plait.storage.journal import Journal, Mark
from plait.storage.store import Store
from tests.simulation.disk import SimulatedDisk, SimulatedFile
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


@pytest.mark.parametrize(
    ("bug", "mode", "symptom"),
    [
        (no_journal_sync, "faults", LOSS),
        (no_directory_sync, "faults", LOSS + "|directory is empty"),
        (no_deduplication, "faults", "stored twice|more was stored|refused record was stored"),
        (no_rewriting_in_recovery, "faults", LOSS),
        (no_trimmed_error, "calm", "lost or skipped|offsets have a gap"),
        (no_checksum_on_reads, "damage", "nobody wrote|has moved"),
        (no_removal_of_files, "calm", "stay on disk"),
    ],
)
def test_it_is_caught(bug, mode, symptom):
    with bug():
        for seed in (seed for seed in range(400) if mode_of(seed) == mode):
            try:
                simulate(seed)
            except Violation as violation:
                if re.search(symptom, str(violation)):
                    return
    pytest.fail("no seed noticed")
