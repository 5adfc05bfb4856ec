"""What a restart and `verify` make of each kind of harm to the files."""

import subprocess
from contextlib import closing

import pytest

import plait
from plait.log.verify import verify
from plait.runtime.disk import LocalDisk
from tests.embedded import open_log
from tests.servers import PLAIT, wait_until

VALUES = [b"record-%03d" % number + bytes(100) for number in range(60)]


def fill(data, **limits):
    with open_log(data, **limits) as log:
        log.create_topic("t", partitions=3)
        for number, value in enumerate(VALUES):
            log.append("t", value, partition=number % 3)
        if "sort_after_seconds" in limits:
            wait_until(lambda: len(list(data.glob("*.journal"))) == 1)


def stored(data):
    with open_log(data, upkeep_seconds=1e6) as log:  # so that no merge changes the files meanwhile
        return [record.value for record in log.read()]


def report(data):
    with closing(LocalDisk(data)) as disk:
        return verify(disk)


def find(data, number):
    """The file and byte where a record is."""
    [path] = [path for path in data.iterdir() if VALUES[number] in path.read_bytes()]
    return path, path.read_bytes().index(VALUES[number])


def flip(path, at):
    content = bytearray(path.read_bytes())
    content[at] ^= 0x10
    path.write_bytes(content)


def cut(path, at):
    path.write_bytes(path.read_bytes()[:at])


def zero_from(path, at):
    path.write_bytes(path.read_bytes()[:at].ljust(path.stat().st_size, b"\0"))


def contents(data):
    return {path.name: path.read_bytes() for path in data.iterdir()}


@pytest.mark.parametrize("harm", [flip, cut, zero_from])
def test_a_torn_write_that_was_never_acknowledged_is_dropped(tmp_path, harm):
    fill(tmp_path)
    mark = (tmp_path / "synced").read_bytes()
    with open_log(tmp_path) as log:
        log.append("t", b"torn" * 50)
    (tmp_path / "synced").write_bytes(mark)  # as if the crash came before the sync returned
    [journal] = tmp_path.glob("*.journal")
    harm(journal, journal.read_bytes().index(b"torn") + 20)

    found = report(tmp_path)
    assert not found.damage
    assert "torn write" in found.notes[0]
    with open_log(tmp_path) as log:
        assert log.append("t", b"next") == len(VALUES)
    assert stored(tmp_path) == [*VALUES, b"next"]
    assert not report(tmp_path).notes


@pytest.mark.parametrize("harm", [flip, cut, zero_from])
@pytest.mark.parametrize("number", [0, 30, len(VALUES) - 1])
def test_damage_to_acknowledged_data_is_refused_and_left_as_it_is(tmp_path, harm, number):
    fill(tmp_path)
    path, at = find(tmp_path, number)
    harm(path, at)
    before = contents(tmp_path)
    with pytest.raises(plait.Corrupt, match=path.name):
        stored(tmp_path)
    assert path.name in report(tmp_path).damage[0]
    assert contents(tmp_path) == before


def test_later_blocks_show_damage_even_without_the_mark(tmp_path):
    fill(tmp_path)
    (tmp_path / "synced").unlink()
    assert stored(tmp_path) == VALUES
    (tmp_path / "synced").unlink()
    flip(*find(tmp_path, 30))
    with pytest.raises(plait.Corrupt, match="already synced"):
        stored(tmp_path)


def test_without_the_mark_nothing_is_taken_for_a_torn_write(tmp_path):
    fill(tmp_path)
    (tmp_path / "synced").unlink()
    cut(*find(tmp_path, 30))
    assert report(tmp_path).damage
    with pytest.raises(plait.Corrupt, match="plait truncate"):
        stored(tmp_path)


def test_truncating_keeps_what_came_before_the_damage_and_a_copy_of_the_rest(tmp_path):
    def truncate():
        return subprocess.run([*PLAIT, "truncate", tmp_path], capture_output=True, text=True)

    fill(tmp_path, segment_batches=25)
    assert "needs no truncation" in truncate().stderr
    path, at = find(tmp_path, 55)
    flip(path, at)
    damaged = path.read_bytes()
    assert "ends at position 55" in truncate().stderr
    assert stored(tmp_path) == VALUES[:55]
    assert not report(tmp_path).damage
    assert path.with_name(path.name + ".damaged").read_bytes() == damaged


