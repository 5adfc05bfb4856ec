import os
from itertools import count

import fsspec
import pytest

import plait
from plait.cache.intents import Intents
from tests.cache.stores import OFFLINE, Moto, Relay
from tests.servers import Server

_numbers = count()


@pytest.fixture(scope="package", autouse=True)
def offline():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in OFFLINE.items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="package")
def moto(tmp_path_factory):
    with Moto(tmp_path_factory.mktemp("moto")) as running:
        yield running


@pytest.fixture(scope="package")
def shared_server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("plait")) as running:
        yield running
        assert "Traceback" not in running.output()


class World:
    """An empty folder of a store, and a namespace of its own."""

    def __init__(self, protocol, target_options, root, server, folder):
        self.root = root
        self.url = f"{protocol}://{root}"
        self.store = fsspec.filesystem(protocol, use_listings_cache=False, **target_options)
        self.store.mkdir(root)
        self.namespace = f"cache-{next(_numbers)}"
        self.options = {
            "target_protocol": protocol,
            "target_options": target_options,
            "server": server,
            "namespace": self.namespace,
        }
        self.log = plait.connect(server)
        self.intents = Intents(self.log, self.namespace)
        self.folder = folder
        self._caches = []

    def cache(self, **options):
        """With a folder of its own, as on another machine."""
        own = {"cache_dir": str(self.folder / f"cache-{len(self._caches)}")}
        self._caches.append(fsspec.filesystem("plait", **self.options | own | options))
        return self._caches[-1]

    def open_intents(self):
        return list(self.intents.all())

    def close(self):
        for cache in self._caches:
            cache.close()
        self.log.close()


@pytest.fixture
def s3(moto, shared_server, tmp_path):
    world = World("s3", moto.options, f"bucket-{next(_numbers)}", shared_server.address, tmp_path)
    yield world
    world.close()


@pytest.fixture
def local(shared_server, tmp_path):
    world = World("file", {"auto_mkdir": True}, str(tmp_path / "store"), shared_server.address, tmp_path)
    yield world
    world.close()


@pytest.fixture(params=["s3", "local"])
def world(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def relay(shared_server):
    with Relay(shared_server.address) as running:
        yield running


def pytest_collection_modifyitems(config, items):
    """fsspec's glob cases take minutes on moto, so by default they run on the local store alone."""
    if not os.environ.get("PLAIT_ALL_CACHE_TESTS"):
        slow = [item for item in items if "glob_edge_cases[s3" in item.name]
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if item not in slow]
