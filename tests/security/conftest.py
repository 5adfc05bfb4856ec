import pytest

from tests.security.secured import Secured


@pytest.fixture(scope="package")
def secured(tmp_path_factory):
    """A server with TLS and login, shared by the tests, which therefore use names of their own."""
    with Secured(tmp_path_factory.mktemp("secured"), "--http", "127.0.0.1:0") as running:
        yield running
        assert "Traceback" not in running.output()


@pytest.fixture
def admin(secured):
    with secured.connect() as log:
        yield log
