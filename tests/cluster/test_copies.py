"""How many copies there are, and how they are kept: copying, mending, draining and removing."""

import json
import shutil

import pytest

import plait
from tests.cluster.clusters import NEVER, Cluster, everything, fill, problems, refusal_of, run_plait
from tests.servers import wait_until


def holders(shard):
    return {shard.primary, *shard.backups, *shard.copies}


def damage(server, pattern, text):
    """Alter a record in place, as a failing disk would. Returns whether there was such a file."""
    # The newest first: a roll may have left a dead copy behind, which is dropped and not mended.
    for path in sorted(server.data.glob(pattern), reverse=True):
        try:
            with path.open("r+b") as file:
                if (at := file.read().find(text)) >= 0:
                    file.seek(at)
                    file.write(text.upper())
                    return True
        except FileNotFoundError:  # it has just been rewritten
            pass
    return False


def verify(server, status=0):
    return json.loads(run_plait("verify", server.data, "--json", status=status)[0])


def test_one_replica_waits_for_its_only_server(tmp_path):
    with Cluster(tmp_path, "--replicas", "1") as cluster:
        stays, goes = cluster.grow(2)
        with plait.connect(stays.address) as log:
            fill(log, "t")
            records, lost = list(log.read()), cluster.id_of(goes)
            assert not any(shard.backups for shard in log.shards())
            goes.kill()
            wait_until(lambda: f"wait for server {lost} ({goes.address})" in problems(log.status()))
            assert not log.status().writable
            log.append("new", "written meanwhile")
            with pytest.raises(plait.Conflict, match="only copy"):
                log.remove_server(lost)
            cluster.start(goes)
            assert list(log.read("t")) == records
            fill(log, "t")


def test_three_replicas_never_acknowledge_with_two_and_can_be_read_from_one(tmp_path):
    with Cluster(tmp_path, "--replicas", "3") as cluster:
        last, *others = cluster.grow(3)
        with plait.connect(last.address) as log:
            fill(log, "t")
            records = list(log.read())
            assert all(len(holders(shard)) == 3 for shard in log.shards())
            assert "no spare" in problems(log.status())
            others[0].kill()
            wait_until(lambda: "each needs 3 servers" in problems(log.status()))
            with plait.connect(last.address, timeout=1) as hasty, pytest.raises(plait.Unavailable) as refusal:
                hasty.append("t", "refused")
            assert refusal.value.layer == "replicas"
            others[1].kill()
            assert list(log.read()) == records
            cluster.start(*others)
            assert log.append("t", "next") == len(records)


def test_both_originals_may_be_lost_one_after_the_other(cluster):
    first, second, last = cluster.servers
    with plait.connect(last.address) as log:
        fill(log, "t", 600, padding=2000)
        records = list(log.read())
        first.kill()
        alive = {second.address, last.address}
        wait_until(lambda: all(holders(shard) >= alive for shard in log.shards() if shard.records))
        copied = [shard for shard in log.shards() if shard.copies]
        assert copied and last.address in cluster.run("shard", "list")[0]
        survivor = cluster.at(copied[0].copies[0])
        assert "appends would stop" in cluster.run("server", "drain", cluster.id_of(last), status=1)[1]
        wait_until(lambda: damage(survivor, "shard*.run", b"record "))
        wait_until(lambda: "WARNING mended" in survivor.output())
    (last if survivor is second else second).kill()
    assert everything(survivor) == records

    survivor.stop()
    report = verify(survivor)
    assert (report["damage"], report["records"]) == ([], len(records))
    assert damage(survivor, "shard*.run", b"record ")
    member = survivor.data / "member"
    member.write_bytes(member.read_bytes()[:-1])
    found = verify(survivor, status=1)["damage"]
    assert len(found) == 2 and "member" in found[0] and f"shard{copied[0].id}-" in found[1]
    member.unlink()
    assert "'member' is missing" in verify(survivor, status=1)["damage"][0]


def test_damage_is_found_and_mended_with_nobody_reading(tmp_path):
    with Cluster(tmp_path, sort_after_seconds=NEVER) as cluster:
        damaged, sound = cluster.grow(2)
        with cluster.connect() as log:
            fill(log, "t", 300, padding=2000)
            fill(log, "t", 6)
            records = list(log.read())
            for n, text in enumerate(
                [b"record 0.", b"record 300."], start=1
            ):  # a closed file, and the open one
                assert damage(damaged, "*.journal", text)
                wait_until(lambda n=n: damaged.output().count("WARNING mended") >= n)
            wait_until(lambda: damaged.address not in problems(log.status()))
        sound.kill()
        assert everything(damaged) == records
        damaged.stop()
        assert verify(damaged)["intact"]


def test_a_server_that_starts_damaged_is_mended_or_else_replaced(tmp_path):
    with Cluster(tmp_path, "--shards", "2") as cluster:
        damaged, sound = cluster.grow(2)
        with plait.connect(sound.address) as log:
            wait_until(lambda: [server.open_shards for server in log.status().servers] == [2, 2])
            fill(log, "t")
            records, number = list(log.read()), cluster.id_of(damaged)
            damaged.stop()
            assert damage(damaged, "*.journal", b"record 0.")
            cluster.start(damaged)
            wait_until(lambda: "WARNING mended" in damaged.output())
            damaged.stop()
            assert verify(damaged)["records"] == len(records)

            (damaged.data / "member").write_bytes(b"nonsense")
            assert "member" in refusal_of(damaged)
            log.remove_server(number)
            shutil.rmtree(damaged.data)
            cluster.start(damaged)
            wait_until(lambda: all(shard.copies for shard in log.shards() if shard.records))
        sound.kill()
        assert everything(damaged) == records


def test_drain_undrain_and_remove(cluster):
    leaving = cluster.sequencer()
    others = [server for server in cluster.servers if server is not leaving]
    number = cluster.id_of(leaving)
    with plait.connect(leaving.address) as log:
        fill(log, "t")
        assert "drain" in cluster.run("server", "remove", number, status=1)[1]
        assert "no server 9" in cluster.run("server", "drain", 9, status=1)[1]
        assert cluster.json("server", "drain", number, "--no-wait")["state"] in ("draining", "drained")
        with pytest.raises(plait.Conflict, match="too few are left"):
            log.drain_server(cluster.id_of(others[0]))
        cluster.run("server", "undrain", number)
        cluster.settle()
        fill(log, "t")
        assert cluster.json("server", "drain", number)["state"] == "drained"
        log.remove_server(number)
        assert leaving.process.wait(30) == 0
        assert all(" INFO " in line for line in leaving.output().splitlines()[-2:])
        fill(log, "t")
        records = list(log.read())
    assert len(records) == 180 and len(cluster.status().servers) == 2
    assert "has been removed" in refusal_of(leaving)
    others[0].kill()
    assert everything(others[1]) == records


def test_a_single_server_becomes_the_first_member(tmp_path):
    with Cluster(tmp_path) as cluster:
        first = cluster.new_server()
        with plait.open(first.data) as log:
            fill(log, "t")
            log.trim("t", before=10)
            records = list(log.read())
        cluster.start(first)
        assert everything(first) == records
        cluster.grow(2)
        with cluster.connect() as log:
            assert log.append("t", "next", partition=0, expect_offset=10) == 60
            wait_until(lambda: all(len(holders(shard)) >= 2 for shard in log.shards() if shard.records))
            first.kill()
            assert list(log.read())[:-1] == records
