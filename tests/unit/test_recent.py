"""Readers at the tail are served from memory, and get the same as from the disk."""

import random
from contextlib import suppress

import pytest

import plait
from plait.storage.store import View
from tests.embedded import open_log


def test_a_subscriber_that_keeps_up_needs_no_disk(plait_log, monkeypatch):
    reader = plait_log.subscribe("t")
    plait_log.append("t", "first")
    assert next(reader).value == b"first"
    monkeypatch.delattr(View, "read")
    for number in range(50):
        plait_log.append("other", "x")
        position = plait_log.append("t", bytes([number]) * 10_000)
        assert (record := next(reader)).position == position and record.value == bytes([number]) * 10_000


@pytest.mark.parametrize("topics", [(), ("a",)])
def test_followers_see_what_a_later_read_does(tmp_path, topics):
    pick = random.Random(1).choice

    def refused(tx):
        tx.map("m").expect({"never": 1})
        tx.append("a", "aborted")

    with open_log(tmp_path, page_bytes=20_000, page_batches=3) as log:
        reader, followed = log.subscribe(*topics), []
        steps = [
            lambda: log.append(pick("ab"), bytes(pick([0, 100, 1000, 3000]))),
            lambda: log.append_many(pick("ab"), [b"x"] * pick([2, 40])),
            lambda: log.atomically(lambda tx: tx.append("a", "committed")),
            lambda: log.atomically(refused),
        ]
        for _ in range(60):
            for _ in range(pick([1, 1, 6])):
                with suppress(plait.Conflict):
                    pick(steps)()
            last = log.append("a", "last")
            while not followed or followed[-1].position < last:
                followed.append(next(reader))
    with plait.open(tmp_path) as log:
        assert followed == list(log.read(*topics))
    assert {b"committed", b"aborted"} & {record.value for record in followed} == {b"committed"}
