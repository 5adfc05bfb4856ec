import re

import pytest

import plait
from plait.cli.config import load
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
