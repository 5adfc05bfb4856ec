"""What a job keeps in the log. Whoever may run a job can write there, and the dashboard reads every job's."""

import polars as pl
import pytest
from msgspec import json, msgpack

import plait
from plait.client.objects.values import Codec
from plait.jobs import stored as s
from plait.jobs.summary import summarize
from plait.streams import rows, shuffle
from tests.fuzz.mutations import damaged, refused_only_by, rounds, spoilt

CURSOR = s.Cursor(5, 5, 1000, 5, {"0/0": (5, 1000)}, {"t/0": 5}, {"t/0": 1000})
CHECKPOINT = s.Checkpoint(1, CURSOR, 10, 1, [[(7, s.Outline(1, 10, 0, 9, 1, 2))]])
BOARD = {
    s.JOB: s.JobRecord(s.FORMAT, "instance", ["source"], ["t"], 1, [1, 1], recover_within=2.0),
    s.PLAN: s.Plan([s.Place("w")], predictions={"passive": 1.0}),
    "chain/0/0": s.Commit((0, 0), 1, 1, "w", CURSOR, counts={"read": 5}),
    "chain/1/0": s.Commit((1, 0), 2, 1, "w", CURSOR, CHECKPOINT, 20),
    "worker/w": s.WorkerRecord("w", "launcher", 0, 1, "host", 1, [0], s.Measures()),
}


def test_a_spoilt_board_is_summarized_or_refused(rng, outcomes):
    codec, good = Codec(s.Entry), {key: msgpack.encode(entry) for key, entry in BOARD.items()}
    for _ in range(rounds(2000)):
        key, other = rng.sample(sorted(good), 2)
        packed = good | {key: good[other] if rng.random() < 0.1 else spoilt(good[key], rng)}
        with refused_only_by(plait.Invalid, (key, packed[key]), outcomes):
            view = s.View.of("name", {key: codec.decode(data) for key, data in packed.items()})
            assert json.decode(json.encode(summarize("name", view, [])))["name"] == "name"


def some_rows(count):
    number = pl.int_range(count, dtype=pl.Int64)
    frame = pl.select(number.alias(rows.POSITION), text="word " * 3 + number.cast(pl.String))
    return rows.keyed(frame.with_columns(nested=pl.struct(pl.concat_list("text"))), ["text"])


@pytest.mark.parametrize("count", [3, rows.ROWS_AT_ONCE + 1], ids=["plain", "compressed"])
def test_a_spoilt_parcel_gives_its_own_rows_or_says_where_it_is(count, rng, outcomes):
    [(_, good, frame)] = shuffle.parcels([some_rows(count)], 1, None)
    for _ in range(rounds(1500)):
        with refused_only_by((plait.Corrupt, plait.Invalid), value := spoilt(good, rng), outcomes):
            try:
                assert shuffle.Parcel("inbox", 7, shuffle.decode(value, "inbox", 7)).frame.equals(frame)
            except plait.Error as error:
                assert "position 7 of topic 'inbox'" in str(error)
                raise


def test_a_damaged_block_is_refused_before_polars_reads_it(rng, outcomes):
    good = rows.encode(frame := some_rows(3))
    for _ in range(rounds(5000)):
        with refused_only_by(plait.Corrupt, data := damaged(good, rng), outcomes):
            assert rows.decode(data).equals(frame)


def test_rows_are_read_with_or_without_their_crc():
    frame = some_rows(3)
    assert rows.decode(frame.write_ipc_stream(None).getvalue()).equals(frame)
    assert pl.read_ipc_stream(rows.encode(frame)).equals(frame)
