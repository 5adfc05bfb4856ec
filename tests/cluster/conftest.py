import pytest

from tests.cluster.clusters import Cluster


@pytest.fixture
def cluster(tmp_path):
    """Three servers, for a test that does them harm."""
    with Cluster(tmp_path) as running:
        running.grow(3)
        yield running
