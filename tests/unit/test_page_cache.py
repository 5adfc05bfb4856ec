"""Written pages are given back only where new ones cost more than the disk, and never at the tail."""

import os
import sys

import pytest

from plait.runtime import page_cache
from plait.runtime.disk import LocalDisk
from plait.runtime.page_cache import TAIL_BYTES, WRITES_PER_RELEASE, BulkWrite, PageCache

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
    assert released == [("old", 10), ("new", WRITES_PER_RELEASE - 10)]


def test_the_tail_stays():
    released = []
    written(PageCache(lambda name, end: released.append(end)), "file", range(1, 101), dear=True)
    assert max(released) == 100 * MIB - TAIL_BYTES


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux takes the advice")
def test_what_was_given_back_reads_whole_and_a_removed_file_is_passed_over(tmp_path, monkeypatch):
    advised, advise, data = [], os.posix_fadvise, os.urandom(MIB)
    monkeypatch.setattr(page_cache, "TAIL_BYTES", 1)
    monkeypatch.setattr("time.thread_time", iter(range(0, 10**6, 1000)).__next__)
    monkeypatch.setattr(os, "posix_fadvise", lambda *given: (advised.append(given[1:3]), advise(*given)))
    disk = LocalDisk(tmp_path)
    for name, at in [("gone", 0), ("kept", 0), ("kept", MIB)]:
        file = disk.open(name, write=True) if at else disk.create(name)
        file.write(at, [data])
        file.sync()
        if name == "gone":
            disk.remove(name)
    assert (advised, file.read(0, 2 * MIB)) == ([(0, MIB)], data * 2)
    disk.close()