def test_a_damaged_header_of_an_old_segment_hides_no_record(tmp_path):
    fill(tmp_path, segment_batches=25)
    flip(find(tmp_path, 0)[0], 13)
    assert report(tmp_path).damage
    assert stored(tmp_path) == VALUES


@pytest.mark.parametrize("at", [3, 30])
def test_a_damaged_mark_is_made_anew(tmp_path, at):
    fill(tmp_path)
    flip(tmp_path / "synced", at)
    assert stored(tmp_path) == VALUES
    flip(*find(tmp_path, len(VALUES) - 1))
    with pytest.raises(plait.Corrupt, match="already synced"):
        stored(tmp_path)


@pytest.mark.parametrize("which", [0, 1, -1])
def test_a_missing_segment_is_noticed(tmp_path, which):
    fill(tmp_path, segment_batches=25)
    sorted(tmp_path.glob("*.journal"))[which].unlink()
    with pytest.raises(plait.Corrupt, match="missing"):
        stored(tmp_path)
    assert "missing" in report(tmp_path).damage[0]


def test_a_lost_journal_is_not_taken_for_a_new_log(tmp_path):
    fill(tmp_path)
    next(tmp_path.glob("*.journal")).unlink()
    with pytest.raises(plait.Corrupt, match="missing"):
        stored(tmp_path)


OLD_FILES = {"journals": {"segment_batches": 25}, "runs": {"segment_batches": 25, "sort_after_seconds": 0}}


@pytest.mark.parametrize("limits", OLD_FILES.values(), ids=OLD_FILES)
def test_damage_in_an_old_segment_stops_a_reader_there_and_nowhere_else(tmp_path, limits):
    fill(tmp_path, **limits)
    path, at = find(tmp_path, 10)
    flip(path, at)
    assert path.name in report(tmp_path).damage[0]
    with open_log(tmp_path) as log:
        seen = []
        with pytest.raises(plait.Corrupt, match="positions 10 to 10"):
            for record in log.read():
                seen.append(record.value)
        assert seen == VALUES[:10]
        assert [record.value for record in log.read(start=11)] == VALUES[11:]
        status = log.status()
        assert status.writable
        assert path.name in status.problems[0].message


@pytest.mark.parametrize("limits", OLD_FILES.values(), ids=OLD_FILES)
@pytest.mark.parametrize(
    "harm", [lambda path: path.unlink(), lambda path: flip(path, -1), lambda path: cut(path, 9)]
)
def test_indexes_are_rebuilt(tmp_path, limits, harm):
    fill(tmp_path, **limits)
    indexes = {path: path.read_bytes() for path in tmp_path.glob("*.index")}
    for path in indexes:
        harm(path)
    found = report(tmp_path)
    assert (found.damage, len(found.notes), found.records) == ([], len(indexes), len(VALUES))
    assert stored(tmp_path) == VALUES
    assert {path: path.read_bytes() for path in indexes} == indexes


@pytest.mark.parametrize("limits", OLD_FILES.values(), ids=OLD_FILES)
def test_verify_sees_a_flip_anywhere_in_a_data_file(tmp_path, limits):
    fill(tmp_path, **limits)
    path, _ = find(tmp_path, 0)
    for at in range(0, path.stat().st_size, 37):
        flip(path, at)
        assert report(tmp_path).damage, at
        flip(path, at)
    assert not report(tmp_path).damage


def test_a_data_directory_serves_one_server_at_a_time(tmp_path):
    with plait.open(tmp_path) as log:
        log.append("t", b"x")
        with pytest.raises(plait.Unavailable, match="in use"):
            plait.open(tmp_path)
    assert stored(tmp_path) == [b"x"]


def test_zeros_written_ahead_of_small_commits_harm_no_record(tmp_path):
    sizes = [100, 15_000, 200_000, 100, 17_000, 100, *[15_000] * 20, 1]
    values = [bytes([number]) * size for number, size in enumerate(sizes, 1)]
    with open_log(tmp_path) as log:
        for value in values:
            log.append("t", value)
    assert stored(tmp_path) == values
