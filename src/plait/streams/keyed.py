"""A stage with state. It takes rows in the order of the records that they came from, whoever sent them."""

import random
import time
from collections import deque
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import cast

import polars as pl
from msgspec.structs import replace

from plait.jobs.modes import Duty
from plait.jobs.stored import BEGINNING, END, Checkpoint, Commit, Cursor
from plait.streams.board import now_ms
from plait.streams.checkpoints import Checkpoints
from plait.streams.graph import operate
from plait.streams.measures import FEWEST_MEASURED_BYTES
from plait.streams.operators import Operator
from plait.streams.rows import POSITION, Frame, in_order, integers
from plait.streams.shuffle import Parcel, ShuffledStage
from plait.streams.stages import Context, Epoch, Replica
from plait.streams.state import Table

# A key group's checkpoint is taken once a recovery would have to replay more than this.
MAX_REPLAY_BYTES = 8 << 20
MAX_REPLAY_MS = 60_000
PARCEL_BYTES = 4096  # what each counts for beyond its rows, since a replay pays for each
MAX_SAFEPOINTS = 64
MAX_RESULT_BYTES = 16 << 20  # past this, the remaining key groups wait for the next epoch
FEWEST_ROWS_READ = 1 << 18
BLOCKS_REHEARSED = 4


@dataclass
class _State:
    """A key group's, as it was after commit `number`."""

    table: Table
    number: int = -1
    cursor: Cursor = field(default_factory=Cursor)
    # Each becomes a safepoint once the watermark has spent all the state that there was then.
    candidates: deque[tuple[int, Checkpoint]] = field(default_factory=deque)


