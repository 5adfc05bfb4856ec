"""Operators, through the test helper."""

import pytest

from plait.streams import testing
from tests.streams import workload


@pytest.mark.parametrize(("epoch", "state_memory"), [(None, 1 << 28), (97, 0), (600, 1 << 28)])
def test_every_operator_agrees_with_its_batch_query_wherever_epochs_end(epoch, state_memory):
    pairs = list(workload.events(1, 2500))
    written = testing.run(workload.build(state_memory=state_memory), pairs, epoch=epoch)
    workload.compare(written, workload.expected(pairs))
    assert not written["all.dead"]
