"""`plait export`, and frames in Python. The tests share a server, each with topics of its own."""

import asyncio
import json
import os
import signal
from datetime import UTC, datetime

import polars as pl
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import plait
from plait.cli.exporting import parquet, survey
from plait.cli.exporting.target import whole_file
from tests.servers import Server, wait_until

AWKWARD = [
    b'{"id": 1, "price": 2, "mixed": 1, "big": 9007199254740993, "_key": "mine", "nothing": null}',
    None,
    b"\xff\xfe",
    b"[1, 2]",
    b"",
    b"{}",
    b'{"id": 2,\n "price": 2.5, "mixed": "one", "big": 0.5, "deep": {"a":\n[1]}}',
    b'{"a\\"b": 1}',
    b'{"deep": "\xff"}',
    b'{"late": true, "huge": 123456789012345678901234567890}',
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("export")) as running:
        with plait.connect(running.address) as log:
            log.append_many("awkward", AWKWARD)
        yield running


def names(folder):
    return [path.name for path in folder.iterdir()]


def test_parquet_has_every_part_of_every_record(cli, log):
    log.create_topic("raw", partitions=3)
    log.append_many("raw", [b"%04d" % n for n in range(300)], partition=2)  # a uniform batch
    log.append("raw", None, key=b"\xff", headers=[("a", b"1"), ("a", None)], timestamp=5)
    log.append_many("raw-too", [b"\0" * n for n in range(50)], keys=[b"k"] * 50)
    first = next(log.read("raw")).position + 7
    report = json.loads(cli("export", "raw", "raw-too", "--from", first, "-o", "out.parquet", "--json"))
    assert report == {"file": "out.parquet", "records": 344, "misfits": 0, "end": log.tail()}
    frame = pl.read_parquet(cli.folder / "out.parquet").with_columns(pl.col("timestamp").dt.epoch("ms"))
    assert frame.rows() == [
        (r.position, r.topic, r.partition, r.offset, r.timestamp, r.key, headers, r.value)
        for r in log.read("raw", "raw-too", start=first)
        for headers in [[{"name": name, "value": value} for name, value in r.header_pairs]]
    ]
    assert names(cli.folder) == ["out.parquet"]


def test_decoded_parquet_loses_no_record_and_no_field(cli):
    _, said = cli.run("export", "awkward", "--decode", "-o", "out.parquet")
    assert "5 values could not be decoded" in said
    frame = pl.read_parquet(cli.folder / "out.parquet")
    filled = [{k: v for k, v in row.items() if v is not None} for row in frame.drop("^_[^kmt].*$").to_dicts()]
    assert [{k: v for k, v in row.items() if k not in ("_topic", "_timestamp") and v} for row in filled] == [
        {"id": 1, "price": 2.0, "mixed": "1", "big": "9007199254740993", "_key_": "mine"},
        {"_tombstone": True},
        {"_misfit": b"\xff\xfe"},
        {"_misfit": b"[1, 2]"},
        {},
        {},
        {"id": 2, "price": 2.5, "mixed": '"one"', "big": "0.5", "deep": '{"a":\n[1]}'},
        {"_misfit": b'{"a\\"b": 1}'},
        {"_misfit": b'{"deep": "\xff"}'},
        {"late": True, "huge": "123456789012345678901234567890"},
    ]
    assert frame["_misfit"][4:6].to_list() == [b"", None]
    assert (frame.schema["id"], frame.schema["price"]) == (pl.Int64, pl.Float64)


def test_a_fields_name_means_nothing_to_polars(cli, log):
    fields = {"": 1, "column_0": 2, "^a$": 3, "^.*$": 4, "*": 5, "^at$": "2026-03-01T12:00:00Z"}
    log.append_many("names", [json.dumps(fields), None])
    cli.run("export", "names", "--decode", "-o", "out.parquet")
    row = pq.read_table(cli.folder / "out.parquet").to_pylist()[0]
    assert {name: row[name] for name in fields} == fields
    row = log.read_frame("names", schema={"": pl.Int8, "^at$": pl.Datetime("ms", "UTC")}).row(0, named=True)
    assert (row[""], row["^at$"]) == (1, datetime(2026, 3, 1, 12, tzinfo=UTC))


def test_json_lines_are_those_of_read_or_else_flat(cli):
    assert cli("export", "awkward") == cli("read", "awkward", "--json")
    out, said = cli.run("export", "awkward", "--decode")
    rows = list(map(json.loads, out.splitlines()))
    assert "4 values" in said and [row["_offset"] for row in rows] == list(range(10))
    assert (rows[0]["_key_"], rows[0]["_key"], rows[0]["big"]) == ("mine", None, 9007199254740993)
    assert [row["_tombstone"] for row in rows] == [value is None for value in AWKWARD]
    assert [row.get("_misfit") for row in rows[1:6]] == [None, {"base64": "//4="}, "[1, 2]", "", None]
    assert (rows[6]["deep"], rows[7]['a"b']) == ({"a": [1]}, 1)


def test_ranges_meet_though_times_are_out_of_order(cli, log):
    positions = [log.append("timed", str(time), timestamp=time * 1000) for time in (1, 2, 5, 3, 6)]

    def values(*options):
        return "".join(json.loads(line)["value"] for line in cli("export", "timed", *options).splitlines())

    assert (values("--to", "1970-01-01T00:00:04Z"), values("--from", "1970-01-01T00:00:04Z")) == ("12", "536")
    assert values("--from", positions[1], "--to", positions[3]) == "25"
    cli("export", "timed", "--to", "0", "--decode", "-o", "none.parquet")
    assert pl.read_parquet(cli.folder / "none.parquet")["_position"].to_list() == []


