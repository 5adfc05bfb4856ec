"""Caches and writers that are cut off, paused or dead."""

import json
import multiprocessing
import pickle
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest

import plait
from plait.machines.objects.tables import HISTORY_BYTES
from tests.cache.test_coherence import warm
from tests.servers import PLAIT, Server, wait_until


@contextmanager
def program(world, code, **options):
    """Its filesystem is `fs`, and `path` is a file's."""
    options = world.options | {"cache_dir": str(world.folder / "child")} | options
    preamble = (
        f"import fsspec, os, sys\nfs = fsspec.filesystem('plait', **{options!r})\npath = '{world.root}/a'\n"
    )
    with subprocess.Popen(
        [sys.executable, "-u", "-c", preamble + code],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as child:
        try:
            yield child
        finally:
            child.kill()


def fill(world, fs, count=10):
    """Returns a function that gives the files' sizes."""
    paths = [f"{world.root}/{number}" for number in range(count)]
    world.store.pipe(dict.fromkeys(paths, b""))
    warm(fs, lambda: fs.sizes(paths))
    return lambda: fs.sizes(paths)


def await_trust(fs):
    wait_until(lambda: all(mount.is_trusted() for mount in fs._live()._mounts.values()))


def test_a_cache_that_was_cut_off_reads_the_store_and_then_refetches_only_what_changed(local, relay):
    reader = local.cache(server=relay.address, lease=2)
    sizes = fill(local, reader)
    relay.cut()
    local.cache().pipe(f"{local.root}/3", b"1")
    calls = reader.stats().store_calls
    assert sum(sizes()) == 1
    assert reader.stats().store_calls == calls + 10
    relay.heal()
    await_trust(reader)
    assert sum(sizes()) == sum(sizes()) == 1
    assert reader.stats().store_calls == calls + 11
    assert reader.stats().resumes > reader.stats().resyncs == 0


def test_a_cache_whose_part_of_the_log_is_gone_syncs_its_mounts_and_keeps_open_intents(local, relay):
    reader, writer = local.cache(server=relay.address, consistency="eventual"), local.cache()
    sizes = fill(local, reader)
    relay.cut()
    writer.pipe(f"{local.root}/3", b"1")
    with writer.changing(f"{local.root}/4") as store:
        for _ in range(HISTORY_BYTES // 900_000 + 1):
            local.log.namespace(local.namespace).reference("filler").set(bytes(900_000))
        relay.heal()
        wait_until(lambda: reader.stats().resyncs)
        assert sum(sizes()) == 1
        store.pipe(f"{local.root}/4", b"1")
        assert sum(sizes()) == 2


def test_a_cache_notices_that_plait_has_lost_its_data(local, tmp_path):
    with Server(tmp_path) as server:
        reader = local.cache(server=server.address, lease=2, timeout=1)
        sizes = fill(local, reader)
        server.kill()
        shutil.rmtree(server.data)
        local.store.pipe(f"{local.root}/3", b"1")
        server.start()
        wait_until(lambda: reader.stats().resyncs)
        assert sum(sizes()) == 1
        reader.close()


def test_without_plait_reads_go_to_the_store_and_writes_fail_clearly(local, relay):
    relay.cut()
    fs, path = local.cache(server=relay.address, timeout=0.2), f"{local.root}/a"
    for data in (b"1", b"2"):
        local.store.pipe(path, data)
        assert fs.cat(path) == data
    with pytest.raises(plait.Unavailable, match="nothing was written"):
        fs.pipe(path, b"3")
    assert local.store.cat(path) == b"2"
    relay.heal()
    warm(fs, lambda: fs.cat(path))


def test_a_write_stands_if_plait_goes_away_during_it_and_its_intent_is_closed_later(local, relay):
    reader, writer, path = local.cache(), local.cache(server=relay.address, timeout=1), f"{local.root}/a"
    warm(reader, lambda: reader.exists(path))
    with writer.open(path, "wb") as file:
        file.write(b"1")
        relay.cut()
    assert reader.cat(path) == b"1" and local.open_intents()
    relay.heal()
    wait_until(lambda: not local.open_intents())


def test_a_dead_writer_leaves_nobody_stale_even_if_its_upload_lands_late(local):
    reader, path = local.cache(), f"{local.root}/a"
    local.store.pipe(path, b"old")
    warm(reader, lambda: (reader.cat(path), reader.ls(local.root)))
    with program(
        local, "with fs.changing(path) as s: s.pipe(path, b'new'); os.kill(os.getpid(), 9)"
    ) as child:
        assert child.wait() == -signal.SIGKILL
    newcomer = local.cache()
    assert reader.cat(path) == newcomer.cat(path) == b"new"
    assert reader.du(local.root) == 3
    local.store.pipe(path, b"later")
    assert reader.cat(path) == newcomer.cat(path) == b"later"
    assert reader.ls(local.root, detail=True)[0]["size"] == 5

    def command(*arguments):
        where = ["--server", local.options["server"], "--namespace", local.namespace]
        return subprocess.run([*PLAIT, "cache", *arguments, *where], capture_output=True, check=True).stdout

    command("settle", local.root)  # it is too young
    reader.close()
    stats = json.loads(command("stats", "--json"))
    assert [intent["url"] for intent in stats["open_intents"]] == [f"file://{path}"]
    assert stats["store_calls_saved"] >= stats["hits"] > 0
    command("settle", local.root, "--older-than", "0s")
    warm(newcomer, lambda: newcomer.cat(path))
    local.store.pipe(path, b"outside")
    command("invalidate", f"plait::file://{path}")
    assert newcomer.size(path) == 7


def test_a_writer_that_was_taken_for_dead_still_invalidates(local):
    reader, path = local.cache(), f"{local.root}/a"
    with local.cache().changing(path) as store:
        local.intents.map.delete_many(key for key, _ in local.open_intents())
        warm(reader, lambda: reader.exists(path))
        store.pipe(path, b"1")
    assert reader.exists(path)


def test_a_refused_write_closes_its_intent_and_one_that_timed_out_does_not(s3):
    fs = s3.cache()
    with pytest.raises(FileNotFoundError):
        fs.cp(f"{s3.root}/absent", f"{s3.root}/a")
    assert not s3.open_intents()
    with pytest.raises(TimeoutError), fs.changing(f"{s3.root}/a"):
        raise TimeoutError
    assert len(s3.open_intents()) == 1


def test_a_file_that_is_dropped_unclosed_is_written_and_its_intent_closed(local):
    local.cache().open(f"{local.root}/a", "wb").write(b"1")
    wait_until(lambda: not local.open_intents())
    assert local.store.cat(f"{local.root}/a") == b"1"


def test_a_paused_cache_delays_a_writer_for_one_lease_and_wakes_up_fresh(local):
    local.store.pipe(f"{local.root}/a", b"old")
    code = """
while not fs.stats().hits:
    fs.cat(path)
cache = fs._live()
place = cache._place(path)  # its system calls would let other threads run
cache._place = lambda path: place
print()
sys.setswitchinterval(100)  # so that no other thread runs first
import ctypes, signal
ctypes.PyDLL(None).kill(os.getpid(), signal.SIGSTOP)
print(fs.size(path))
"""
    with program(local, code, lease=1) as child:
        child.stdout.readline()
        began = time.monotonic()
        local.cache().pipe(f"{local.root}/a", b"newer")
        assert time.monotonic() - began < 15
        child.send_signal(signal.SIGCONT)
        assert child.stdout.readline() == "5\n"


def test_a_cache_that_exits_gives_up_its_lease_at_once(local):
    with program(local, "print(fs.exists(path)); input()", lease=60) as child:
        child.stdout.readline()
        wait_until(local.intents.readers)
        child.communicate("\n")
    assert not local.intents.readers()


def _use(fs, path):
    warm(fs, lambda: fs.cat(path))
    fs.pipe(path, fs.cat(path) + b"+")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_child_of_multiprocessing_has_a_lease_of_its_own_until_it_exits(local, method):
    fs, path = local.cache(lease=60), f"{local.root}/a"
    fs.pipe(path, b"1")
    warm(fs, lambda: fs.cat(path))
    child = multiprocessing.get_context(method).Process(target=_use, args=(fs, path))
    child.start()
    child.join()
    assert (child.exitcode, fs.cat(path), len(local.intents.readers())) == (0, b"1+", 1)
    with fs.open(path) as file:
        assert pickle.loads(pickle.dumps(file)).read() == b"1+"
