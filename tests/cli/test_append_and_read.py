import json
import signal

import plait
from plait.cli.append import _account


def values(log, topic):
    return [record.value for record in log.read(topic)]


def test_a_file_comes_back_exactly(cli):
    data = b"one\n\n  [bold]two \n\xff\x00\n" + b"".join(b"%d\n" % n for n in range(500_000))
    (cli.folder / "f").write_bytes(data)
    report = json.loads(cli("append", "t", "f", "-", "--json", input=b"\xef\xbb\xbflast\r\n"))
    assert report == {"topic": "t", "records": 500_005, "first_position": 0, "last_position": 500_004}
    assert cli("read", "t") == data + b"last\n"
    reader = cli.start("read", "t")
    assert reader.stdout.readline() == b"one\n"
    reader.stdout.close()
    assert (reader.wait(), reader.stderr.read()) == (0, b"")


def test_a_bad_file_appends_nothing_and_a_bad_pipe_can_be_resumed(cli, log):
    good, bad = b'{"id":1}\n{"id":2}\n', b'{"id":1}\n{"id":\n'
    (cli.folder / "good").write_bytes(good)
    (cli.folder / "[bad]").write_bytes(bad)
    message = cli.fails("append", "t", "good", "[bad]", "--key", "id")
    assert "[bad], line 2" in message and "0 records were appended" in message
    assert "missing: no such file" in cli.fails("append", "t", "good", "missing")
    assert log.tail() == 0
    message = cli.fails("append", "t", "--key", "id", input=bad)
    assert "standard input, line 2" in message and "1 record was appended, so go on with --skip 1" in message
    with (cli.folder / "good").open() as redirected:
        cli("append", "t", "--key", "id", "--skip", 1, stdin=redirected)
    assert [(r.key, r.value) for r in log.read("t")] == [(b"1", b'{"id":1}'), (b"2", b'{"id":2}')]


def test_a_partial_append_is_counted_exactly():
    error = plait.PartlyAppended("partly", [7, 8, None, 9])
    error.__cause__ = plait.Unavailable("the disk is full")
    assert _account(error, 10, 5).startswith("the disk is full; 13 records were appended, 1 of them after")
    assert "--skip 17" in _account(error, 10, 5)


def test_csv_into_a_partition(cli, log):
    log.create_topic("t", 3)
    cli("append", "t", "--csv", "--key", "id", "--partition", 2, input=b'id;note\n07;"a\nb"\n')
    (record,) = log.read("t")
    assert (record.partition, record.key, record.value) == (2, b"07", b'{"id":"07","note":"a\\nb"}')
    assert "partitions 0 to 2" in cli.fails("append", "t", "--partition", 3, input=b"x\n")


def test_empty_input_makes_an_empty_topic(cli, log):
    cli("append", "t")
    assert values(log, "t") == []


def test_slow_pipes_are_served_line_by_line_and_end_quietly(cli):
    writer = cli.start("append", "t")
    readers = [cli.start("read", "t", "--follow") for _ in range(2)]
    for line in (b"one\n", b"two\n"):
        writer.stdin.write(line)
        writer.stdin.flush()
        assert [reader.stdout.readline() for reader in readers] == [line, line]
    readers[0].stdout.close()
    assert (readers[0].wait(), readers[0].stderr.read()) == (0, b"")
    for process in (writer, readers[1]):
        process.send_signal(signal.SIGINT)
        assert (process.wait(), process.stderr.read()) == (-signal.SIGINT, b"")


def test_json_is_lossless(cli, log):
    headers = [("a", "é"), ("b", b"\xfe"), ("b", None)]
    log.append("t", b"\xff", key="k", headers=headers, timestamp=5)
    log.append("u", None)
    first, second = map(json.loads, cli("read", "--json").splitlines())
    assert first == {
        "position": 0,
        "topic": "t",
        "partition": 0,
        "offset": 0,
        "key": "k",
        "value": {"base64": "/w=="},
        "headers": {"a": "é", "b": [{"base64": "/g=="}, None]},
        "timestamp": 5,
    }
    assert (second["topic"], second["key"], second["value"]) == ("u", None, None)
    assert cli("read", "u", "t") == b"\xff\n\n"


def test_reading_from_a_time_or_a_trimmed_position(cli, log):
    log.append("t", "old", timestamp=1000)
    log.append("t", "new")
    assert cli("read", "t", "--from", "1970-01-02T00:00Z") == b"new\n"
    assert json.loads(cli("topic", "trim", "t", "--before", "7d", "--json"))["removed"] == 1
    assert "--skip-removed" in cli.fails("read", "t", "--from", 0)
    assert cli("read", "t", "--from", 0, "--skip-removed") == b"new\n"
