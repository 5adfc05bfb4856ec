"""What one cache writes, the others see at once; and until then they leave the store alone."""

import os
import threading
import time
from pathlib import Path

import pytest

import plait
import plait.cache
from plait.cache import FileChanged
from tests.servers import wait_until


def view(fs, root):
    """All that can be seen of a folder."""
    paths = [
        f"{root}/{name}" for name in ("a", "d", "d/b", "new", "new/deep", "new/deep/c", "d/c", "e", "e/b")
    ]
    folders = [root, *filter(fs.isdir, paths)]
    return (
        [fs.exists(path) for path in paths],
        [(fs.size(path), fs.cat(path)) for path in paths if fs.isfile(path)],
        [sorted(fs.ls(folder, detail=False)) for folder in folders],
        fs.find(root),
    )


def warm(fs, read):
    """Read until the store is not asked any more."""

    def is_free():
        before = fs.stats().store_calls
        read()
        return fs.stats().store_calls == before

    wait_until(is_free)


def write(fs, path, mode):
    with fs.open(path, mode) as file:
        file.write(b"written" if "b" in mode else "text")


def in_a_transaction(fs, path):
    with fs.transaction:
        write(fs, path, "wb")


def test_every_kind_of_change_is_seen_at_once(world, tmp_path):
    reader, writer, root = world.cache(), world.cache(), world.root
    (tmp_path / "up").mkdir()
    (tmp_path / "up/c").write_bytes(b"uploaded")
    writer.pipe({f"{root}/a": b"1", f"{root}/d/b": b"2"})
    changes = [
        lambda: writer.pipe(f"{root}/a", b"3"),  # of the same size, and at once
        lambda: write(writer, f"{root}/a", "ab"),
        lambda: write(writer, f"{root}/new/deep/c", "w"),
        lambda: writer.rm(f"{root}/new", recursive=True),
        lambda: writer.put(str(tmp_path / "up"), f"{root}/new/deep", recursive=True),
        lambda: writer.cp(f"{root}/a", f"{root}/d/c"),
        lambda: writer.mv(f"{root}/d/b", f"{root}/e/b"),
        lambda: writer.touch(f"{root}/e/b"),
        lambda: in_a_transaction(writer, f"{root}/e/b"),
        lambda: writer.rm_file(f"{root}/a"),
    ]
    if world.store.root_marker:
        changes += [
            lambda: writer.mv(f"{root}/d", f"{root}/e/d"),
            lambda: writer.mkdir(f"{root}/d"),
            lambda: writer.rmdir(f"{root}/d"),
        ]
    else:
        changes += [lambda: writer.rm(f"s3://{root}/e/*")]
    for change in changes:
        before = view(reader, root)
        warm(reader, lambda: view(reader, root))
        change()
        assert before != view(reader, root) == view(world.store, root)
    assert not world.open_intents()


def test_warm_reads_do_not_reach_the_server(s3, moto):
    s3.store.pipe({f"{s3.root}/a": b"1", f"{s3.root}/d/b": b"2"})
    fs = s3.cache()
    first, requests = view(fs, s3.root), moto.requests()
    assert view(fs, s3.root) == first
    assert moto.requests() == requests > 0


def test_a_writer_waits_for_a_cache_to_see_its_intent(local, relay):
    reader, writer, path = local.cache(server=relay.address, lease=30), local.cache(), f"{local.root}/a"
    local.store.pipe(path, b"old")
    warm(reader, lambda: reader.cat(path))
    with relay.silent():
        writing = threading.Thread(target=writer.pipe, args=(path, b"new"))
        writing.start()
        wait_until(local.open_intents)
        time.sleep(0.2)
        assert local.store.cat(path) == b"old"
    writing.join()
    assert reader.cat(path) == b"new"


