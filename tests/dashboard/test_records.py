"""The record browser's pages, against a plain read of the log."""

import asyncio
import random

import plait
from plait.dashboard import records
from plait.dashboard.records import Query, browse
from tests.dashboard.web import get, get_json


def test_pages_in_either_direction_leave_out_nothing(plait_log, monkeypatch):
    monkeypatch.setattr(records, "MAX_SCAN_RECORDS", 800)
    dice = random.Random(3)
    for _ in range(30):  # dense stretches of a topic, far apart
        topic, count = dice.choice("aabbbc"), dice.choice([1, 3, 40, 600])
        plait_log.append_many(topic, [b"%d" % dice.randrange(3000) for _ in range(count)])
    plait_log.trim("a", before=plait_log.tail() // 3)
    tail = plait_log.tail()

    async def walk(topic, contains):
        forwards, backwards, start, end = [], [], 0, tail
        async with plait.aconnect(plait_log.address) as log:
            while start < tail:
                page = await browse(log, Query(topic, contains, start, forwards=True))
                assert page.start == start < page.end and len(page.rows) <= records.PAGE_RECORDS
                forwards, start = forwards + page.rows, page.end
            while end:
                page = await browse(log, Query(topic, contains, end=end))
                assert page.start < page.end == end and len(page.rows) <= records.PAGE_RECORDS
                backwards, end = page.rows + backwards, page.start
        assert forwards == backwards
        return [row.position for row in forwards]

    for topic, contains in [("", "77"), ("a", ""), ("b", "123"), ("c", "1"), ("", "none")]:
        stored = plait_log.read(*filter(None, [topic]))
        assert asyncio.run(walk(topic, contains)) == [
            r.position for r in stored if contains in r.value.decode()
        ]


def test_the_end_of_a_quiet_topic_is_found_at_once_and_a_vain_search_is_cut_short(log, web):
    last = log.append_many("quiet", [b"x"] * 50_000)[-1]
    log.append_many("busy", [b"y"] * 300_000)
    page = get_json(web, "/api/records?topic=quiet")
    assert [row["position"] for row in page["rows"]] == list(range(last - 49, last + 1))
    page = get_json(web, "/api/records?contains=z")
    assert not page["rows"] and 0 < page["end"] - page["start"] < 2 * records.MAX_SCAN_RECORDS


def test_values_are_cut_and_bytes_are_hexadecimal(log, web):
    log.append("t", "a" + "é" * 500_000, key=b"\xff\x00", headers={"h": None})
    log.append("t", None, key="k")
    long, tombstone = get_json(web, "/api/records")["rows"]
    assert long["value"] == {"text": "a" + "é" * 1023, "size": 1_000_001, "binary": False, "cut": True}
    assert (long["key"]["text"], long["headers"], tombstone["value"]) == ("ff 00", [["h", None]], None)


def test_bad_requests_are_told_why(web):
    for path, status, words in [
        ("/api/records?topic=missing", 404, "missing"),
        ("/api/records?topic=a/b", 400, "a/b"),
        ("/api/records?start=-1", 400, "start"),
        ("/api/records?end=" + "9" * 30, 400, "end"),
        ("/api/records?topics=a", 400, "topics"),
        ("/api/none", 404, "/metrics"),
        ("/../site.py", 404, "/metrics"),
    ]:
        answer = get(web, path)
        assert (answer.status, words in answer.text) == (status, True), answer
    assert get(web, "/api/records", **{"Sec-Fetch-Site": "cross-site"}).status == 403
