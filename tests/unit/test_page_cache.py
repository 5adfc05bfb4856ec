"""Bulk commits spare the kernel's cache only where it is dear, and never at a reader's cost."""

import os
import sys

import pytest

import plait
from plait.runtime import page_cache
from plait.runtime.disk import LocalDisk
from plait.runtime.page_cache import TAIL_BYTES, WRITES_PER_FINDING, BulkWrite, PageCache
from plait.runtime.writing import DirectWriter

MIB = 1 << 20


def written(cache, name, megabytes, *, dear):
    for end in megabytes:
        cache.synced(BulkWrite(name, end * MIB, MIB, 0.002 if dear else 0.0005), sync_seconds=0.001)


def test_only_a_dear_write_gives_pages_back_and_the_oldest_go_first():
    released = []
    cache = PageCache(lambda name, end: released.append((name, end // MIB)))
    written(cache, "old", range(1, 11), dear=False)
    written(cache, "new", range(1, 200), dear=False)
    assert not released
    written(cache, "new", [200], dear=True)
    assert released == [("old", 10), ("new", WRITES_PER_FINDING - 10)]


def test_the_tail_stays():
    released = []
    written(PageCache(lambda name, end: released.append(end)), "file", range(1, 101), dear=True)
    assert max(released) == 100 * MIB - TAIL_BYTES


def passed(cache, megabytes, *, cpu_seconds, read=None):
    """Which of so many commits go past the cache."""
    found = []
    for end in range(1, megabytes + 1):
        if cache.should_pass("file", MIB):
            found.append(end)
        else:
            cache.synced(BulkWrite("file", end * MIB, MIB, cpu_seconds), sync_seconds=0.001)
        cache.note_read(read)
    return found


def test_commits_that_nobody_reads_pass_a_dear_cache_and_now_and_then_try_it_again():
    found = passed(PageCache(lambda *_: None), 100, cpu_seconds=0.0005, read="another file")
    assert found == [end for end in range(TAIL_BYTES // MIB + 1, 101) if end not in (65, 98)]


@pytest.mark.parametrize(("cpu_seconds", "read"), [(0.0001, None), (0.01, "file")])
def test_none_passes_a_cheap_cache_or_a_reader(cpu_seconds, read):
    assert not passed(PageCache(lambda *_: None), 100, cpu_seconds=cpu_seconds, read=read)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux takes the advice")
def test_what_was_given_back_reads_whole_and_a_removed_file_is_passed_over(tmp_path, monkeypatch):
    advised, advise, data = [], os.posix_fadvise, os.urandom(MIB)
    monkeypatch.setattr(page_cache, "TAIL_BYTES", 1)
    monkeypatch.setattr(PageCache, "should_pass", lambda *_: False)
    monkeypatch.setattr("time.thread_time", iter(range(0, 10**6, 1000)).__next__)
    monkeypatch.setattr(os, "posix_fadvise", lambda *given: (advised.append(given[1:3]), advise(*given)))
    disk = LocalDisk(tmp_path)
    for name, at in [("gone", 0), ("kept", 0), ("kept", MIB)]:
        if not at:
            disk.create(name).close()
        file = disk.open(name, write=True)
        file.write(at, [data])
        file.sync()
        if name == "gone":
            disk.remove(name)
    assert (advised, file.read(0, 2 * MIB)) == ([(0, MIB)], data * 2)
    disk.close()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has direct writes")
def test_a_log_whose_bulk_commits_passed_the_cache_opens_whole(tmp_path, monkeypatch):
    sizes, write, values = [], DirectWriter.write, []
    monkeypatch.setattr(PageCache, "should_pass", lambda *_: True)
    monkeypatch.setattr(
        DirectWriter, "write", lambda *given: (sizes.append(sum(map(len, given[3]))), write(*given))
    )
    with plait.open(tmp_path) as log:
        for size in (1, 200_001, 7, 5 * MIB, 4096, MIB):
            values.append(os.urandom(size))
            log.append("topic", values[-1])
        assert [record.value for record in log.read("topic")] == values
    assert sizes[0] > 200_001
    with plait.open(tmp_path) as log:
        assert [record.value for record in log.read("topic")] == values