def test_an_eventual_writer_waits_for_nobody_and_reads_its_own_write(local, relay):
    path = f"{local.root}/a"
    strong = local.cache(server=relay.address, lease=60)
    lagging, writer = (
        local.cache(server=relay.address, consistency="eventual"),
        local.cache(consistency="eventual"),
    )
    local.store.pipe(path, b"old")
    for fs in (strong, lagging, writer):
        warm(fs, lambda fs=fs: fs.cat(path))
    assert len(local.intents.readers()) == 1
    with relay.silent():
        writer.pipe(path, b"new")
        assert (writer.cat(path), lagging.cat(path)) == (b"new", b"old")
    wait_until(lambda: lagging.cat(path) == strong.cat(path) == b"new")


def test_only_overlapping_mounts_hear_of_a_change_or_are_waited_for(local, relay):
    root, writer = local.root, local.cache()
    local.store.pipe({f"{root}/x/in/a": b"1", f"{root}/x/inner/a": b"1"})
    reader = local.cache(server=relay.address, mounts=[f"{root}/x/in"], lease=60)
    warm(reader, lambda: reader.cat(f"{root}/x/in/a"))
    with relay.silent():
        writer.pipe(f"{root}/x/inner/a", b"2")
        assert reader.cat(f"{root}/x/inner/a") == b"2"  # outside the mounts, nothing is cached
    writer.rm(f"{root}/x", recursive=True)
    assert not reader.exists(f"{root}/x/in/a")
    wait_until(lambda: reader.stats().changes_heard >= 2)
    assert reader.stats().changes_heard == 2


def test_a_change_during_a_fetch_is_not_lost(local, monkeypatch):
    reader, writer, path = local.cache(), local.cache(), f"{local.root}/a"
    local.store.pipe(path, b"old")

    def overtaken(path):
        monkeypatch.undo()
        old = reader.fs.info(path)
        writer.pipe(path, b"longer")
        wait_until(lambda: reader.stats().changes_heard == 2)
        return old

    monkeypatch.setattr(reader.fs, "info", overtaken)
    assert reader.size(path) == 3
    assert reader.size(path) == 6


@pytest.mark.parametrize("new", [b"b" * 20_000, b"b"], ids=["same size", "shorter"])
def test_an_open_file_never_mixes_versions(world, new):
    fs, path = world.cache(block_bytes=1024), f"{world.root}/a"
    world.store.pipe(path, b"a" * 20_000)
    time.sleep(0.02)  # a tick of the disk's clock
    with fs.open(path) as file:
        assert file.read(10) == b"a" * 10
        world.store.pipe(path, new)  # not even through Plait
        file.seek(15_000)
        with pytest.raises(FileChanged):
            file.read(10)
    assert fs.cat(path) == new


def test_a_stale_size_and_half_the_blocks_give_the_new_file_whole(s3):
    fs, path = s3.cache(block_bytes=1024), f"{s3.root}/a"
    s3.store.pipe(path, b"a" * 4096)
    assert fs.cat_file(path, 0, 10) == b"a" * 10
    s3.store.pipe(path, b"b" * 5000)
    assert fs.cat(path) == b"b" * 5000


def test_a_filtered_listing_is_not_taken_for_the_whole(s3):
    fs = s3.cache()
    s3.store.pipe({f"{s3.root}/d/a": b"", f"{s3.root}/d/b": b""})
    assert len(fs.find(f"{s3.root}/d", prefix="a")) == 1
    assert len(fs.find(f"{s3.root}/d")) == len(fs.ls(f"{s3.root}/d")) == 2
    fs.ls(f"{s3.root}/d", detail=True)[0]["size"] = 7
    assert fs.ls(f"{s3.root}/d", detail=True)[0]["size"] == 0


