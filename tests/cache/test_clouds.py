"""Stand-ins that behave as the sources of gcsfs and adlfs do, where those differ from s3fs."""

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import plait
from tests.cache.conftest import World


class Cloud(MemoryFileSystem):
    async_impl = True
    _find = None  # it has a flat listing of its own

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.rpartition("://")[2])

    def info(self, path, **options):
        info = super().info(path, **options)
        return info | {"etag": str(info.get("created"))}


class Google(Cloud):
    protocol = "gs"

    def mv(self, source, target, **options):
        super().mv(source, target, **options)

    def info(self, path, **options):
        encoded = {"contentEncoding": "gzip", "size": 2} if path.endswith("zipped") else {}
        return super().info(path, **options) | encoded

    def cat_file(self, path, start=None, end=None, concurrency=4):
        if path.endswith("zipped"):
            assert (start, end, concurrency) == (None, None, 1), "a range of gzip cannot be decoded"
        return super().cat_file(path, start, end)

    def rm_file(self, path):
        if path.endswith("guarded"):
            raise OSError(f"Forbidden: {path}")
        super().rm_file(path.partition("#")[0])


class Azure(Cloud):
    protocol = "abfs"

    def find(self, path, maxdepth=None, **options):
        return [path] if self.isfile(path) else super().find(path, **options)

    def cp_file(self, source, target, **options):
        self.pipe_file(target, b"" if source.endswith("pending") else self.cat_file(source))


def world_of(kind):
    @pytest.fixture
    def fixture(shared_server, tmp_path):
        fsspec.register_implementation(name := f"like-{kind.protocol}", kind)
        world = World(name, {}, f"/{tmp_path.name}", shared_server.address, tmp_path)
        yield world
        world.close()
        world.store.rm(world.root, recursive=True)

    return fixture


google, azure = world_of(Google), world_of(Azure)


def test_googles_own_move_loses_no_file_either(google):
    fs, files = google.cache(), [f"{google.root}/a/x", f"{google.root}/b/x"]
    fs.pipe(dict.fromkeys(files, b"kept"))
    with pytest.raises(plait.Invalid, match="all but one of 2"):
        fs.mv(files, f"{google.root}/to/")
    fs.mv(files[0], moved := f"{google.root}/c")
    assert fs.find(google.root) == [files[1], moved]


def test_a_file_that_google_decompresses_is_read_whole(google):
    fs, path = google.cache(), f"{google.root}/zipped"
    fs.pipe_file(path, b"longer than its size")
    assert fs.cat_file(path) == b"longer than its size"


def test_a_change_that_google_forbids_leaves_no_intent_open(google):
    with pytest.raises(OSError, match="Forbidden"):
        google.cache().rm_file(f"{google.root}/guarded")
    assert not google.open_intents()


@pytest.mark.parametrize("version", ["#1700000000000000", "?generation=1", "?versionid=1", "?versionId=1"])
def test_a_change_to_a_version_is_one_to_its_file(google, version):
    naming = google.cache()._live().store.naming
    assert naming.changed_by(f"bucket/key{version}") == naming.changed_by("bucket/key")


def test_azure_finds_a_file_and_removes_no_deeper_than_asked(azure):
    fs, files = azure.cache(), [f"{azure.root}/d/a", f"{azure.root}/d/deep/b"]
    fs.pipe(dict.fromkeys(files, b"data"))
    assert fs.find(files[0], detail=True)[files[0]]["size"] == 4
    fs.rm(f"{azure.root}/d", recursive=True, maxdepth=1)
    assert fs.find(azure.root) == files[1:]


def test_a_move_keeps_its_source_while_azure_is_still_copying(azure):
    fs, done, pending = azure.cache(), f"{azure.root}/done", f"{azure.root}/pending"
    fs.pipe(dict.fromkeys([done, pending], b"data"))
    fs.mv(done, f"{done}-moved")
    with pytest.raises(OSError, match="still copying"):
        fs.mv(pending, f"{pending}-moved")
    assert fs.cat_file(pending) == fs.cat_file(f"{done}-moved") == b"data" and not fs.exists(done)
