"""Changes that come by a side door, and what must be let go of when things end badly."""

import asyncio
import errno
import fcntl
import os
import pickle
import time
from contextlib import contextmanager, nullcontext
from datetime import UTC, datetime
from pathlib import Path

import fsspec
import pytest
from botocore.exceptions import ClientError, NoCredentialsError
from s3fs.errors import translate_boto_error

import plait
from plait.cache import FileChanged, blocks, cache
from plait.cache.blocks import Blocks
from plait.cache.names import names_of
from plait.cache.stats import Stats
from plait.cache.store import Store
from tests.cache.test_coherence import warm
from tests.cache.test_faults import program
from tests.servers import wait_until


@pytest.mark.parametrize("method", ["get", "get_file"])
def test_a_download_from_any_store_is_seen_by_caches_of_the_disk(world, local, method):
    writer, reader = world.cache(namespace=local.namespace), local.cache()
    source, old, new = f"{world.root}/a", f"{local.root}/b", f"{local.root}/folder/c"
    world.store.pipe(source, b"newer")
    local.store.pipe(old, b"old")
    warm(writer, lambda: writer.cat(source))
    warm(reader, lambda: (reader.cat(old), reader.exists(new), reader.exists(f"{local.root}/folder")))
    for target in (old, new):
        getattr(writer, method)(source, target)
        assert reader.cat(target) == b"newer"
    assert reader.exists(f"{local.root}/folder")


def test_a_download_from_s3_does_not_need_plait(s3, relay, tmp_path):
    s3.store.pipe(path := f"{s3.root}/a", b"1")
    relay.cut()
    s3.cache(server=relay.address, timeout=0.5).get(path, str(tmp_path / "a"))
    assert (tmp_path / "a").read_bytes() == b"1"


def test_a_file_that_is_moved_while_open_is_fresh_under_its_new_name(local):
    writer, reader, moved = local.cache(), local.cache(), f"{local.root}/old/log"
    with writer.open(f"{local.root}/new/log", "wb") as file:
        writer.mv(f"{local.root}/new", f"{local.root}/old")
        warm(reader, lambda: reader.size(moved))
        file.write(b"1")
        file.flush()
        assert reader.size(moved) == 1
        warm(reader, lambda: reader.cat(moved))
        file.write(b"2")
    assert reader.cat(moved) == b"12"


def test_a_write_through_a_later_hard_link_is_seen(local):
    reader, path, link = local.cache(), f"{local.root}/a", f"{local.root}/b"
    local.store.pipe(path, b"1")
    warm(reader, lambda: reader.cat(path))
    os.link(path, link)
    local.cache().pipe(link, b"22")
    assert reader.cat(path) == b"22"


def test_a_path_that_steps_out_of_a_folder_depends_on_that_folder(local):
    fs, folder, link = local.cache(), f"{local.root}/m", f"{local.root}/link"
    local.store.pipe(f"{local.root}/a", b"1")
    Path(link).symlink_to("m/../a")
    warm(fs, lambda: fs.exists(f"{local.root}/a"))
    assert not fs.exists(f"{folder}/../a") and not fs.exists(link)
    fs.mkdir(folder)
    assert fs.exists(f"{folder}/../a") and fs.exists(link)
    warm(fs, lambda: fs.exists(f"{folder}/../a"))
    fs.rmdir(folder)
    assert not fs.exists(f"{folder}/../a")


def test_an_answer_is_not_kept_if_a_link_was_swapped_during_the_fetch(local, monkeypatch):
    fs, link = local.cache(), Path(local.root, "current")
    local.store.pipe({f"{local.root}/1/a": b"1", f"{local.root}/2/a": b"22"})
    warm(fs, lambda: fs.exists(local.root))
    info = fs.fs.info

    def point_at(target):
        link.unlink(missing_ok=True)
        link.symlink_to(target)

    point_at("1")
    with monkeypatch.context() as patch:
        patch.setattr(fs.fs, "info", lambda path: point_at("2") or info(path))
        assert fs.size(f"{link}/a") == 2
    point_at("1")
    assert fs.size(f"{link}/a") == 1