class KeyedStage(ShuffledStage):
    def __init__(self, number: int, context: Context, operator: Operator) -> None:
        super().__init__(number, context)
        self._operator = operator
        self._states: dict[int, _State] = {}
        self._checkpoints = Checkpoints(context)

    def follow(self, replica: Replica[Parcel]) -> bool:
        commit, checkpoint = replica.commit, replica.commit.checkpoint
        assert checkpoint
        if (state := self._states.get(replica.group)) is None:
            state = self._states[replica.group] = _State(self._operator.table(self.context.store))
        if state.number < checkpoint.number:
            state.table = self._checkpoints.load(checkpoint, state.table)
            state.number, state.cursor = checkpoint.number, checkpoint.cursor
        replica.hold_from(state.cursor.position)
        if replica.read_to < commit.cursor.seen:
            return False
        if replica.duty.processes and state.number < commit.number:
            # Its state is now the committer's: it has taken the same rows, and nothing else affects it.
            state.table = self._replayed(state.table, replica, state.cursor)
            state.number, state.cursor = commit.number, commit.cursor
            replica.hold_from(state.cursor.position)
        return state.number == commit.number

    def forget(self, replica: Replica[Parcel]) -> None:
        self._states.pop(replica.group, None)

    def rehearse(self) -> None:
        """Time each step of a takeover, for the key group with the most to replay.

        Another thread calls it. It changes nothing, since tables are immutable.
        """
        context, states = self.context, self._states.copy()
        commits = [commit for commit in context.board.view.of_stage(self.number) if commit.task[1] in states]
        saved = [block for c in commits if c.checkpoint for run in c.checkpoint.runs for block in run]
        large = [block for block in saved if block[1].bytes >= FEWEST_MEASURED_BYTES]
        for position, outline in random.sample(large, min(len(large), BLOCKS_REHEARSED)):
            self._checkpoints.fetch(position, outline)
        commit = max(commits, key=lambda commit: commit.replay_bytes, default=None)
        if not (commit and commit.checkpoint and commit.replay_bytes >= FEWEST_MEASURED_BYTES):
            return
        began, since = time.perf_counter(), commit.checkpoint.cursor
        replica = Replica[Parcel](commit, Duty())
        inbox = context.board.inbox(self.number)
        with closing(
            context.board.log.read_batches(inbox, start=since.position, end=commit.cursor.seen)
        ) as read:
            for batch in read:
                self.deal(batch, [replica])
        context.meters.reading.note(commit.replay_bytes, began)
        began = time.perf_counter()
        self._replayed(states[replica.group].table, replica, since)
        context.meters.replaying.note(commit.replay_bytes, began)

    def _replayed(self, table: Table, replica: Replica[Parcel], since: Cursor) -> Table:
        if frames := _between(replica.held, since, replica.commit.cursor):
            table = self._operator.absorb(table, self._operator.merged(frames))
        return table.advance(replica.commit.cursor.watermark)

    def may_starve(self, replicas: list[Replica[Parcel]]) -> bool:
        return True

    def wants_input(self, replicas: list[Replica[Parcel]], max_rows: int) -> bool:
        if any(replica.read_to < replica.commit.cursor.seen for replica in replicas):
            return True  # for a replay, which checkpoints bound
        return sum(replica.rows for replica in replicas) < max(max_rows, FEWEST_ROWS_READ)

    def step(self, epoch: Epoch, replicas: list[Replica[Parcel]], max_rows: int, *, caught_up: bool) -> None:
        made: list[Frame] = []
        done: list[tuple[Commit, Cursor, Table, int]] = []
        for replica in sorted(replicas, key=lambda replica: replica.commit.number):
            old, table = replica.commit.cursor, self._states[replica.group].table
            cursor = self._next(epoch, replica, max(max_rows // len(replicas), 1))
            frames = _between(replica.held, old, cursor)
            size = sum(int(frame.estimated_size()) for frame in frames)
            # The new rows may be due too, but there are no more of them than the limit allows.
            if (reach := table.reach(cursor.watermark, max_rows)) < cursor.watermark:
                cursor, epoch.full = replace(cursor, watermark=reach), True
            if not frames and (cursor.frontier, cursor.watermark) == (old.frontier, old.watermark):
                continue
            table, results = operate(
                self._operator, table, frames, cursor.watermark, cursor.frontier - 1, epoch.out
            )
            made += results
            done.append(
                (
                    replica.commit,
                    cursor,
                    table,
                    replica.commit.taken_bytes + size + PARCEL_BYTES * (len(frames) + 1),
                )
            )
            if sum(frame.estimated_size() for frame in made) > MAX_RESULT_BYTES:
                break
        if made:
            self.context.graph.flow({self.node: in_order(made)}, epoch.out)
        self._extend(epoch, done)

    def _next(self, epoch: Epoch, replica: Replica[Parcel], max_rows: int) -> Cursor:
        """As far as every sender has come."""
        old, held = replica.commit.cursor, replica.held
        frontier = min(promise[0] for promise in self.heard(old.heard, held, END).values())
        if replica.rows > max_rows:
            epoch.full = True
            if self._operator.ordered and replica.rows >= 2 * max_rows:  # a small rest is not worth an epoch
                everything = replace(old, seen=replica.read_to, frontier=frontier)
                positions = [frame[POSITION] for frame in _between(held, old, everything)]
                if sum(map(len, positions)) > max_rows:
                    frontier = cast(int, pl.concat(positions).bottom_k(max_rows).max()) + 1
        frontier = max(frontier, old.frontier)
        heard = self.heard(old.heard, held, frontier)
        unfinished = (
            parcel.position
            for parcel in held
            if parcel.message.last >= frontier
            or any(p[0] > frontier for p in parcel.message.progress.values())
        )
        watermark = min(promise[1] for promise in heard.values())
        return Cursor(next(unfinished, replica.read_to), frontier, watermark, replica.read_to, heard)

    def _extend(self, epoch: Epoch, done: list[tuple[Commit, Cursor, Table, int]]) -> None:
        """Each commit names the last checkpoint, a later safepoint, or a new checkpoint."""
        now = now_ms()
        chosen: list[Checkpoint] = []
        to_save: dict[int, tuple[Table, Checkpoint]] = {}
        for old, cursor, table, taken in done:
            assert old.checkpoint
            here = Checkpoint(old.number + 1, cursor, taken, now)
            last = self._safepoint(self._states[old.task[1]], table, here, old.checkpoint)
            if last is not here and self._needs_saving(last, here):
                to_save[len(chosen)], last = (table, old.checkpoint), here
            chosen.append(last)
        for index, runs in zip(to_save, self._checkpoints.save(list(to_save.values())), strict=True):
            chosen[index] = replace(chosen[index], runs=runs)
        for (old, cursor, table, taken), checkpoint in zip(done, chosen, strict=True):
            new = epoch.extend(old, cursor, checkpoint=checkpoint, taken_bytes=taken)
            epoch.on_commit.append(partial(self._adopt, new, table))

    def _safepoint(self, state: _State, table: Table, here: Checkpoint, last: Checkpoint) -> Checkpoint:
        if not table.runs:
            return here
        while state.candidates and state.candidates[0][0] <= table.watermark:
            last = max(last, state.candidates.popleft()[1], key=lambda checkpoint: checkpoint.number)
        return last

    def _needs_saving(self, last: Checkpoint, here: Checkpoint) -> bool:
        plan = self.context.board.view.plan
        return (
            not self._operator.replayable
            or here.taken_bytes - last.taken_bytes > MAX_REPLAY_BYTES
            or here.time_ms - last.time_ms > MAX_REPLAY_MS
            or min(last.positions, default=END) < (plan.stale_below if plan else 0)
        )

    def _adopt(self, commit: Commit, table: Table) -> None:
        state = self._states[commit.task[1]]
        state.table, state.number, state.cursor = table, commit.number, commit.cursor
        if self._operator.replayable and not self._operator.replaces:
            spent_at = max((block.outline.last_due for block in table.blocks), default=BEGINNING)
            if state.candidates and state.candidates[-1][0] == spent_at:
                state.candidates.pop()
            if len(state.candidates) < MAX_SAFEPOINTS:
                here = Checkpoint(commit.number, commit.cursor, commit.taken_bytes, now_ms())
                state.candidates.append((spent_at, here))


def _between(parcels: list[Parcel], old: Cursor, new: Cursor) -> list[Frame]:
    """The rows that a task takes on its way from one cursor to another."""
    frames = []
    for parcel in parcels:
        first = old.frontier if parcel.position < old.seen else BEGINNING
        if parcel.rows and parcel.position < new.seen and parcel.message.last >= first:
            frame = parcel.frame
            if first > BEGINNING or parcel.message.last >= new.frontier:
                start, stop = frame[POSITION].search_sorted(integers("", [first, new.frontier]), side="left")
                frame = frame.slice(start, stop - start)
            if len(frame):
                frames.append(frame)
    return frames
