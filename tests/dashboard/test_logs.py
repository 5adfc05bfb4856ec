import json
import logging
import re
from datetime import datetime

from plait.cli.logs import JsonFormatter, TextFormatter
from tests.servers import Server


def test_every_line_is_json_to_the_last(tmp_path):
    with Server(tmp_path, "--log-format", "json") as server:
        (tmp_path / "second").mkdir()
        second = Server(tmp_path / "second", "--log-format", "json")
        second.address = server.address
        assert second.launch().process.wait(30) == 1
        assert server.stop() == 0
    entries = {entry["event"]: entry for entry in map(json.loads, server.output().splitlines())}
    assert entries["listening"]["address"] == server.address
    assert datetime.fromisoformat(entries["stopped"]["time"]).tzinfo
    (failure,) = map(json.loads, second.output().splitlines())
    assert failure["level"] == "error" and "another program" in failure["message"]


def test_a_name_cannot_forge_a_line():
    name = "a\n2030-01-01 ERROR \x1b[2J\u2028"
    record = logging.makeLogRecord({"msg": "group %s", "args": (name,), "levelname": "INFO"})
    assert re.fullmatch(r"[ -~]+", TextFormatter().format(record))
    assert re.fullmatch(r"[ -~]+", line := JsonFormatter().format(record))
    assert json.loads(line)["message"] == f"group {name}"
