"""fsspec's own tests of a filesystem."""

import posixpath

import fsspec
import pytest
from fsspec.tests import abstract


class Fixtures(abstract.AbstractFixtures):
    @pytest.fixture(scope="class", params=["s3", "file"])
    @staticmethod
    def fs(request, moto, shared_server, tmp_path_factory):
        fs = fsspec.filesystem(
            "plait",
            target_protocol=request.param,
            target_options=moto.options if request.param == "s3" else {"auto_mkdir": True},
            server=shared_server.address,
            cache_dir=str(tmp_path_factory.mktemp("cache")),
        )
        yield fs
        fs.close()

    @pytest.fixture
    def fs_path(self, fs, tmp_path, request):
        path = str(tmp_path / "store") if fs.root_marker else f"abstract-{abs(hash(request.node.nodeid))}"
        fs.mkdir(path)
        return path

    @pytest.fixture
    def fs_join(self):
        return posixpath.join

    @pytest.fixture
    def supports_empty_directories(self, fs):
        return bool(fs.root_marker)


class TestCopy(abstract.AbstractCopyTests, Fixtures):
    pass


class TestGet(abstract.AbstractGetTests, Fixtures):
    pass


class TestPut(abstract.AbstractPutTests, Fixtures):
    pass


class TestPipe(abstract.AbstractPipeTests, Fixtures):
    pass


class TestOpen(abstract.AbstractOpenTests, Fixtures):
    pass
