import json
import os
import pty
import socket

import pytest


def test_a_topics_life(cli, log):
    cli("topic", "create", "t", "--partitions", 2, "--retention", "7d", "--retention-bytes", "512MiB")
    log.append_many("t", ["a", "b", "c"])
    cli("topic", "trim", "t", "--before", 1)
    assert b"7d or 512MiB a partition" in cli("topic", "describe", "t")
    cli("topic", "configure", "t", "--retention", "forever")
    (topic,) = json.loads(cli("topic", "list", "--json"))
    assert (topic["records"], topic["retention"]) == (2, {"ms": None, "bytes": 512 << 20, "compaction": None})
    cli("topic", "delete", "t")
    assert "'t'" in cli.fails("topic", "delete", "t")


def test_a_topic_is_compacted_and_grown(cli, log):
    cli("topic", "create", "t", "--compact")
    assert b"tombstones stay 1d" in cli("topic", "describe", "t")
    cli("topic", "configure", "t", "--no-compact", "--partitions", 3)
    topic = log.describe_topic("t")
    assert (len(topic.partitions), topic.retention.compaction) == (3, None)
    assert "cannot shrink" in cli.fails("topic", "configure", "t", "--partitions", 2)


def test_a_person_is_asked_before_a_delete(cli, log):
    log.create_topic("t")
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"n\n")
    assert cli.start("topic", "delete", "t", stdin=terminal, stderr=terminal).wait() == 1
    os.close(keyboard)
    os.close(terminal)
    assert log.describe_topic("t")


def test_a_groups_life(cli, log):
    log.append_many("t", ["a", "b", "c"])
    log.reset_group("g", "t", to=1)
    assert cli("group", "list").splitlines()[1].split()[::4] == [b"g", b"2"]
    cli("group", "reset", "g", "--to", "latest")
    (offset,) = json.loads(cli("group", "describe", "g", "--json"))["offsets"]
    assert (offset["topic"], offset["offset"]) == ("t", 3)
    cli("group", "delete", "g")
    assert "'g'" in cli.fails("group", "describe", "g")


def test_shards_and_status(cli, server):
    added = json.loads(cli("shard", "add", "--json"))["id"]
    cli("shard", "finalize", added)
    *_, shard = json.loads(cli("shard", "list", "--json"))
    assert shard.items() >= {"id": added, "state": "finalized", "primary": server.address}.items()
    assert shard["backups"] == []
    assert b"accepted" in cli("status")


def test_a_clients_names_reach_the_terminal_as_text(cli, log):
    log.create_topic("t")
    log.reset_group(name := "é\x1b[2J\nforged", "t", to=0)
    for shown in (cli("group", "list"), cli("group", "describe", name)):
        assert "é\\x1b[2J\\nforged" in shown.decode()


def test_an_unreachable_server(shell):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        out, err = shell.run("status", "--server", address, "--json", status=1)
    assert json.loads(out)["writable"] is False
    assert f"cannot reach Plait at {address}" in err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["raed"], "raed"),
        (["append", "[/bold]"], "'[/bold]' is not a topic name"),
        (["read", "--from", "2026-03-01"], "no time zone"),
    ],
)
def test_misuse(cli, arguments, words):
    assert words in cli.fails(*arguments, status=2)


def test_verify(shell, server, log):
    for value in ("precious", "later"):
        log.append("t", value)
    assert "another" in shell.fails("verify", server.data)
    server.stop()
    assert b"intact: 2 records" in shell("verify", server.data)
    (path,) = (path for path in server.data.iterdir() if b"precious" in path.read_bytes())
    path.write_bytes(path.read_bytes().replace(b"precious", b"specious"))
    assert json.loads(shell("verify", server.data, "--json", status=1))["damage"]
    assert "no such file" in shell.fails("verify", "missing")
    assert not (shell.folder / "missing").exists()
