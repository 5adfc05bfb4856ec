"""The blocks on disk, and the tree in memory."""

import errno
import fcntl
import os
import random
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from plait.cache.blocks import Blocks
from plait.cache.intents import MAX_NAMES, keys_for, name_in
from plait.cache.names import is_within, names_of
from plait.cache.tree import Answer, Tree

DATA = random.Random(0).randbytes(10_000)


def block_files(folder):
    return sorted(folder.glob("blocks-*/*/*"))


def test_every_range_reads_as_in_the_store(local):
    fs, path, chance = local.cache(block_bytes=1024, max_bytes=30_000), f"{local.root}/a", random.Random(1)
    local.store.pipe(path, DATA)
    with fs.open(path) as file:
        for _ in range(200):
            start, end = (chance.choice([None, 0, 1024, chance.randrange(-11_000, 11_000)]) for _ in "se")
            assert fs.cat_file(path, start, end) == DATA[start:end]
            place, size = file.seek(chance.randrange(11_000)), chance.randrange(3000)
            assert file.read(size) == DATA[place : place + size]
        file.seek(0)
        assert b"".join(file) == DATA
    assert fs.cat_ranges([path, path + "x"], [1, 1], [3, 3])[0] == DATA[1:3]
    assert fs.cat([path, path + "x"], on_error="omit") == {path: DATA}


def test_processes_share_blocks_but_not_those_of_an_old_version(s3, tmp_path):
    first, second = (s3.cache(cache_dir=str(tmp_path / "one"), lease=lease) for lease in (5, 6))
    s3.store.pipe(path := f"{s3.root}/a", DATA)
    assert first.cat(path) == second.cat(path) == DATA
    assert (first.stats().store_calls, second.stats().store_calls) == (2, 1)
    first.pipe(path, DATA[::-1])
    assert second.cat(path) == DATA[::-1]


def test_a_large_file_is_streamed_in_few_calls_and_kept_behind_the_readers_back(s3):
    fs, path, data = s3.cache(block_bytes=1 << 16), f"{s3.root}/a", DATA * 250
    s3.store.pipe(path, data)
    with fs.open(path) as file:
        assert b"".join(iter(lambda: file.read(5000), b"")) == data
    assert fs.cat(path) == data
    assert fs.stats().store_calls == 3
    fs.close()
    assert fs.cat(path) == data
    assert fs.stats().block_misses == 0


def test_a_rewrite_that_keeps_size_and_times_is_still_seen(local, monkeypatch):
    reader, path = local.cache(), f"{local.root}/a"
    local.store.pipe(path, b"old")
    frozen = local.store.info(path)
    monkeypatch.setattr(reader.fs, "info", lambda path: dict(frozen))  # as a coarse clock would have it
    assert reader.cat(path) == b"old"
    local.cache().pipe(path, b"new")
    assert reader.cat(path) == b"new"


@pytest.mark.parametrize("damage", ["flip", "truncate", "swap", "remove all"])
def test_a_damaged_block_is_refetched(local, damage):
    fs, path = local.cache(block_bytes=5000), f"{local.root}/a"
    local.store.pipe(path, DATA)
    fs.cat(path)
    one, other = block_files(local.folder / "cache-0")
    (one.parents[1] / "usage").write_bytes(b"damaged too")
    if damage == "remove all":
        shutil.rmtree(local.folder / "cache-0")
    else:
        good = one.read_bytes()
        one.write_bytes(
            {"flip": b"\0\0" + good[2:], "truncate": good[:100], "swap": other.read_bytes()}[damage]
        )
    assert fs.cat(path) == fs.cat(path) == DATA
    assert (fs.stats().block_misses, fs.stats().block_hits) == (2, 1)


def test_a_full_disk_degrades_to_plain_reads(local, monkeypatch, caplog):
    def full(descriptor, mode):
        os.close(descriptor)
        raise OSError(errno.ENOSPC, "No space left on device")

    fs, path = local.cache(), f"{local.root}/a"
    local.store.pipe(path, DATA)
    monkeypatch.setattr(os, "fdopen", full)
    assert fs.cat(path) == fs.cat(path) == DATA
    assert caplog.text.count("No space left") == 1
    assert not block_files(local.folder / "cache-0")


