"""Real servers that share a bucket on moto's S3 server."""

from tests.buckets import moto, s3  # noqa: F401
from tests.cluster.clusters import Cluster, everything, fill
from tests.servers import wait_until
from tests.tier.test_cold_data import objects


def test_cold_data_outlasts_a_drain_and_then_a_lost_server(tmp_path, s3):  # noqa: F811
    def folders():
        return {key.split("/")[1] for key in objects(s3.direct_url)}

    with Cluster(tmp_path, "--bucket", s3.url, "--bucket-after", "0s") as cluster:
        leaving, lost, last = cluster.grow(3)
        with cluster.connect() as log:
            fill(log, "t", count=600, padding=2000)
            records = list(log.read())
            wait_until(lambda: sum(s.cold_bytes for s in log.status().servers) > 2 * 1_000_000)
            assert len(folders()) == 3
            number = cluster.id_of(leaving)
            assert cluster.json("server", "drain", number)["state"] == "drained"
            log.remove_server(number)
        wait_until(lambda: any(key.endswith("-" + "0" * 16) for key in objects(s3.direct_url)))  # its notice
        assert list(last.data.glob("shard*.cold")) or list(lost.data.glob("shard*.cold"))
        lost.kill()
        assert everything(last) == records
