import pytest

import plait


@pytest.fixture
def other(plait_log):
    """A second client of the same server."""
    with plait.connect(plait_log.address) as client:
        yield client