def test_size_and_time_alone_name_no_version():
    store, info = (
        Store("memory", {}, Stats()),
        {"type": "file", "size": 3, "mtime": datetime(2020, 1, 1, tzinfo=UTC)},
    )
    assert store.version("/a", info, is_followed=True) != store.version("/a", info, is_followed=True)


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("s3://b/run#1/src=s3://raw/f", "s3/b/run#1/src=s3:/raw/f"),
        ("s3://b/me@example/f", "s3/b/me@example/f"),
        ("s3://KEY:SECRET@b/x", "s3/b/x"),
        ("s3://KEY:SECRET@b/y/../x", "s3/b/x"),
        ("s3://DUMMYDUMMYDUMMY00:SEC/RET@b/x", "s3/b/x"),
    ],
)
def test_a_name_keeps_all_of_a_key_and_nothing_of_a_login(url, name):
    assert names_of(url)[0] == name


def test_a_pickled_file_keeps_its_version(local):
    fs, path = local.cache(block_bytes=4096), f"{local.root}/a"
    fs.pipe(path, b"AAAA")
    warm(fs, lambda: fs.info(path))
    with fs.open(path) as file:
        file.seek(2)
        pickled = pickle.dumps(file)
    fs.pipe(path, b"BBBBB")
    with pickle.loads(pickled) as file, pytest.raises(FileChanged):
        assert file.tell() == 2
        file.read()


def test_a_file_of_which_only_the_old_size_is_known_opens_as_it_is_now(world):
    fs, path = world.cache(), f"{world.root}/a"
    world.store.pipe(path, b"old")
    warm(fs, lambda: fs.size(path))
    world.store.pipe(path, b"newer")
    with fs.open(path) as file:
        assert (file.size, file.read()) == (5, b"newer")


def test_only_a_write_that_cannot_land_is_over(moto):
    def reply(code, status):
        said = {"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": status}}
        return translate_boto_error(ClientError(said, "PutObject"))

    store = Store("s3", moto.options, Stats())
    assert all(
        map(store.is_over, [NoCredentialsError(), reply("SlowDown", 503), reply("KeyTooLongError", 400)])
    )
    assert not any(map(store.is_over, [reply("InternalError", 500), TimeoutError(), OSError("lost")]))
    assert not Store("memory", {}, Stats()).is_over(OSError("lost"))


@pytest.mark.parametrize("method", ["copy", "mv"])
def test_one_refused_copy_does_not_hide_that_another_may_land(s3, monkeypatch, method):
    started = []

    async def fail(source, target, **_):
        started.append(source)
        while len(started) < 2:
            await asyncio.sleep(0.01)
        raise FileNotFoundError(source) if source.endswith("a") else ConnectionResetError()

    fs = s3.cache()
    monkeypatch.setattr(fs.fs, "_cp_file", fail)
    with pytest.raises(ConnectionResetError):
        getattr(fs, method)([f"{s3.root}/a", f"{s3.root}/b"], [f"{s3.root}/c", f"{s3.root}/d"])
    assert s3.open_intents()


@pytest.mark.parametrize(
    "remove",
    [
        lambda fs, folder: fs.rm(folder, recursive=True),
        lambda fs, folder: fs.rm(f"{folder}/*"),
        lambda fs, folder: fs.rm([f"{folder}/a", f"{folder}/b.kept"]),
        lambda fs, folder: fs.mv(folder, f"{folder}-moved", recursive=True),
    ],
)
def test_a_file_that_s3_refuses_to_delete_among_others_is_an_error(s3, remove):
    fs, other, folder = s3.cache(), s3.cache(), f"{s3.root}/old"
    fs.pipe({f"{folder}/a": b"1", f"{folder}/b.kept": b"2"})
    assert len(other.ls(folder)) == 2
    with pytest.raises(PermissionError, match=r"did not delete 1 file.*old/b\.kept: Access Denied"):
        remove(fs, folder)
    assert other.ls(folder) == [f"{folder}/b.kept"]
    assert not s3.open_intents()
    fs.pipe(f"{folder}/c", b"3")
    fs.rm(f"{folder}/c")  # the refusal is not held against a later call


