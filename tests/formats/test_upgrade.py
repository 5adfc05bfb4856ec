"""A cluster goes over to a new format of etcd only once its older servers have stopped."""

import sys

import plait
from tests.cluster.clusters import Cluster, everything, fill, has_joined, refusal_of
from tests.servers import PLAIT, wait_until

OLDER = [
    sys.executable,
    "-c",
    "import plait.ordering.box as box; box.FORMAT_VERSION -= 1; import plait.cli; plait.cli.main()",
]


def test_a_new_server_waits_for_the_older_ones_to_stop(tmp_path):
    with Cluster(tmp_path, "--replicas", "1") as cluster:
        first, second = cluster.new_server(), cluster.new_server()
        first._command = second._command = OLDER
        cluster.start(first, second)
        first.stop()
        first._command = PLAIT
        first.start()
        wait_until(lambda: "still runs the older release" in first.output())
        with plait.connect(second.address) as log:
            fill(log, "orders")
        second.stop()
        wait_until(lambda: has_joined(first))
        assert refusal_of(second).endswith("upgrade Plait")
        second._command = PLAIT
        cluster.start(second)
        assert len(everything(first, "orders")) == 60
