"""Keeps state where any worker can load it: each block is a record of the job's state topic."""

import time

from plait import Corrupt
from plait.jobs.stored import Checkpoint, Outline
from plait.streams import rows
from plait.streams.stages import Context
from plait.streams.state import Block, Table

BLOCKS_SENT_AT_ONCE = 8

Runs = list[list[tuple[int, Outline]]]


class Checkpoints:
    def __init__(self, context: Context) -> None:
        self._context = context

    def save(self, tables: list[tuple[Table, Checkpoint]]) -> list[Runs]:
        """Store the blocks that each table's last checkpoint lacks. Nothing else keeps a block in the log."""
        board = self._context.board
        stale_below = board.view.plan.stale_below if board.view.plan else 0
        new: list[Block] = []
        for table, last in tables:
            kept = {position for position in last.positions if position >= stale_below}
            new += [block for block in table.blocks if block.stored not in kept]
        for at in range(0, len(new), BLOCKS_SENT_AT_ONCE):
            some = new[at : at + BLOCKS_SENT_AT_ONCE]
            positions = board.log.append_many(board.state_topic, [rows.encode(block.frame) for block in some])
            for block, position in zip(some, positions, strict=True):
                block.stored = position
        return [[[(b.stored or 0, b.outline) for b in run] for run in table.runs] for table, _ in tables]

    def load(self, checkpoint: Checkpoint, table: Table) -> Table:
        """Only the blocks that `table` lacks are fetched."""
        have = {block.stored: block for block in table.blocks}
        runs = tuple(
            tuple(have.get(position) or self.fetch(position, outline) for position, outline in run)
            for run in checkpoint.runs
        )
        return Table(table.store, table.replaces, table.combine, runs, checkpoint.cursor.watermark)

    def fetch(self, position: int, outline: Outline) -> Block:
        context = self._context
        began, record = time.perf_counter(), context.board.log.record_at(position)
        what = f"the block at position {position} of topic {context.board.state_topic!r}"
        frame = rows.decode(record.value or b"", what)
        if record.topic != context.board.state_topic or len(frame) != outline.rows:
            raise Corrupt(f"{what} is not the one that its checkpoint describes")
        block = context.store.add(frame, outline.bytes)
        context.meters.loading.note(outline.bytes, began)
        block.stored = position
        return block