def test_a_folder_that_cannot_be_made_degrades_too(local):
    local.store.pipe(path := f"{local.root}/a", DATA)
    assert local.cache(cache_dir=f"{path}/below-a-file").cat(path) == DATA


def test_the_size_limit_holds_for_all_who_share_a_folder_and_the_oldest_go_first(tmp_path):
    def fill(user):
        blocks = Blocks(tmp_path, 200_000)
        for number in range(40):
            blocks.put(b"%d" % user, number, memoryview(DATA))

    with ThreadPoolExecutor() as pool:
        list(pool.map(fill, range(4)))
    assert 100_000 < sum(file.stat().st_size for file in block_files(tmp_path)) <= 200_000

    blocks = Blocks(tmp_path, 200_000)
    blocks.put(b"used", 0, memoryview(DATA))
    for file in block_files(tmp_path):
        os.utime(file, (0, 0))
    assert blocks.get(b"used", 0, len(DATA))
    for number in range(12):
        blocks.put(b"new", number, memoryview(DATA))
    assert blocks.get(b"used", 0, len(DATA)) == DATA


def test_a_process_that_is_paused_with_the_lock_stops_nobody(tmp_path):
    blocks = Blocks(tmp_path, 200_000)
    with (blocks.folder / "usage").open("w") as usage:
        fcntl.flock(usage, fcntl.LOCK_EX)
        blocks.put(b"v", 0, memoryview(DATA))
    assert blocks.get(b"v", 0, len(DATA)) is None


def test_cached_files_are_private_and_no_secret_is_logged(s3, shared_server):
    fs, path = s3.cache(), f"{s3.root}/a"
    fs.pipe(path, DATA)
    fs.cat(path)
    [folder] = (s3.folder / "cache-0").iterdir()
    assert block_files(folder.parent)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.rglob("*"))} == {0o700, 0o600}
    logged = b"".join(path.read_bytes() for path in shared_server.data.rglob("*") if path.is_file())
    assert f"s3/{path}".encode() in logged and b"dummy-" not in logged
    assert names_of("https://user:secret@host/a?token=secret/too") == ["http/host/a"]
    assert names_of("ftp://user:secret@host/a") == ["ftp/a"]
    assert not s3.log.topics()


def test_an_intent_for_very_many_files_goes_by_their_folders():
    names = [f"s3/b/{number % 7}/{number}" for number in range(MAX_NAMES + 1)]
    assert sorted(map(name_in, keys_for(names))) == [f"s3/b/{number}" for number in range(7)]


NAMES = st.lists(st.sampled_from("ab"), min_size=1, max_size=3).map("/".join)


@given(st.integers(1, 12), st.lists(st.tuples(st.sampled_from(["mark", "keep", "open", "close"]), NAMES)))
def test_the_tree_is_bounded_and_eviction_never_loses_a_change(limit, steps):
    """Against a twin that forgets nothing: an answer is the time at which its fetch began."""
    tree, marks, intents, changes = Tree(limit), [], [], []
    everything = [name for _, name in steps]

    def overlap(one, other):
        return is_within(one, other) or is_within(other, one)

    for now, (step, name) in enumerate(steps):
        if step == "mark" and (mark := tree.mark(name)):
            marks.append((mark, now))
        elif step == "keep" and marks:
            mark, began = marks.pop(0)
            tree.keep(mark, "q", Answer(began, entries=began % 3))
        elif step == "open":
            tree.change(opened=[name])
            intents.append(name)
        elif step == "close" and intents:
            changes.append((intents.pop(0), now))
            tree.change(closed=[changes[-1][0]])
        assert tree.entries <= limit
        for asked in everything:
            if answer := tree.get(asked, "q"):
                assert not any(overlap(asked, intent) for intent in intents)
                assert not any(overlap(asked, changed) and at > answer.value for changed, at in changes)
    tree.change(changed=["a", "b"])
    assert tree.entries == 0