def test_a_failure_leaves_the_old_file_and_no_other(cli, log):
    (old := cli.folder / "out.jsonl").write_text("precious")
    old.chmod(0o600)
    log.trim("trimmed", before=log.append_many("trimmed", ["a", "b"])[1])
    assert "out.jsonl exists; --force" in cli.fails("export", "trimmed", "-o", old.name)
    assert "--skip-removed" in cli.fails("export", "trimmed", "-o", old, "--force", "--from", 0)
    assert "missing" in cli.fails("export", "missing", "-o", "new.parquet")
    assert "no/out.jsonl: no such file" in cli.fails("export", "-o", "no/out.jsonl")
    assert "--format" in cli.fails("export", "-o", "out.csv", status=2)
    assert names(cli.folder) == [old.name] and old.read_text() == "precious"
    cli("export", "trimmed", "-o", old, "--force")
    assert json.loads(old.read_text())["value"] == "b" and old.stat().st_mode & 0o777 == 0o600


def test_a_terminated_export_leaves_nothing(cli, log):
    from confluent_kafka import Producer

    producer = Producer({"bootstrap.servers": log.address, "transactional.id": "stuck"})
    log.create_topic("undecided")
    producer.init_transactions()
    producer.begin_transaction()
    producer.produce("undecided", b"x")
    producer.flush()
    export = cli.start("export", "undecided", "-o", "out.jsonl")  # which waits for the transaction
    assert wait_until(lambda: names(cli.folder))[0].endswith(".partial")
    export.send_signal(signal.SIGTERM)
    assert export.wait(30) == 143 and names(cli.folder) == []
    producer.abort_transaction()


def test_a_file_made_meanwhile_is_not_replaced(tmp_path):
    with pytest.raises(plait.Conflict), whole_file(tmp_path / "out", replace=False):
        (tmp_path / "out").write_text("theirs")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["theirs"]
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(plait.Invalid, match="regular"), whole_file(tmp_path / "pipe", replace=True):
        pass


def test_row_groups_are_bounded_by_bytes(log, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "ROW_GROUP_BYTES", 1 << 20)
    for _ in range(6):
        log.append("large", bytes(600_000))
    with (tmp_path / "out").open("wb") as file:
        parquet.write(log.read_batches("large"), file, None)
    assert pq.read_metadata(tmp_path / "out").num_row_groups == 3


SCALARS = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
)


@given(
    st.lists(st.dictionaries(st.sampled_from(["a", "", "*", "é"]), SCALARS | st.lists(SCALARS)), min_size=1)
)
def test_surveyed_columns_give_back_every_value(objects):
    values = [json.dumps(fields).encode() for fields in objects]
    found = survey.Survey()
    found.see(values)
    columns, misfits = found.decoder().decode(values)
    assert not misfits and {column.name for column in columns} == set().union(*objects)
    for column in columns:
        expected = [fields.get(column.name) for fields in objects]
        assert column.to_list() in (expected, [None if v is None else json.dumps(v) for v in expected])


def test_fields_past_the_limit_make_misfits(monkeypatch):
    monkeypatch.setattr(survey, "MAX_COLUMNS", 2)
    values = [b'{"a": 1}', b'{"b": 1}', b'{"a": 1, "c": 1}']
    found = survey.Survey()
    found.see(values)
    assert list(found.decoder().decode(values).misfits) == [2]


def test_frames_are_the_same_blocking_and_awaited(log):
    async def awaited():
        async with plait.aconnect(log.address) as alog:
            return await alog.read_frame("events", schema=schema)

    log.append_many("events", ['{"n": 1, "at": "2026-03-01T12:00:00Z", "other": 0}', None, "{}"])
    schema = {"n": pl.Int8, "at": pl.Datetime("ms", "UTC")}
    frame = pl.concat(log.read_frames("events", schema=schema))
    assert frame.select("n", "at", "_offset", "_tombstone").rows() == [
        (1, datetime(2026, 3, 1, 12, tzinfo=UTC), 0, False),
        (None, None, 1, True),
        (None, None, 2, False),
    ]
    assert asyncio.run(awaited()).equals(frame)
    assert log.read_frame("events", schema=schema).equals(frame)
    assert log.read_frame("events", schema=schema, end=0).schema == frame.schema
    assert next(log.read_batches("events")).to_arrow(schema)["n"].to_pylist() == [1, None, None]


def test_a_value_that_does_not_fit_a_given_schema_is_refused_or_kept(log):
    positions = log.append_many("misfit", ['{"n": 1}', '{"n": 300}', '{"n": 3}'])
    with pytest.raises(plait.Invalid, match=rf"position {positions[1]} of topic misfit .* <= 127"):
        list(log.read_frames("misfit", schema={"n": pl.Int8}))
    [frame] = log.read_frames("misfit", schema={"n": pl.Int8}, keep_misfits=True)
    assert frame.select("n", "_misfit").rows() == [(1, None), (None, b'{"n": 300}'), (3, None)]
    for schema in (["n"], {"n": "int"}, {"n": pl.Duration}):
        with pytest.raises(plait.Invalid):
            log.read_frames("misfit", schema=schema)
