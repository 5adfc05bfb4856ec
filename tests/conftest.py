import compileall
import gc
import os

import pytest
from hypothesis import settings

import plait
from tests.servers import Server

os.environ["PLAIT_HTTP"] = "off"  # so that servers do not vie for the default port

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """As an install does. Where Python writes no bytecode, each process would compile all of Plait."""
    if not hasattr(config, "workerinput"):
        compileall.compile_dir(plait.__path__[0], quiet=2)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the tests import stays for good, so the garbage collector need not search it again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture
def server(tmp_path):
    with Server(tmp_path) as running:
        yield running
        assert "Traceback" not in running.output()


@pytest.fixture
def log(server):
    with plait.connect(server.address) as client:
        yield client
