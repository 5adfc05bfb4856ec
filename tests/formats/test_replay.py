"""A machine's log that an earlier release wrote leads to the state that it did then."""

import pytest
from msgspec import msgpack

from plait.machines.coordinator.commands import Command
from plait.machines.coordinator.machine import Coordinator
from plait.machines.machine import Step
from plait.wire.messages import TransactionId

X, Y = ["x", 1, 0], ["y", 2, 0]  # writers: a name, a producer and an epoch


def offsets(offset):
    return ["SetOffsets", ["g", "", None, -1], {"t": [7, {0: [offset, -1, ""]}]}]


def offset_after(*log):
    coordinator, step = Coordinator(), Step()
    inits = [(["InitWriter", [name, -1, -1], 60_000, producer], None) for name, producer, _ in (X, Y)]
    for command, writer in [*inits, *log]:
        step.transaction = writer and TransactionId(writer[1], writer[2], 1)
        coordinator.apply(msgpack.decode(msgpack.encode(command), type=Command), step)
    return coordinator.groups["g"].offsets["t"].partitions[0].offset


@pytest.mark.parametrize(
    "meanwhile",
    [[(offsets(20), None)], [(["StageOffsets", Y, offsets(20)], Y), (["Decide", Y, True], Y)]],
    ids=["a commit", "a transaction"],
)
def test_in_a_log_of_0_2_0_the_offset_that_was_decided_last_stays(meanwhile):
    assert offset_after((["StageOffsets", X, offsets(10)], X), *meanwhile, (["Decide", X, True], X)) == 10


@pytest.mark.parametrize("deletion", [["DeleteGroup", "g"], ["DeleteOffsets", "g", {"t": [0]}]])
def test_in_a_log_of_0_2_1_a_transaction_brings_deleted_offsets_back(deletion):
    staging = (["StageOffsets", X, [*offsets(10), True]], X)
    assert offset_after((offsets(5), None), staging, (deletion, None), (["Decide", X, True], X)) == 10
