"""A pytest plugin for users' own tests. Installing Plait registers it."""

from collections.abc import Iterator

import pytest

from plait.client.blocking import Log, open


@pytest.fixture
def plait_log(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Log]:
    """A client of a real, empty Plait server. Other clients, Kafka's too, reach it at `plait_log.address`."""
    with open(tmp_path_factory.mktemp("plait"), listen="127.0.0.1:0") as log:
        yield log