@pytest.mark.parametrize("moved", [False, True])
def test_a_refusal_of_the_name_of_a_folder_is_no_error(s3, moved):
    fs, folder = s3.cache(), f"{s3.root}/team.kept"
    fs.pipe({f"{folder}/a": b"1", f"{folder}/b": b"2"})
    fs.mv(folder, f"{s3.root}/new", recursive=True) if moved else fs.rm(folder, recursive=True)
    assert fs.find(s3.root) == [f"{s3.root}/new/a", f"{s3.root}/new/b"] * moved


def objects_in(s3):
    listed = s3.store.call_s3("list_objects_v2", Bucket=s3.root)
    return {entry["Key"]: entry["Size"] for entry in listed.get("Contents", ())}


@pytest.mark.parametrize(
    "keys", [{"": b""}, {"f": b"1", "inbox/": b""}, {"": b"", "f": b"1", "odd/": b"data"}]
)
@pytest.mark.parametrize("protocol", ["", "s3://"])
def test_the_markers_of_folders_move_with_them(s3, keys, protocol):
    for key, data in keys.items():
        s3.store.call_s3("put_object", Bucket=s3.root, Key=f"old/{key}", Body=data)
    s3.cache().mv(f"{protocol}{s3.root}/old", f"{protocol}{s3.root}/new", recursive=True)
    assert objects_in(s3) == {f"new/{key}": len(data) for key, data in keys.items()}


def test_a_folder_without_a_marker_may_be_named_with_a_slash_in_a_move(s3):
    fs = s3.cache()
    fs.pipe(f"{s3.root}/d/f", b"1")
    fs.mv([f"{s3.root}/d/", f"{s3.root}/d/f"], [f"{s3.root}/n/", f"{s3.root}/n/f"])
    assert objects_in(s3) == {"n/f": 1}


def test_the_marker_of_a_folder_is_written_beside_a_file_of_its_name(s3):
    fs = s3.cache()
    fs.pipe(f"{s3.root}/top", b"data")
    with pytest.raises(plait.Invalid, match="marker"), fs.transaction:
        fs.pipe(f"{s3.root}/top/", b"")
    fs.pipe(f"{s3.root}/top/", b"")
    assert objects_in(s3) == {"top": 4, "top/": 0}


def test_a_write_that_outlasts_its_cache_closes_its_intent(local):
    fs = local.cache()
    closed, dropped = fs.open(f"{local.root}/a", "wb"), fs.open(f"{local.root}/b", "wb")
    fs.close()
    closed.close()
    assert len(local.open_intents()) == 1
    del dropped
    wait_until(lambda: not local.open_intents())


def test_a_file_left_open_at_exit_is_written_and_its_intent_closes(local, capfd):
    code = "import plait.cache.cache as c\nc.EXIT_SECONDS = 0.5\nfile = fs.open(path, 'w')\nfile.write('1')"
    with program(local, f"fs.exists(path)\n{code}") as child:
        assert child.wait(120) == 0
    assert not capfd.readouterr().err
    assert local.store.cat(f"{local.root}/a") == b"1"
    wait_until(lambda: not local.open_intents())


def test_a_failed_commit_can_be_discarded(local):
    file = local.cache().open(f"{local.root}/d/a", "wb", autocommit=False)
    file.close()
    local.store.rmdir(f"{local.root}/d")
    with pytest.raises(FileNotFoundError):
        file.commit()
    file.discard()
    assert not Path(file.temp).exists()


