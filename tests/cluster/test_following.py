"""Plait's and Kafka's clients follow every change of a cluster."""

import signal
import subprocess

import plait
from tests.cluster.clusters import NEVER, Cluster
from tests.cluster.traffic import TOPIC, Traffic
from tests.servers import require_program, wait_until


def test_clients_follow_crashes_and_a_rolling_restart(cluster):
    with Traffic([server.address for server in cluster.servers]) as traffic:
        traffic.advance()
        for is_sequencer in (False, True):
            sequencer = cluster.sequencer()
            victim = next(server for server in cluster.servers if (server is sequencer) == is_sequencer)
            victim.kill()
            traffic.advance()
            cluster.start(victim)
            traffic.advance()
        for server in cluster.servers:
            assert server.stop() == 0
            cluster.start(server)
        traffic.advance()
        traffic.finish()


def test_clients_follow_a_cluster_that_grows_and_shrinks(tmp_path):
    with Cluster(tmp_path, copy_after_seconds=NEVER) as cluster:
        first, second = cluster.grow(2)
        with Traffic([first.address, second.address]) as traffic, cluster.connect() as log:
            traffic.advance()
            (third,) = cluster.grow()
            traffic.advance()
            wait_until(
                lambda: sum(p.server == third.address for p in log.describe_topic(TOPIC).partitions) == 2
            )
            assert not any(shard.copies for shard in log.shards())

            added = log.add_shard()
            traffic.advance()
            log.finalize_shard(added.id)
            log.finalize_shard(log.describe_topic(TOPIC).partitions[0].shard)
            traffic.advance()

            leaving = cluster.id_of(first)
            assert "is drained" in cluster.run("server", "drain", leaving)[1]
            cluster.run("server", "remove", leaving)
            assert first.process.wait(30) == 0
            traffic.advance()
            traffic.finish()


def test_kcat_reads_old_offsets_from_a_leader_that_never_held_them(tmp_path):
    program = require_program("kcat")

    def kcat(server, *arguments, input=None):
        command = [program, "-b", server.address, "-t", "t", *arguments]
        return subprocess.run(command, input=input, capture_output=True, check=True, timeout=60).stdout

    with Cluster(tmp_path, "--replicas", "1") as cluster:
        servers = cluster.grow(3)
        with cluster.connect() as log:
            log.create_topic("t")
            for n, server in enumerate(servers):
                log.configure_topic("t", pin=plait.Pin((cluster.id_of(server),)))
                kcat(servers[n - 1], "-P", "-X", "enable.idempotence=true", input=b"%da\n%db\n" % (n, n))
            assert len({shard.primary for shard in log.shards() if shard.records}) == 3
        assert kcat(servers[0], "-C", "-e").split() == b"0a 0b 1a 1b 2a 2b".split()
        assert kcat(servers[1], "-C", "-e", "-o", "3").split() == b"1b 2a 2b".split()


def test_a_hung_server_at_the_head_of_the_list_holds_no_command_up(cluster):
    hung = cluster.servers[0]
    hung.process.send_signal(signal.SIGSTOP)
    with plait.connect(cluster.servers[1].address) as log:
        wait_until(lambda: log.status().open_shards == 2)
    assert cluster.json("status")["writable"]
