"""What the simulated disk and the real one must both do."""

import asyncio
from random import Random

import pytest

from plait.runtime.disk import LocalDisk
from tests.simulation.disk import SimulatedDisk
from tests.simulation.drive import Drive


@pytest.fixture(params=["simulated", "real"])
def disk(request, tmp_path):
    disk = LocalDisk(tmp_path) if request.param == "real" else SimulatedDisk(Drive(Random(0)))
    yield disk
    disk.close()


def make(disk, name, content):
    file = disk.create(name)
    file.write(0, [content])
    file.sync()
    return file


def test_pieces_are_written_end_to_end(disk):
    file = make(disk, "a", b"0123456789")
    file.write(2, [b"a", bytearray(b"b"), b"", memoryview(b"c")])
    assert disk.open("a").read(0, 10) == b"01abc56789"


def test_a_read_is_short_only_at_the_end(disk):
    file = make(disk, "a", b"abc")
    assert [file.read(at, 2) for at in (0, 2, 3, 9)] == [b"ab", b"c", b"", b""]


def test_a_write_beyond_the_end_leaves_zeros_unless_it_is_empty(disk):
    file = make(disk, "a", b"a")
    file.write(3, [b"b"])
    file.write(9, [b""])
    assert file.read(0, 99) == b"a\0\0b"


def test_allocate_only_grows(disk):
    file = make(disk, "a", b"abc")
    file.allocate(5)
    file.allocate(1)
    assert (file.size(), file.read(0, 99)) == (5, b"abc\0\0")


def test_truncated_bytes_do_not_come_back(disk):
    file = make(disk, "a", b"abc")
    file.truncate(1)
    file.truncate(3)
    assert file.read(0, 99) == b"a\0\0"


def test_create_empties_a_file_of_that_name(disk):
    old = make(disk, "a", b"abc")
    assert disk.create("a").size() == old.size() == 0


def test_rename_replaces_and_open_files_outlive_their_names(disk):
    a, b = make(disk, "a", b"A"), make(disk, "b", b"B")
    disk.rename("a", "b")
    disk.sync_names()
    assert (disk.names(), disk.open("b").read(0, 1)) == (["b"], b"A")
    disk.remove("b")
    assert (disk.names(), a.read(0, 1), b.read(0, 1)) == ([], b"A", b"B")


@pytest.mark.parametrize("call", [("open", "a"), ("remove", "a"), ("rename", "a", "b")])
def test_a_missing_file_is_an_error(disk, call):
    with pytest.raises(FileNotFoundError):
        getattr(disk, call[0])(*call[1:])


def test_writing_needs_a_file_opened_for_it(disk):
    make(disk, "a", b"abc").close()
    with pytest.raises(OSError, match="Bad file descriptor"):
        disk.open("a").write(0, [b"x"])
    disk.open("a", write=True).write(0, [b"x"])
    assert disk.open("a").read(0, 9) == b"xbc"


def test_space_is_free_then_total(disk):
    make(disk, "a", bytes(8192))
    free, total = disk.space()
    assert 0 < free < total


@pytest.mark.parametrize("brief", [False, True])
def test_a_job_gives_its_result_or_its_error(disk, brief):
    assert asyncio.run(disk.run(lambda: 7, brief=brief)) == 7
    with pytest.raises(FileNotFoundError):
        asyncio.run(disk.run(lambda: disk.open("a"), brief=brief))
