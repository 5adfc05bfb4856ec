"""The checks that no planted bug reaches, on histories written by hand."""

from itertools import count

import pytest

from tests.linearizability import available, checks
from tests.linearizability.history import Call
from tests.linearizability.workloads import LAST_KEY

ids = count(1)


def call(model, action, args, began=0, ended=1, result=(), outcome="done", subject=None):
    if outcome != "done":
        ended = result = None
    return Call(next(ids), model, subject or model, action, args, began, ended, result, outcome)


def violations(*calls):
    return "\n".join(checks.violations([*calls, call("watch", LAST_KEY, [0, 0, 1])]))


@pytest.mark.parametrize(
    ("outcome", "read_began", "value", "legal"),
    [
        *(("done", 5, 0, True), ("done", 11, 7, True), ("done", 11, 0, False)),
        *(("unknown", 11, 0, True), ("unknown", 11, 7, True), ("refused", 11, 7, False)),
    ],
)
def test_what_a_read_may_give_after_a_write(outcome, read_began, value, legal):
    write = call("register", "write", [7], 0, 10, outcome=outcome)
    assert (not violations(write, call("register", "read", [], read_began, 20, [value]))) == legal


def test_a_fence_that_falls():
    holds = [
        each
        for fence, at in ((2, 0), (1, 10))
        for each in (
            call("lock", "acquire", [], at, at + 1, [fence]),
            call("lock", "release", [fence], at + 2, outcome="unknown"),
        )
    ]
    assert "fences do not rise" in violations(*holds)


def test_a_transfer_with_half_of_its_records():
    transfer = call("bank", "transfer", [0, 1, 5], outcome="unknown")
    assert "not all or nothing" in violations(
        transfer, call("ledger", "entry", [transfer.id, 0, 0], subject="0")
    )


@pytest.mark.parametrize(
    ("story", "symptom"),
    [
        ([("left", 9)], "from nowhere"),
        ([("put", 9), ("delivery", 9, 1), ("acknowledge", 9, 1), ("left", 9)], "came again"),
        ([("put", 9), ("delivery", 9, 1), ("delivery", 9, 1), ("left", 9)], "two workers"),
    ],
)
def test_a_queue_that_misbehaves(story, symptom):
    assert symptom in violations(*(call("queue", action, args) for action, *args in story))


def test_available_objects_that_misbehave():
    calls = [
        *(call("available", "ids", [1, 2]), call("available", "ids", [2, 3]), call("available", "add", [4])),
        *(call("available", "count", [1], 0, 1, [2]), call("available", "count", [1], 2, 3, [1])),
    ]
    assert [found.partition(":")[0] for found in available.violations(calls, 1, {5})] == [
        *("an id was given twice", "the counter is wrong", "the counter went back"),
        *("a member was lost", "a member came from nowhere"),
    ]
