import json
import os
import re
from pathlib import Path

import pytest

import plait
from plait.cli.config import load
from plait.cli.environment import strays
from plait.cli.failures import Misuse
from tests.dashboard.web import get


def test_flags_beat_the_environment_which_beats_the_file(shell):
    (shell.folder / "etc").mkdir()
    (shell.folder / "etc/plait.toml").write_text('data = "d"\nshards = 1\nlisten = "no"\nhttp = "no"\n')
    environment = {"PLAIT_SHARDS": "2", "PLAIT_LISTEN": "127.0.0.1:0", "PLAIT_HTTP": "no"}
    server = shell.start("serve", "--config", "etc/plait.toml", "--http", "127.0.0.1:0", env=environment)
    http, address = (re.search(r"127\.0\.0\.1:\d+", server.stderr.readline().decode())[0] for _ in range(2))
    with plait.connect(address) as log:
        assert len(log.shards()) == 2
    assert (shell.folder / "etc/d").is_dir()
    assert [get(http, path).status for path in ("/healthz", "/readyz", "/none")] == [200, 200, 404]
    assert "another program is using" in shell.fails("serve", "--listen", address)
    assert "another program is using" in shell.fails("serve", "--listen", "127.0.0.1:0", "--http", http)
    server.terminate()
    assert server.wait() == 0


@pytest.mark.parametrize(
    ("text", "words"),
    [("shrads = 2", "no setting 'shrads'"), ('shards = "2"', "`int`.*`shards`"), ("shards", "line 1|end of")],
)
def test_a_bad_setting_is_named(tmp_path, text, words):
    (tmp_path / "plait.toml").write_text(text)
    with pytest.raises(Misuse, match=words):
        load(tmp_path / "plait.toml")


def test_settings_in_utf_16_are_refused_as_such(tmp_path):
    (tmp_path / "plait.toml").write_text("shards = 2", encoding="utf-16")
    with pytest.raises(Misuse, match="is not UTF-8"):
        load(tmp_path / "plait.toml")


def test_a_misspelt_variable_stops_a_server_before_it_makes_anything(shell):
    said = shell.fails("serve", "--listen", "127.0.0.1:0", env={"PLAIT_FIRSTUSER": "secret"}, status=2)
    assert "PLAIT_FIRSTUSER" in said and "PLAIT_FIRST_USER?" in said and "secret" not in said
    assert not list(shell.folder.iterdir())


def test_other_commands_warn_of_a_misspelt_variable(shell):
    _, said = shell.run("--version", env={"PLAIT_SEVER": "a:1", "PLAIT_MY_OWN": "1"})
    assert said == "plait: PLAIT_SEVER is set, but is not a setting; did you mean PLAIT_SERVER?\n"


def test_a_json_log_has_unknown_variables_and_unusable_files(shell):
    environment = {"PLAIT_LOG_FORMAT": "json", "PLAIT_MY_OWN": "1", "PLAIT_FIRST_USER": "missing.json"}
    _, said = shell.run("serve", "--listen", "127.0.0.1:0", env=environment, status=1)
    warning, failure = map(json.loads, said.splitlines())
    assert "PLAIT_MY_OWN" in warning["message"]
    assert failure["event"] == "failed" and "missing.json" in failure["message"]


def test_documented_variables_and_those_of_kubernetes_are_not_strays(monkeypatch):
    docs = Path(__file__).parents[2] / "docs"
    text = (docs / "command-line.md").read_text() + (docs / "security.md").read_text()
    links = ("PLAIT_PORT", "PLAIT_ETCD_PORT", "PLAIT_SERVICE_HOST", "PLAIT_ETCD_PORT_2379_TCP_ADDR")
    known = dict.fromkeys((*re.findall(r"PLAIT_[A-Z_]+", text), *links), "tcp://127.0.0.1:1")
    monkeypatch.setattr(os, "environ", known | {"PLAIT_ETDC": "x", "PLAIT_HTTP_PORT": "8080"})
    assert [(stray.name, stray.meant) for stray in strays()] == [("ETDC", "ETCD"), ("HTTP_PORT", None)]