def test_spellings_of_a_local_path_are_one_path(local, monkeypatch):
    reader, writer, root = local.cache(), local.cache(target_protocol="local"), local.root
    local.store.pipe(f"{root}/d/a", b"")
    Path(root, "link").symlink_to("d")
    Path(root, "alias").symlink_to("d/a")
    monkeypatch.chdir(root)
    spellings = ["d/a", f"file://{root}/d/a", f"{root}//d/./a", "d/../d/a", "link/a", "alias", Path("d/a")]
    for size, spelling in enumerate(spellings, 1):
        warm(reader, lambda: [reader.cat(path) for path in spellings if path != "alias"])
        reader.ls(root)
        writer.pipe_file(spelling, bytes(size))
        assert {reader.cat(path) for path in spellings} == {bytes(size)}
        assert [info["size"] for info in reader.ls(root, detail=True) if "alias" in info["name"]] == [size]


def test_spellings_of_an_object_are_one_path(s3):
    reader, writer = s3.cache(), s3.cache(target_protocol="s3a")
    spellings = [f"{prefix}{s3.root}/a" for prefix in ("", "s3://", "s3a://", "plait::s3://", "/")]
    for number, spelling in enumerate(spellings):
        writer.pipe_file(spelling, b"%d" % number)
        warm(reader, lambda: [reader.cat(path) for path in spellings])
        assert {reader.cat(path) for path in spellings} == {b"%d" % number}


def test_odd_paths_work_as_in_the_store_and_stay_in_the_cache_folder(world):
    reader, writer = world.cache(), world.cache()
    world.store.makedirs(f"{world.root}/d", exist_ok=True)
    names = ["with space", "späß/名前🙂", "d/../up", "%2F+#", "/".join(["é" * 100] * 4)]
    if world.store.root_marker:
        names += ["/".join(["x" * 200] * 15), os.fsdecode(b"not \xff utf-8")]
    for name in names:
        path = f"{world.root}/{name}"
        assert not reader.exists(path)
        for data in (b"one", b"two"):
            writer.pipe_file(path, data)
            assert reader.cat_file(path) == reader.cat_file(path) == world.store.cat_file(path) == data
        assert reader.find(world.root) == world.store.find(world.root)
    kept = [path.name for path in (world.folder / "cache-0").rglob("*") if path.is_file()]
    assert {len(name) for name in kept} == {len("usage"), 38}


def test_the_age_limit_covers_writers_outside_plait(local):
    ageless, brief, path = local.cache(max_age=None), local.cache(max_age=0.2), f"{local.root}/a"
    assert not ageless.exists(path) and not brief.exists(path)
    local.store.pipe(path, b"1")
    time.sleep(0.25)
    assert brief.exists(path) and not ageless.exists(path)
    plait.cache.invalidate(local.log, local.root, namespace=local.namespace)
    assert ageless.exists(path)
    warm(ageless, lambda: ageless.exists(path))


def test_chosen_folders_are_refreshed_before_anyone_asks(local):
    local.store.pipe({f"{local.root}/hot/a": b"1", f"{local.root}/cold": b"1"})
    reader, writer = local.cache(refresh=f"{local.root}/hot"), local.cache()
    wait_until(lambda: reader.stats().block_misses == 1)
    writer.pipe({f"{local.root}/cold": b"2", f"{local.root}/hot/b": b"2"})
    wait_until(lambda: len(list(local.folder.glob("cache-0/*/*/" + "?" * 38))) == 2)
    calls = reader.stats().store_calls
    assert reader.cat(f"{local.root}/hot/a") + reader.cat(f"{local.root}/hot/b") == b"12"
    assert len(reader.ls(f"{local.root}/hot")) == 2
    assert reader.stats().store_calls == calls


@pytest.mark.parametrize(
    "options",
    [
        {"consistency": "weak"},
        {"max_bytes": "1GB"},
        {"lease": 0},
        {"max_age": -1},
        {"server": "a:b:c:"},
        {"namespace": "a b"},
        {"anon": True},
        {"target_protocol": "nonesuch"},
        {"mounts": ["/a"], "refresh": ["/b"]},
    ],
    ids=str,
)
def test_a_bad_option_is_refused_at_once(local, options):
    with pytest.raises(plait.Invalid):
        local.cache(**options)
