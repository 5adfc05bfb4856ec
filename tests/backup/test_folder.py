"""Damage, interruptions, and backups and prunes that cross."""

import asyncio
import errno
from contextlib import closing, suppress
from random import Random

import pytest

import plait
from plait.backup import formats, pruning, restoring
from plait.log.verify import verify
from plait.runtime.bucket import BucketError
from plait.runtime.disk import LocalDisk, LocalFile
from plait.runtime.system import SystemRuntime
from plait.storage.limits import Limits
from tests.backup.vault import Vault, borrowed, values
from tests.embedded import open_log
from tests.simulation.disk import SimulatedDisk
from tests.simulation.drive import Drive

FUTURE_MS = 1 << 60


@pytest.fixture
def vault(tmp_path):
    return Vault(tmp_path)


@pytest.fixture
def log(tmp_path):
    with open_log(tmp_path / "data") as client:
        client.append("t", b"first")
        client.create_topic("table", compact=True)
        client.append("table", b"v", key=b"k")
        client.available.counter("hits").add(1)
        yield client


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at:][1:]


def test_any_damage_to_any_object_is_named_and_leaves_the_directory_empty(log, vault, tmp_path):
    manifest, objects = vault.take(log), vault.bucket.objects
    keys = [f"backups/{manifest.name}", *(piece.key for piece in manifest.pieces)]
    assert len(keys) == 5
    for key in keys:
        whole = objects[key]
        other = formats.seal(b"another object").ljust(len(whole), b"\0")
        for damaged in (*(flipped(whole, at) for at in (0, 8, 20, -1)), whole[:-1], b"", other):
            objects[key] = damaged
            for read in (vault.verify, lambda: vault.restore(tmp_path / "new")):
                with pytest.raises(plait.Corrupt, match=key):
                    read()
            assert not list(tmp_path.glob("new/*"))
        objects[key] = whole
    vault.verify()


def test_a_backup_after_a_lost_piece_is_whole_and_until_then_nothing_is_pruned(log, vault):
    first = vault.take(log)
    lost = vault.take(log).state.key
    del vault.bucket.objects[lost]
    with pytest.raises(plait.Corrupt, match=f"nothing was pruned.*{lost} is missing"):
        vault.prune(1)
    vault.verify(first.name)
    third = vault.take(log)
    assert lost in third.notes[0] and not borrowed(third)
    assert len(vault.prune(1).backups) == 2
    vault.verify()


def test_a_newer_format_is_refused_by_everything(log, vault, monkeypatch):
    name = vault.take(log).name
    with monkeypatch.context() as newer:
        newer.setattr(formats, "FORMAT_VERSION", 2)
        vault.bucket.objects[f"backups/{name}"] = formats.seal({})
    before = dict(vault.bucket.objects)
    for call in (vault.verify, lambda: vault.take(log), lambda: vault.prune(1)):
        with pytest.raises(plait.Corrupt, match=r"is in format 2.*upgrade Plait"):
            call()
    assert vault.bucket.objects == before


def test_another_log_is_refused_the_folder_and_so_is_a_restored_one(log, vault):
    vault.take(log)
    before = dict(vault.bucket.objects)
    with vault.restored() as other, pytest.raises(plait.Conflict, match="holds the backups of the log"):
        vault.take(other)
    assert vault.bucket.objects == before


def test_a_backup_that_loses_the_bucket_at_any_call_harms_nothing_and_is_pruned(log, vault):
    first = vault.take(log)
    for calls in range(100):
        log.append("t", b"more")
        left = iter(range(calls))

        async def fail_from_then_on(call, key, left=left):
            if next(left, None) is None:
                raise BucketError("the bucket is gone")

        vault.bucket.before = fail_from_then_on
        try:
            vault.take(log)
            break
        except BucketError:
            pass
        finally:
            del vault.bucket.before
        for name in vault.names():
            vault.verify(name)
    assert calls > 10 and first.name in vault.names()
    assert vault.prune(1).unfinished == []
    assert len(vault.prune(1, FUTURE_MS).unfinished) > 1
    last = asyncio.run(vault.folder.choose(None))
    assert set(vault.bucket.objects) == {"owner", f"backups/{last.name}", *(p.key for p in last.pieces)}
    vault.verify()


