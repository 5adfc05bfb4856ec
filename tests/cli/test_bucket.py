"""`plait serve --bucket`, and what the other commands say of it."""

import json
import os
import re

import pytest

import plait
from tests.buckets import moto, s3  # noqa: F401
from tests.servers import Server, plait_with_limits, wait_until

SECRET = "a-very-secret-key"


def test_a_server_with_a_bucket(shell, tmp_path, s3, monkeypatch):  # noqa: F811
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    shell.environment = {k: v for k, v in os.environ.items() if not k.startswith("PLAIT_")}
    arguments = ("--bucket", s3.url, "--bucket-after", "0s")
    server = Server(tmp_path, *arguments, command=plait_with_limits(upkeep_seconds=0.05))
    with server, plait.connect(server.address) as log:
        log.append_many("t", [b"x" * 1000] * 1000)
        wait_until(lambda: log.status().servers[0].cold_bytes > 900_000)
        s3.relay.cut()
        log.append_many("t", [b"x" * 1000] * 1000)
        wait_until(lambda: log.status().problems)
        status = shell("status", "--server", server.address).decode()
        assert re.search(r"in the bucket:? +\d", status) and "problem (bucket): cannot" in status
        wait_until(lambda: f"the bucket {s3.name}" in server.output())
        assert SECRET not in status + server.output()
    assert b"went unchecked; give --bucket" in shell("verify", server.data)
    report = json.loads(shell("verify", server.data, "--bucket", s3.direct_url, "--json"))
    assert (report["intact"], report["records"], report["notes"]) == (True, 2000, [])
    assert s3.name in shell.fails("verify", server.data, "--bucket", s3.url)
    refusal = shell.fails("serve", "--data", server.data, "--listen", "127.0.0.1:0", "--http", "off")
    assert f"has moved old data to the bucket {s3.name}, so it needs --bucket" in refusal


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["--bucket-after", "1d"], "so it needs --bucket"),
        (["--bucket", "cold", "--bucket-after", "soon"], "'soon' is not a duration"),
        (["--bucket", f"s3://key:{SECRET}@name"], "may not hold credentials"),
    ],
)
def test_bad_settings_are_refused(shell, arguments, reason):
    refusal = shell.fails("serve", *arguments, status=2)
    assert reason in refusal and SECRET not in refusal
