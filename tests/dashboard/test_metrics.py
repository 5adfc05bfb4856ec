import os
import re
import signal
from pathlib import Path

import pytest

import plait
from plait.dashboard.reports import REPORTS
from tests.clients.drivers import Confluent
from tests.cluster.clusters import Cluster
from tests.cluster.traffic import Traffic
from tests.dashboard.web import WITH_HTTP, get, get_json, http_of, register_job, scrape
from tests.servers import wait_until

ROOT = Path(__file__).parents[2]
ODD_NAME = 'a"} 1\nplait_ready\\'


def test_metrics_count_what_happened_and_are_all_in_the_manual(server, log, web):
    log.append_many("orders", [b"x" * 100] * 40)
    producer = Confluent(server.address).producer()
    producer.produce("orders", b"from Kafka")
    assert producer.flush(30) == 0
    del producer
    with pytest.raises(plait.Conflict):
        log.append("orders", b"late", expect_offset=0)
    log.reset_group(ODD_NAME, "orders", to=10)
    register_job(log)
    found = scrape(web)
    assert found["plait_appended_records_total",] == found["plait_topic_end_offset", "orders"] == 41
    assert found["plait_received_bytes_total",] > found["plait_appended_bytes_total",] > 4000
    assert found["plait_refused_batches_total", "Conflict"] == 1
    assert found["plait_append_duration_seconds_bucket", "+Inf"] == 3
    assert 0 < found["plait_append_duration_seconds_sum",] < 30
    assert found["plait_group_lag_records", ODD_NAME, "orders"] == 31
    assert found["plait_job_lag_records", "totals"] == 41
    assert found["plait_job_state", "stopped", "totals"] == found["plait_ready",] == 1
    assert found["plait_tail_position",] == log.tail()
    assert all(value == 1 for key, value in found.items() if key[0] == "plait_scrape_ok")

    served = set(re.findall(r"^# TYPE (plait_\w+)", get(web, "/metrics").text, re.MULTILINE))
    assert served == set(re.findall(r"`(plait_\w+)", (ROOT / "docs/monitoring.md").read_text()))
    alerts = (ROOT / "deploy/alerts.yml").read_text()
    assert served >= {name.removesuffix("_bucket") for name in re.findall(r"plait_\w+", alerts)}


def test_watching_stores_nothing(log, web):
    for name in [*REPORTS, "records"]:
        get_json(web, f"/api/{name}")
    scrape(web)
    assert (log.tail(), log.topics(), log.namespaces(), log.groups()) == (0, [], [], [])


def test_a_stopping_server_hands_over_under_load_and_an_outage_shows(tmp_path):
    with Cluster(tmp_path, *WITH_HTTP) as cluster:
        cluster.grow(3)
        with (
            Traffic([server.address for server in cluster.servers]) as traffic,
            cluster.connect() as log,
            log.lock("kept").hold() as held,
        ):
            traffic.advance()
            counted = get_json(http_of(cluster.servers[0]), "/api/status")["counts"]
            assert [counts["records"] > 0 for counts in counted] == [True] * 3
            leaver = cluster.sequencer()
            assert leaver.stop() == 0
            # It has itself applied the cuts that took its work away, so nobody had to notice a crash.
            said = leaver.output().partition("stopping")[2]
            assert "is the sequencer" in said and said.index("handed over") < said.index("stopped")
            traffic.advance()
            log.append("fenced", b"still held", fence=held)
            traffic.finish()
        witness, other = cluster.running()
        web = http_of(witness)
        assert [scrape(web)["plait_server_up", s.address] for s in (witness, other, leaver)] == [1, 1, 0]

        cluster.etcd.close()
        wait_until(lambda: get(web, "/readyz").status == 503)
        found = scrape(web)
        assert (found["plait_ready",], found["plait_writable",], found["plait_scrape_ok", "topics"]) == (
            0,
            0,
            0,
        )
        assert found["plait_problems", "consensus"] and "appends wait" in witness.output()
        assert witness.stop() == 0 and "could not hand over" in witness.output()


def test_a_server_is_not_ready_from_the_moment_it_is_told_to_stop(tmp_path):
    with Cluster(tmp_path, *WITH_HTTP, "--replicas", "1") as cluster:
        (server,) = cluster.grow()
        assert get(http_of(server), "/readyz").status == 200
        os.kill(cluster.etcd.pid(0), signal.SIGSTOP)  # so that the hand-over takes a while
        server.process.terminate()
        wait_until(lambda: get(http_of(server), "/readyz")[:2] == (503, "the server is stopping\n"))
        assert server.process.wait(30) == 0