def test_an_idle_cache_makes_way_and_new_credentials_find_the_old_blocks(s3, moto, monkeypatch):
    monkeypatch.setattr(cache, "KEPT_CACHES", 1)
    s3.store.pipe(path := f"{s3.root}/a", b"1")
    old = s3.cache(cache_dir=str(s3.folder))
    warm(old, lambda: old.cat(path))
    old._live().used -= 2 * cache.IDLE_SECONDS
    new = s3.cache(cache_dir=str(s3.folder), target_options=moto.options | {"token": "dummy-token"})
    assert not s3.intents.readers()
    assert (new.cat(path), new.stats().block_misses, old.cat(path)) == (b"1", 0, b"1")


@pytest.mark.parametrize("call", ["ftruncate", "pwrite"])
def test_a_full_disk_leaks_no_descriptor(tmp_path, monkeypatch, call):
    opened, real_open = [], os.open

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, call, full)
    monkeypatch.setattr(os, "open", lambda *given: opened.append(real_open(*given)) or opened[-1])
    Blocks(tmp_path, 200_000).put(b"v", 0, memoryview(b"1"))
    with pytest.raises(OSError, match="Bad file descriptor"):
        os.fstat(opened[-1])


def test_a_lock_that_stays_busy_is_waited_for_once(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "LOCK_SECONDS", 0.1)
    kept = Blocks(tmp_path, 200_000)
    with (kept.folder / "usage").open("w") as usage:
        fcntl.flock(usage, fcntl.LOCK_EX)
        began = time.monotonic()
        for number in range(100):
            kept.put(b"v", number, memoryview(b"1"))
        assert time.monotonic() - began < 9
    kept.put(b"v", 0, memoryview(b"1"))
    assert kept.get(b"v", 0, 1) == b"1"


@pytest.mark.parametrize(
    ("source", "target", "options"),
    [("d", "e", {"maxdepth": 1}), ("d", "d/new/", {}), ("d/*", "d/new/", {})],
)
def test_a_move_that_would_lose_files_is_refused(s3, source, target, options):
    fs, files = s3.cache(), [f"{s3.root}/d/a", f"{s3.root}/d/deep/b"]
    fs.pipe(dict.fromkeys(files, b"kept"))
    with pytest.raises(plait.Invalid, match="would delete"):
        fs.mv(f"{s3.root}/{source}", f"{s3.root}/{target}", recursive=True, **options)
    fs.mv(files[0], f"s3://{files[0]}")
    assert s3.store.find(s3.root) == files
    fs.mv(f"{s3.root}/d/a*", f"{s3.root}/d/done/", recursive=True)
    assert s3.store.find(s3.root) == [files[1], f"{s3.root}/d/done/a"]


def test_a_move_of_two_files_to_one_name_is_refused(s3):
    fs, files = s3.cache(), [f"{s3.root}/a/x", f"{s3.root}/b/x"]
    fs.pipe(dict.fromkeys(files, b"kept"))
    with pytest.raises(plait.Invalid, match="all but one of 2"):
        fs.mv(files, f"{s3.root}/to/")
    assert s3.store.find(s3.root) == files


def test_the_move_of_a_folder_deletes_just_what_it_has_copied(s3, monkeypatch):
    def copy_and_write(*arguments, **options):
        s3.store.pipe_file(f"{s3.root}/d/a1", b"new")
        copy(*arguments, **options)

    fs = s3.cache()
    for key in ("d/a[1]", "d/deep/", "d/deep/b"):
        s3.store.call_s3("put_object", Bucket=s3.root, Key=key, Body=b"")
    copy = fs.fs.copy
    monkeypatch.setattr(fs.fs, "copy", copy_and_write)
    fs.mv(f"{s3.root}/d", f"{s3.root}/e", recursive=True)
    assert fs.find(s3.root) == [f"{s3.root}/{key}" for key in ("d/a1", "e/a[1]", "e/deep/", "e/deep/b")]


