"""Opens a data directory: replays the newest journal segment from the checkpoint that begins it."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass

from plait.errors import Corrupt
from plait.log.append import Append
from plait.log.ledger import Ledger, Snapshot
from plait.log.scribe import decode_trailer
from plait.log.state import State
from plait.runtime.seams import Disk, Runtime
from plait.storage.blocks import BLOCK_HEADER_BYTES, TEMPORARY_SUFFIX, Block, BlockFile, DamagedHeader, Kind
from plait.storage.index import OpenIndex
from plait.storage.journal import MARK_NAME, DamagedJournal, Journal, Mark, create_segment, recover_blocks
from plait.storage.limits import Limits
from plait.storage.runs import check_run
from plait.storage.segments import Segment, survey
from plait.wire.batch import batches_in


@dataclass(frozen=True)
class Replayed:
    ledger: Ledger
    index: OpenIndex
    steps: int
    end: int  # of the last good block


def recover(disk: Disk, runtime: Runtime, limits: Limits) -> tuple[list[Segment], Replayed, Journal]:
    """Blocks. Raises Corrupt, having changed nothing, if acknowledged data is missing from the journal."""
    segments, leftovers = survey(disk.names())
    mark = Mark.read(disk)
    if not segments:
        if MARK_NAME in disk.names() or any(not name.endswith(TEMPORARY_SUFFIX) for name in leftovers):
            raise Corrupt(f"the journal is missing, though the file {MARK_NAME!r} or an index shows one")
        segments, random = [Segment(0, 0, 0)], runtime.random
        state = State(new_log_id(runtime), owner=random.getrandbits(63))
        create_segment(disk, segments[0], random.getrandbits(64), [((), state.checkpoint())], limits)
    replayed = replay_open_segment(disk, segments[-1], mark)
    journal = Journal.resume(disk, segments[-1], replayed.end, mark, limits)
    for name in survey(disk.names())[1]:
        disk.remove(name)
    return segments, replayed, journal


def replay_open_segment(disk: Disk, segment: Segment, mark: Mark | None) -> Replayed:
    try:
        file = BlockFile.open(disk, segment.name, Kind.JOURNAL)
    except DamagedHeader as damage:
        raise DamagedJournal(str(damage)) from None
    with closing(file):
        return replay(segment, recover_blocks(file, segment, mark))


def reindex(disk: Disk, segment: Segment, end_position: int) -> tuple[bytes, bytes]:
    """Check a whole closed segment, and build its index from it."""
    if segment.kind is Kind.RUN:
        return check_run(disk, segment)[0]
    with closing(BlockFile.open(disk, segment.name, Kind.JOURNAL)) as file:
        replayed = replay(segment, file.blocks())
    if replayed.ledger.state.head.tail != end_position:
        raise Corrupt(f"{segment.name} is damaged or cut short at byte {replayed.end}")
    return replayed.index.encode(replayed.end, replayed.ledger.carried())


def unpack_batches(data: memoryview, labels: list[tuple[int, int]], location: int = 0) -> Iterator[Append]:
    """Stamped batches that lie end to end, each with its shard and partition key."""
    batches = batches_in(data)
    for shard, key in labels:
        if not (found := next(batches, None)):
            raise Corrupt(f"{len(data)} bytes hold fewer than their {len(labels)} batches")
        header, batch = found
        yield Append(key, header, batch, header.base_offset, shard, header.leader_epoch, location=location)
        location += len(batch)


def new_log_id(runtime: Runtime) -> str:
    return f"{runtime.random.getrandbits(88):022x}"


def replay(segment: Segment, blocks: Iterator[Block]) -> Replayed:
    block = next(blocks, None)
    if block is None:
        raise Corrupt(f"{segment.name} has a damaged checkpoint")
    ledger, index = Ledger(State.restore(block.trailer)), OpenIndex()
    if (start := ledger.state.head.tail) != segment.start:
        raise Corrupt(f"{segment.name} has been renamed: it begins at position {start}")
    steps, end = 0, block.end
    for block in blocks:
        trailer = decode_trailer(block.trailer)
        for append in unpack_batches(block.body, trailer.labels, block.at + BLOCK_HEADER_BYTES):
            ledger.stage(append, index)
        for step in trailer.steps:
            if isinstance(step, Snapshot):
                ledger.adopt(step, index)
            else:
                ledger.apply(step, index)
        steps, end = steps + len(trailer.steps), block.end
    return Replayed(ledger, index, steps, end)
