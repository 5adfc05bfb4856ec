import pytest

from tests.servers import require_program


@pytest.fixture(autouse=True)
def go():
    require_program("go")
