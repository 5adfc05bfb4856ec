"""A hold keeps records from every kind of removal."""

from datetime import timedelta

import pytest

import plait
from tests.embedded import open_log
from tests.servers import wait_until


def values(log):
    return [record.value for record in log.read("t")]


def test_a_hold_outlasts_a_restart_and_refuses_a_trim_or_a_deletion(tmp_path):
    with open_log(tmp_path) as log:
        positions = log.append_many("t", [b"a", b"b", b"c"])
        log.hold("t", "backup", positions[1])
    with open_log(tmp_path) as log:
        for remove in (lambda: log.trim("t", before=positions[2]), lambda: log.delete_topic("t")):
            with pytest.raises(plait.Denied, match="backup still needs"):
                remove()
        log.trim("t", before=positions[1])
        assert values(log) == [b"b", b"c"]
        log.hold("t", "backup", log.tail())
        with pytest.raises(plait.Denied, match="backup still needs"):
            log.delete_topic("t")
        log.hold("t", "backup", None)
        log.delete_topic("t")


@pytest.mark.parametrize(
    ("policy", "held", "released"),
    [
        ({"retention": timedelta(0)}, [b"2", b"3"], []),
        ({"compact": plait.Compaction(dirty_ratio=0, max_lag_ms=1)}, [b"1", b"2", b"3"], [b"3"]),
    ],
)
def test_retention_and_compaction_go_only_as_far_as_a_hold(tmp_path, policy, held, released):
    def left():
        try:
            return values(log)
        except plait.Trimmed:  # just as it read
            return None

    with open_log(tmp_path, compact_after_seconds=0.05) as log:
        positions = log.append_many("t", [b"0", b"1", b"2", b"3"], [b"k"] * 4)
        log.hold("t", "backup", positions[2])
        log.configure_topic("t", **policy)
        wait_until(lambda: left() == held)
        assert log.status().holds == [plait.HoldInfo("t", "backup", positions[2], True)]
        log.hold("t", "backup", None)
        wait_until(lambda: left() == released)
