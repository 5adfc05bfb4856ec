"""The decisions, which need no server: standby modes, placement, and state against a naive twin."""

import random
from collections import Counter

import polars as pl
import pytest
from msgspec.structs import replace

from plait.jobs.modes import MODES
from plait.jobs.stored import Commit, Cursor, JobRecord, Measures, Place, WorkerRecord
from plait.streams import state
from plait.streams.controller import DOWN_AFTER_SECONDS, UP_AFTER_SECONDS, Controller, Debt, predict
from plait.streams.measures import Meters
from plait.streams.pacing import FIRST_EPOCH_ROWS, MAX_EPOCH_ROWS, Pace
from plait.streams.placement import place
from plait.streams.rows import DUE, KEY, keyed

MEASURES = Measures(1.0, 0.01, 100e6, 50e6, 1e-6, 100e6, epoch_rows=[1 << 22])
JOB = JobRecord(1, "i", [], [], 8, [1], recover_within=2.0)


def predictions(state_mb=0, replay_mb=0, rate=0):
    return predict(MEASURES, 0.5, Debt(state_mb * 1e6, replay_mb * 1e6, replay_mb * 1e6), rate)


@pytest.mark.parametrize(
    ("situation", "mode"),
    [
        ({}, "passive"),
        ({"state_mb": 100}, "deployed"),
        ({"rate": 500_000}, "deployed"),
        ({"state_mb": 1000}, "cold_passive"),
        ({"replay_mb": 60}, "hot_passive"),
        ({"replay_mb": 600}, "active_standby"),
        ({"rate": 2_000_000}, "active_replication"),
    ],
)
def test_it_takes_the_cheapest_mode_that_fits(situation, mode):
    assert Controller().decide(JOB, None, predictions(**situation), 0).mode == mode


def test_a_prediction_counts_each_phase_of_a_takeover():
    measures = Measures(1.0, 0.1, 100e6, 10e6, 1e-5, 20e6, 0.02, 0.6, epoch_rows=[1 << 18, 1 << 18])
    debt = Debt(state=50e6, unread=2e6, replay=8e6)
    noticed = 0.5 + 0.1 + 2 * 0.02 + 0.05
    outages = [noticed + 2.4, noticed + 1.4, noticed + 0.9, noticed + 0.8, noticed, 0.6]
    assert list(predict(measures, 0.5, debt, 0).values()) == pytest.approx([s + 0.3 for s in outages])
    # At half of its speed, it needs as long again. Epochs of 64 rows must first grow twice.
    assert predict(measures, 0.5, debt, 50_000)["active_standby"] == pytest.approx(2 * (noticed + 0.3))
    timid = replace(measures, epoch_rows=[1 << 18, 64])
    assert predict(timid, 0.5, debt, 50_000)["active_standby"] == pytest.approx(2 * (noticed + 0.5))


def test_other_topics_records_do_not_make_the_job_seem_quick():
    meters = Meters(0, 1)
    for frontier, records in ((0, 0), (90_000, 1), (91_000, 11), (92_000, 21)):
        meters.follow_sources(
            [Commit((0, 0), 0, 0, "", Cursor(frontier=frontier, offsets={"in/0": records}))]
        )
    assert meters.records_in(5000) == pytest.approx(50)


@pytest.mark.parametrize("first", [FIRST_EPOCH_ROWS, MAX_EPOCH_ROWS])
@pytest.mark.parametrize(
    ("fixed", "engine", "user", "fewest", "most"),
    [
        (0.005, 1e-6, 0, MAX_EPOCH_ROWS, MAX_EPOCH_ROWS),
        (0.005, 1e-6, 0.01, 30, 80),
        (0.005, 15e-6, 0, 20_000, 60_000),
        (2.0, 5e-6, 0, MAX_EPOCH_ROWS, MAX_EPOCH_ROWS),  # smaller epochs would never catch up
    ],
)
def test_epochs_shrink_for_the_cost_of_their_rows_but_not_for_a_fixed_one(
    first, fixed, engine, user, fewest, most
):
    pace, sizes = Pace(first), []
    for _ in range(20):
        sizes.append(rows := pace.max_rows)
        pace.learn(fixed + (engine + user) * rows, user * rows, 0.005)
    assert fewest <= min(sizes[10:]) <= max(sizes[10:]) <= most


