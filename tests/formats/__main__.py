"""Writes a sample of all that this release stores: python -m tests.formats NAME"""

import asyncio
import json
import os
import random
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import plait
from plait.server.access import first_user
from plait.wire.scram import verifiers_of
from tests.cluster.clusters import QUICK_LIMITS, Cluster
from tests.formats import contents
from tests.formats.stored import ADMIN, READER, SAMPLES, dump_etcd
from tests.servers import PLAIT, Server, plait_with_limits, wait_until

LIMITS = QUICK_LIMITS | {"journal_reserve_bytes": 4096}


def write_single(sample, scratch):
    with Server(scratch, command=plait_with_limits(**LIMITS)) as server, plait.connect(server.address) as log:
        contents.fill(log, scratch)
        wait_until(lambda: list(server.data.glob("*.run")))
        log.close()
        server.stop()
    # From here on no segment is sorted, so that closed ones stay.
    with Server(scratch, command=plait_with_limits(**LIMITS | {"sort_after_seconds": 1e6})) as server:
        with plait.connect(server.address) as log:
            for _ in range(4):
                log.append("bulk", bytes(100_000))
            (sample / "single.json").write_text(json.dumps(contents.picture(log)))
        server.stop()
    shutil.copytree(server.data, sample / "single")


def write_cold(sample, scratch):
    """The single server again, with a user, its old data in a bucket, and a backup."""
    (first := sample / "first-user.json").touch(0o600)
    first.write_bytes(first_user.encode(ADMIN.user, verifiers_of(ADMIN.password, random.randbytes)))
    bucket = sample / "bucket"
    bucket.mkdir()
    arguments = ["--first-user", first, "--bucket", bucket, "--bucket-after", "1s"]
    server = Server(scratch, *arguments, command=plait_with_limits(**LIMITS, cold_min_bytes=0))
    shutil.copytree(sample / "single", server.data)
    with server, plait.connect(server.address, login=ADMIN) as log:
        log.users.add(READER.user, READER.password)
        log.users.grant(READER.user, "read", "topic:plain")
        wait_until(lambda: list(server.data.glob("0000000000-*.cold")))
        login = {"PLAIT_USER": ADMIN.user, "PLAIT_PASSWORD": ADMIN.password, "PLAIT_TLS": "off"}
        backup = [*PLAIT, "backup", sample / "backup", "--server", server.address]
        subprocess.run(backup, env=os.environ | login, check=True)
        log.close()
        server.stop()
    shutil.copytree(server.data, sample / "cold")


def write_cluster(sample, scratch):
    with Cluster(scratch, **LIMITS) as cluster:
        for port in random.sample(range(20_000, 30_000), 3):  # below those that the system gives out
            cluster.new_server().address = f"127.0.0.1:{port}"
        cluster.start(*cluster.servers)
        *staying, leaving = cluster.servers
        with plait.connect(staying[0].address) as log:
            contents.fill(log, scratch)
            number = cluster.id_of(leaving)
            cluster.run("server", "drain", number)  # the others copy its shards
            log.remove_server(number)
            leaving.process.wait(30)
            (sample / "cluster.json").write_text(json.dumps(contents.picture(log)))
        for server in staying:
            server.kill()
        for server in staying:
            shutil.copytree(server.data, sample / f"member-{server.address.rpartition(':')[2]}")
        (sample / "etcd.json").write_text(json.dumps(asyncio.run(dump_etcd(cluster.etcd.urls))))
    assert list(sample.glob("member-*/shard*.run"))


def anonymous(entry):
    entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
    return entry


def main(name):
    with tempfile.TemporaryDirectory() as folder:
        (sample := Path(folder, "sample")).mkdir()
        for write in (write_single, write_cold, write_cluster):
            write(sample, Path(tempfile.mkdtemp(dir=folder)))
        with tarfile.open(SAMPLES / f"{name}.tar.xz", "x:xz") as archive:
            archive.add(sample, ".", filter=anonymous)


if __name__ == "__main__":
    main(*sys.argv[1:])