def test_a_removal_goes_no_deeper_than_its_maxdepth(world):
    fs, files = world.cache(), [f"{world.root}/d/a", f"{world.root}/d/deep/b"]
    fs.pipe(dict.fromkeys(files, b"data"))
    fs.rm(f"{world.root}/d", recursive=True, maxdepth=1)
    assert fs.find(world.root) == files[1:]


@contextmanager
def unlistable(store, folder):
    def fail(path):
        if path.rstrip("/") == folder:
            raise OSError(errno.EBUSY, "slow down")

    with pytest.MonkeyPatch.context() as patch:
        for name in ("ls", "_ls"):  # the walk of an async store calls the second
            if real := getattr(store, name, None):
                patch.setattr(store, name, lambda path, real=real, **rest: fail(path) or real(path, **rest))
        yield


@pytest.mark.parametrize("folder", ["", "/deep"])
def test_a_listing_that_failed_is_not_kept_as_an_empty_folder(world, folder):
    fs, file = world.cache(), f"{world.root}/deep/a"
    fs.pipe_file(file, b"data")
    with unlistable(fs.fs, world.root + folder), pytest.raises(OSError, match="slow down"):
        fs.glob(f"{world.root}/*/*")
    assert fs.glob(f"{world.root}/*/*") == [file]
    assert fs.glob(f"{world.root}/missing/*") == fs.glob(f"{file}/*") == []


@pytest.mark.parametrize(
    ("store", "change"),
    [
        ("s3", lambda fs, root: fs.copy(f"{root}/*/*", f"{root}/to/")),
        ("s3", lambda fs, root: fs.mv(f"{root}/[ab]/*", f"{root}/to/")),
        ("s3", lambda fs, root: fs.rm(f"{root}/*/*")),
        ("s3", lambda fs, root: fs.rm(root, recursive=True, maxdepth=2)),
        ("local", lambda fs, root: fs.copy(root, f"{root}-to", recursive=True)),
        ("local", lambda fs, root: fs.put(root, f"{root}-to", recursive=True)),
    ],
    ids=["copy", "mv", "rm", "rm to a depth", "copy of a folder", "put"],
)
def test_a_bulk_change_raises_and_does_nothing_if_a_listing_fails(request, store, change):
    world = request.getfixturevalue(store)
    fs, files = world.cache(), [f"{world.root}/a/x", f"{world.root}/b/y"]
    fs.pipe(dict.fromkeys(files, b"data"))
    with (
        unlistable(fs.fs, f"{world.root}/b"),
        unlistable(fsspec.filesystem("file"), f"{world.root}/b") if store == "local" else nullcontext(),
        pytest.raises(OSError, match="slow down"),
    ):
        change(fs, world.root)
    assert fs.find(world.root) == files and not fs.exists(f"{world.root}-to") and not world.open_intents()


def test_a_glob_removes_odd_names_and_folders_but_no_buckets(s3):
    fs = s3.cache()
    for key in ("d[1]/", "d[1]/a*", "d2/b", "kept"):
        s3.store.call_s3("put_object", Bucket=s3.root, Key=key, Body=b"")
    with pytest.raises(plait.Invalid, match="match buckets"):
        fs.rm(f"{s3.root}*", recursive=True)
    fs.rm(f"{s3.root}/d*", recursive=True)
    assert s3.store.find(s3.root) == [f"{s3.root}/kept"]


def test_arguments_may_be_given_in_fsspecs_order(world, tmp_path):
    fs, path = world.cache(), f"{world.root}/file"
    (tmp_path / "new").write_bytes(b"put")
    fs.pipe_file(path, b"piped", "create")
    with pytest.raises(FileExistsError):
        fs.pipe_file(path, b"again", "create")
    fs.put_file(str(tmp_path / "new"), path, fsspec.Callback())
    assert fs.cat(path) == b"put"
