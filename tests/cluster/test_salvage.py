"""A server that finds its open journal segment damaged as it starts."""

import pytest

from tests.cluster.clusters import NEVER, Cluster, everything, fill, run_plait
from tests.servers import wait_until


def flip(content):
    at = content.index(b"record 30.")
    return content[:at] + b"R" + content[at + 1 :]


HARMS = {"a flipped bit": flip, "cut short": lambda content: content[:2000], "emptied": lambda content: b""}


def harm(server, change):
    [journal] = server.data.glob("*.journal")
    journal.write_bytes(change(journal.read_bytes()))


@pytest.mark.parametrize("change", HARMS.values(), ids=HARMS)
def test_it_is_mended_from_the_other_copy(tmp_path, change):
    with Cluster(tmp_path, scrub_seconds=NEVER) as cluster:
        damaged, sound = cluster.grow(2)
        with cluster.connect() as log:
            fill(log, "t")
            damaged.kill()
            harm(damaged, change)
            cluster.start(damaged)
            fill(log, "t")
        records = everything(sound)
        assert everything(damaged) == records
        wait_until(lambda: "WARNING mended" in damaged.output())
        sound.kill()
        assert len(everything(damaged)) == len(records) == 120
        damaged.stop()
        run_plait("verify", damaged.data)


def test_the_only_copy_is_left_as_it_is(tmp_path):
    with Cluster(tmp_path, "--replicas", "1") as cluster:
        [damaged] = cluster.grow()
        with cluster.connect() as log:
            fill(log, "t")
        cluster.grow()
        damaged.kill()
        harm(damaged, flip)
        before = {path: path.read_bytes() for path in damaged.data.iterdir()}
        assert damaged.launch().process.wait(60) == 1
        assert "cannot be mended now, since no other server has" in damaged.output()
        assert {path: path.read_bytes() for path in damaged.data.iterdir()} == before
