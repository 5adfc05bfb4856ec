import pytest

from tests.clients.raw import RawClient


@pytest.fixture
def raw(server, log):
    """A connection to a server that has the empty topic "t"."""
    log.create_topic("t")
    with RawClient(server.address) as client:
        yield client
