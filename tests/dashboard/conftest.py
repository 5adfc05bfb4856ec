import pytest

from tests.dashboard.web import WITH_HTTP, http_of
from tests.servers import Server


@pytest.fixture
def server(tmp_path):
    with Server(tmp_path, *WITH_HTTP) as running:
        yield running
        assert "Traceback" not in running.output()


@pytest.fixture
def web(server):
    return http_of(server)