def test_it_says_when_no_mode_fits():
    mode, reason = Controller().decide(JOB, None, dict.fromkeys(MODES, 3.0), 0)
    assert mode == "active_replication" and "no mode recovers within 2 s" in reason


def test_it_moves_up_soon_and_down_late_and_does_not_flap():
    controller, mode, switches = Controller(), "deployed", []
    for tick in range(400):  # for 100 s, the state swings about the limit every 5 s; then it stays small
        now = tick / 2
        size = 200 if now < 100 and now % 10 >= 5 else 50
        if (new := controller.decide(JOB, mode, predictions(size), now).mode) != mode:
            switches.append((now, mode := new))
    assert switches == [(5 + UP_AFTER_SECONDS, "cold_passive"), (100 + DOWN_AFTER_SECONDS, "deployed")]


def workers(*names, slots=9, ready=range(8)):
    return {
        n: WorkerRecord(n, "l", rank, slots, "h", 0, list(ready), MEASURES) for rank, n in enumerate(names)
    }


def test_groups_move_only_when_they_must_and_once_their_successor_is_ready():
    alone = place([Place()] * 8, workers("a"), 2, standbys=True)
    warming = place(alone, workers("a", "b", ready=[]), 2, standbys=True)
    assert {p.primary for p in place(warming, workers("a", "b", ready=[]), 2, standbys=True)} == {"a"}
    shared = place(warming, workers("a", "b"), 2, standbys=True)
    assert Counter((p.primary, p.standby) for p in shared) == {("a", "b"): 4, ("b", "a"): 4}
    assert shared[0].primary != shared[1].primary
    assert place(shared, workers("a", "b"), 2, standbys=True) == shared
    assert {p.primary for p in place(shared, workers("b"), 2, standbys=True)} == {"b"}


def test_a_spare_stands_by_and_takes_over():
    before = place([Place()] * 8, workers("a", "b", slots=1), 1, standbys=True)
    assert set(before) == {Place("a", "b")}
    assert set(place(before, workers("b", "c", slots=1), 1, standbys=True)) == {Place("b", "c")}


@pytest.mark.parametrize("source_tasks", [1, 3, 8])
@pytest.mark.parametrize("count", [2, 3, 5, 12])
def test_placement_settles_evenly(count, source_tasks):
    places = [Place()] * 8
    for joined in [*range(1, count + 1), count, count, count]:
        before, places = (
            places,
            place(places, workers(*"abcdefghijkl"[:joined], slots=12), source_tasks, standbys=False),
        )
    assert places == before
    assert max(Counter(p.primary for p in places).values()) == -(-8 // count)


def test_state_on_disk_agrees_with_a_dict(monkeypatch):
    monkeypatch.setattr(state, "BLOCK_BYTES", 2500)
    monkeypatch.setattr(state, "MERGED_AT_ONCE_BYTES", 8000)
    rng, model = random.Random(1), {}
    table = state.Table(state.Store(10_000), replaces=True, watermark=0)

    def as_dict(frame):
        return {} if frame is None else dict(frame.select(KEY, DUE).iter_rows())

    for now in range(1, 40):
        new = {str(rng.randrange(300)): now + rng.randrange(-2, 25) for _ in range(rng.randrange(1, 60))}
        frame = keyed(pl.DataFrame({"k": list(new), DUE: list(new.values())}), ["k"])
        assert as_dict(table.find(frame)) == {key: model[key] for key in new if key in model}
        table, model = table.add(frame), model | new
        assert as_dict(table.due(now)) == {key: due for key, due in model.items() if due == now}
        table, model = table.advance(now), {key: due for key, due in model.items() if due > now}
        assert sum(block.outline.bytes for block in table.blocks if block.in_memory is not None) <= 10_000
    assert any(block.on_disk for block in table.blocks) and len(table.runs) < 10
    assert table.reach(1000, max_rows=1) < 45 and not table.advance(1000).advance(1000).due(2000)
