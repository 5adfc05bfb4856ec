"""No report gives a figure as a fact if it rests on an end that no replica has confirmed."""

import asyncio
import json

import pytest

import plait
from plait.cli import group, job, topic
from plait.dashboard import metrics, reports
from tests.dashboard.web import register_job
from tests.outages import stale_ends


@pytest.fixture
def address(tmp_path):
    with plait.open(tmp_path, listen="127.0.0.1:0") as log, stale_ends("orders"):
        for name, reader in (("orders", "billing"), ("sound", "other")):
            log.append_many(name, [b"x"] * 5)
            log.reset_group(reader, name, to=0)
        register_job(log)
        yield log.address


def test_commands_give_lower_bounds(address, capfd):
    def bounds(command, *arguments, **options):
        command(*arguments, server=address, **options)
        return "".join(capfd.readouterr()).count("at least 0")

    def marked(command):
        command(server=address, json=True)
        return [row["name"] for row in json.loads(capfd.readouterr().out) if row.get("stale")]

    listings = topic.list_topics, group.list_groups, job.list_jobs
    assert list(map(marked, listings)) == [["orders"], ["billing"], ["totals"]]
    assert list(map(bounds, listings)) == [2, 1, 1]
    assert (bounds(topic.describe, "orders"), bounds(topic.describe, "sound")) == (4, 0)
    assert (bounds(group.describe, "billing"), bounds(group.describe, "other")) == (3, 0)
    assert bounds(job.describe, "totals") == 1
    assert bounds(group.reset, "billing", to="earliest") == 1
    assert bounds(topic.trim, "orders", before="0") == 1
    with plait.connect(address) as log:
        log.hold("orders", "job totals", None)
    assert bounds(topic.delete, "orders", yes=True) == 1


def test_metrics_leave_them_out_and_the_dashboard_is_told(address):
    async def look():
        async with plait.aconnect(address) as log:
            rows = [(await report(log))["rows"] for report in (reports.topics, reports.groups)]
            return (await metrics.scrape(log, address)).body.decode(), rows

    text, rows = asyncio.run(look())
    assert [[row["name"] for row in some if row["stale"]] for some in rows] == [["orders"], ["billing"]]
    assert 'plait_topic_end_offset{topic="sound"} 5' in text and 'group="other",topic="sound"} 5' in text
    assert 'plait_job_workers{stream_job="totals"}' in text
    assert 'topic="orders"' not in text and "plait_job_lag_records{" not in text
