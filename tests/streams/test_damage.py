"""A job that meets a record which it did not write stops, and says where that is."""

import polars as pl
import pytest
from msgspec import msgpack
from msgspec.structs import replace

from plait.jobs.stored import FORMAT
from plait.streams import Job, JobFailed, admin, rows
from plait.streams.board import new_id
from plait.streams.shuffle import Message
from tests.streams.running import append, await_job
from tests.streams.test_running import working

ROWS = rows.encode(pl.DataFrame({"a": [1, 2]}))


@pytest.fixture
def job(plait_log):
    def keep(row, state):
        state.value = row["user"]

    job = Job("j", key_groups=1)
    job.source("in", schema={"user": pl.String}).key_by("user").process(keep).sink("out")
    append(plait_log, "in", [{"user": "u"}])
    return job


@pytest.mark.parametrize(
    "stray",
    [
        b"hello",
        msgpack.encode(Message(FORMAT, None, {"9/9": (0, 0)})),
        msgpack.encode(Message(FORMAT, 1, {}, 2, 0, memoryview(ROWS))),
        msgpack.encode(Message(FORMAT, 0, {}, 2, 0, memoryview(ROWS[1:]))),
    ],
    ids=["text", "sender", "group", "rows"],
)
def test_a_stray_record_between_stages(plait_log, job, stray):
    position = plait_log.append(admin.register(job, plait_log, until_end=False).inbox(1), stray)
    with pytest.raises(JobFailed, match=f"position {position} of topic 'job.j.stage-1'"):
        job.run(plait_log.address, until_end=True)


@pytest.mark.parametrize("block", [ROWS, ROWS[1:]], ids=["another", "damaged"])
def test_a_checkpoint_that_names_a_wrong_block(plait_log, job, block):
    board = admin.register(job, plait_log, until_end=False)
    with working(job, plait_log):
        await_job(plait_log, "j", lambda _: board.refresh().commits[1, 0].checkpoint.runs)
    old, position = board.refresh().commits[1, 0], plait_log.append(board.state_topic, block)
    [[(_, outline)]] = old.checkpoint.runs
    checkpoint = replace(old.checkpoint, runs=[[(int(position), outline)]])
    assert board.commit([(old, replace(old, id=new_id(), checkpoint=checkpoint))], lambda _: None)
    with pytest.raises(JobFailed, match=f"position {position} of topic 'job.j.state'"):
        job.run(plait_log.address, until_end=True)
