"""Each stored format is refused in a newer version. Cold data and backups are in their own suites."""

import asyncio
import json
import struct

import msgspec
import pytest
from google_crc32c import value as crc32c

import plait
from plait import streams
from plait.cache import blocks as cache_blocks
from plait.cli.mirror import mirror
from plait.jobs import stored
from plait.machines import entries
from plait.ordering import box
from plait.server.access import first_user
from plait.storage.blocks import FORMAT_VERSION
from plait.streams import shuffle
from tests.cluster.clusters import Cluster, refusal_of, run_plait
from tests.embedded import open_log
from tests.formats.stored import VERSIONS, dump_etcd, load_etcd, unpack

ADVICE = r"is in format \d+, and this Plait reads \d+; upgrade Plait$"
NEVER = {"upkeep_seconds": 1e6, "sort_after_seconds": 1e6}


@pytest.fixture
def sample(tmp_path):
    return unpack(VERSIONS[-1], tmp_path / "sample")


def make_newer(*paths):
    assert paths
    for path in paths:
        data = bytearray(path.read_bytes())
        struct.pack_into("<I", data, 8, FORMAT_VERSION + 1)
        struct.pack_into("<I", data, 20, crc32c(bytes(data[:20])))
        path.write_bytes(data)


def files_in(data):
    return {path.name: path.read_bytes() for path in data.iterdir()}


@pytest.mark.parametrize("pattern", ["0*.journal", "synced", "available-*.journal", "available-synced"])
def test_a_server_does_not_start_on_a_newer_file(sample, pattern):
    data = sample / "single"
    make_newer(newer := max(data.glob(pattern)))
    before = newer.read_bytes()
    with pytest.raises(plait.Corrupt, match=ADVICE), open_log(data, **NEVER):
        pass
    assert newer.read_bytes() == before


@pytest.mark.parametrize("pattern", ["0*.run", "0*.journal"])
def test_a_reader_stops_at_a_newer_closed_file(sample, pattern):
    data = sample / "single"
    make_newer(*sorted(data.glob(pattern))[:-1])
    with open_log(data, **NEVER) as log, pytest.raises(plait.Corrupt, match="upgrade Plait"):
        list(log.read("plain", "bulk"))


def test_a_newer_index_is_built_again(sample):
    make_newer(*sample.glob("single/*.index"))
    expected = json.loads((sample / "single.json").read_text())["topic bulk"]["records"]
    with open_log(sample / "single") as log:
        assert [record.position for record in log.read("bulk")] == [record[0] for record in expected]


@pytest.mark.parametrize("command", ["verify", "truncate"])
def test_the_offline_commands_leave_a_newer_directory_alone(sample, command):
    make_newer(*[path for path in sample.glob("single/*") if path.read_bytes().startswith(b"PLAIT")])
    before = files_in(sample / "single")
    assert "upgrade Plait" in "".join(run_plait(command, sample / "single", status=1))
    assert files_in(sample / "single") == before


def test_a_newer_member_file_is_refused(sample):
    make_newer((data := min(sample.glob("member-*"))) / "member")
    with pytest.raises(plait.Corrupt, match=ADVICE), open_log(data):
        pass


def test_an_opened_directory_is_marked_so_that_older_releases_refuse_it(tmp_path):
    data = unpack(VERSIONS[0], tmp_path) / "single"
    with open_log(data):
        pass
    assert struct.unpack_from("<I", (data / "synced").read_bytes(), 8) == (FORMAT_VERSION,)


def test_a_newer_etcd_is_refused(tmp_path):
    keys = {"plait/head": msgspec.msgpack.encode([box.FORMAT_VERSION + 1, {"any": "layout"}]).hex()}
    with Cluster(tmp_path) as cluster:
        asyncio.run(load_etcd(cluster.etcd.urls, keys))
        assert refusal_of(cluster.new_server()).endswith("upgrade Plait")
        assert asyncio.run(dump_etcd(cluster.etcd.urls)) == keys


def test_a_newer_machines_log_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as newer:
        newer.setattr(entries, "FORMAT", b"%d" % (int(entries.FORMAT) + 1))
        with open_log(tmp_path) as log:
            log.counter("visits").add(1)
    with pytest.raises(plait.Error, match="upgrade Plait"), open_log(tmp_path) as log:
        log.counter("visits").get()


def test_a_newer_job_is_refused(sample):
    with open_log(sample / "single") as log:
        board = log.namespace("job.sample").map("board")
        board.put("job", board.get("job") | {"format": stored.FORMAT + 1})
        with pytest.raises(plait.Invalid, match=f"in format {stored.FORMAT + 1}"):
            streams.describe(log, "sample")
    with pytest.raises(plait.Invalid, match=ADVICE):
        shuffle.decode(msgspec.msgpack.encode([stored.FORMAT + 1, "any layout"]), "topic", 0)


def test_a_newer_first_user_is_refused(sample):
    (sample / "first-user.json").write_text(json.dumps({"format": first_user.FORMAT + 1}))
    with pytest.raises(plait.Invalid, match="needs a newer Plait"):
        first_user.watch(str(sample / "first-user.json"))


def test_a_newer_mirrors_progress_is_refused(plait_log, tmp_path):
    plait_log.append("plait-mirror", '{"type": "mark/2"}', key="orders/0")
    with plait.open(tmp_path / "source", listen="127.0.0.1:0") as source:
        source.append("orders", "one")
        with pytest.raises(plait.Corrupt, match="mark/2"):
            mirror(source.address, once=True, server=plait_log.address)
    assert all(record.topic == "plait-mirror" for record in plait_log.read())


def test_a_newer_caches_blocks_are_not_seen(tmp_path, monkeypatch):
    with monkeypatch.context() as newer:
        newer.setattr(cache_blocks, "FORMAT", cache_blocks.FORMAT + 1)
        (theirs := cache_blocks.Blocks(tmp_path, 1 << 20)).put(b"version", 0, b"data")
    assert theirs.get(b"version", 0, 4) == b"data"
    assert cache_blocks.Blocks(tmp_path, 1 << 20).get(b"version", 0, 4) is None