def test_an_unfinished_backup_is_not_restored(log, vault, tmp_path):
    name = vault.take(log).name
    objects = vault.bucket.objects
    del objects[f"backups/{name}"]
    objects[f"pending/{name}"] = vault.bucket.ever[f"pending/{name}"]
    with pytest.raises(plait.NotFound, match=f"backup {name} in memory is unfinished"):
        vault.restore(tmp_path / "new")


@pytest.mark.parametrize("moment", ["pending/", "pieces/", "backups/"])
def test_a_backup_survives_the_pruning_of_the_one_that_it_builds_on(log, vault, moment):
    first = vault.take(log)

    async def overtake():
        await vault.taking(log, full=True)
        assert (await pruning.prune(vault.folder, 1, 0)).backups == [first.name]

    vault.interpose("put", moment, overtake)
    second = vault.take(log)
    assert bool(borrowed(second)) == (moment != "pending/")
    with vault.restored(second.name) as restored:
        assert values(restored) == [b"first", b"v"]


@pytest.mark.parametrize("moment", ["pieces/", "backups/"])
def test_a_backup_that_a_prune_took_for_dead_fails_and_leaves_nothing(log, vault, moment):
    vault.interpose("put", moment, lambda: pruning.prune(vault.folder, 1, FUTURE_MS))
    with pytest.raises(plait.Conflict, match="a prune took this backup for an interrupted one"):
        vault.take(log)
    assert list(vault.bucket.objects) == ["owner"]


def test_a_prune_leaves_the_files_of_others(log, vault):
    others = dict.fromkeys(["notes.txt", "pieces/puzzle/1", "backups/home.tar", "pending/1"], b"mine")
    vault.bucket.objects.update(others)
    vault.take(log)
    vault.take(log, full=True)
    assert vault.prune(1, FUTURE_MS).freed_bytes
    assert vault.bucket.objects.items() >= others.items()


def test_a_restore_refuses_a_directory_with_files_a_full_disk_and_a_slow_clock(
    log, vault, tmp_path, monkeypatch
):
    manifest = vault.take(log)
    (tmp_path / "used").mkdir()
    (tmp_path / "used/.hidden").write_text("mine")
    with pytest.raises(plait.Conflict, match="is not empty"):
        vault.restore(tmp_path / "used")
    assert [path.read_text() for path in (tmp_path / "used").iterdir()] == ["mine"]

    def no_room(file, size):
        raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr(LocalFile, "allocate", no_room)
    with pytest.raises(plait.Unavailable, match="no room"):
        vault.restore(tmp_path / "new")
    monkeypatch.setattr(SystemRuntime, "now_ms", lambda _: manifest.time_ms - 60_000)
    with pytest.raises(plait.Invalid, match="clock is 60 s before"):
        vault.restore(tmp_path / "new")
    assert not list((tmp_path / "new").iterdir())


def test_a_restore_that_loses_power_at_any_point_is_whole_or_cannot_be_served(log, vault, tmp_path):
    manifest, outcomes = vault.take(log), set()

    class PowerLoss(BaseException):
        pass

    class Dying(SimulatedDisk):
        calls = 0

        def begin(self, call):
            self.calls -= 1
            if self.calls < 0:
                raise PowerLoss

        async def run(self, job, *, brief=False):
            return job()

    limits = Limits(journal_reserve_bytes=100)
    for calls in range(1000):
        disk = Dying(Drive(Random(calls)))
        disk.calls = calls
        with suppress(PowerLoss):
            asyncio.run(restoring.restore(SystemRuntime(), vault.folder, manifest, disk, limits))
        disk.drive.lose_power()
        names = [name for name in disk.names() if name != "restoring.tmp"]
        if "restoring" not in names:
            assert not names or verify(SimulatedDisk(disk.drive)).records == 2
        outcomes.add("restoring" in names)
        if disk.calls >= 0:
            break
    assert outcomes == {True, False} and "available-synced" in names and "restoring" not in names

    vault.restore(data := tmp_path / "new")
    (data / "restoring").touch()
    for use in (lambda: plait.open(data), lambda: vault.restore(data)):
        with pytest.raises(plait.Error, match="unfinished restore"):
            use()
    with closing(LocalDisk(data)) as disk:
        assert "unfinished restore" in verify(disk).damage[0]
