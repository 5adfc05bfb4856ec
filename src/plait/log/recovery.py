"""Opens a data directory: replays the newest journal segment from the checkpoint that begins it."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from random import Random

from plait.errors import Corrupt
from plait.log.append import Append
from plait.log.ledger import Ledger
from plait.log.state import State
from plait.ordering.box import decode_trailer
from plait.runtime.seams import Disk
from plait.storage.blocks import BLOCK_HEADER_BYTES, TEMPORARY_SUFFIX, Block, BlockFile, Kind
from plait.storage.index import OpenIndex
from plait.storage.journal import MARK_NAME, Journal, Mark, create_segment, recover_blocks
from plait.storage.limits import Limits
from plait.storage.runs import index_run
from plait.storage.segments import Segment, survey
from plait.wire.batch import read_header


@dataclass(frozen=True)
class Replayed:
    ledger: Ledger
    index: OpenIndex
    first_cut: int  # the checkpoint's
    end: int  # of the last good block


@dataclass(frozen=True)
class Recovered:
    segments: list[Segment]
    replayed: Replayed
    journal: Journal


def recover(disk: Disk, random: Random, limits: Limits) -> Recovered:
    """Blocks. Raises Corrupt, having changed nothing, if acknowledged data is missing from the journal."""
    segments, leftovers = survey(disk.names())
    mark = Mark.read(disk)
    if not segments:
        if mark is not None or any(not name.endswith(TEMPORARY_SUFFIX) for name in leftovers):
            raise Corrupt(f"the journal is missing, though the file {MARK_NAME!r} or an index shows one")
        segments = [Segment(0, 0, 0)]
        state = State(f"{random.getrandbits(88):022x}")
        create_segment(disk, segments[0], random.getrandbits(64), state.checkpoint(), limits)
    replayed = replay_open_segment(disk, segments[-1], mark)
    journal = Journal.resume(disk, segments[-1], replayed.end, mark, limits)
    for name in survey(disk.names())[1]:
        disk.remove(name)
    return Recovered(segments, replayed, journal)


def replay_open_segment(disk: Disk, segment: Segment, mark: Mark | None) -> Replayed:
    with closing(BlockFile.open(disk, segment.name, Kind.JOURNAL)) as file:
        return _replay(segment, recover_blocks(file, segment, mark or Mark()))


def reindex(disk: Disk, segment: Segment, end_position: int) -> tuple[bytes, bytes]:
    """Check a whole closed segment, and build its index from it."""
    if segment.kind is Kind.RUN:
        return index_run(disk, segment)
    with closing(BlockFile.open(disk, segment.name, Kind.JOURNAL)) as file:
        replayed = _replay(segment, file.blocks())
    if replayed.ledger.state.head.tail != end_position:
        raise Corrupt(f"{segment.name} is damaged or cut short at byte {replayed.end}")
    return replayed.index.encode(replayed.end)


def _replay(segment: Segment, blocks: Iterator[Block]) -> Replayed:
    block = next(blocks, None)
    if block is None:
        raise Corrupt(f"{segment.name} has a damaged checkpoint")
    ledger, index = Ledger(State.restore(block.trailer)), OpenIndex()
    state = ledger.state
    if state.head.tail != segment.start:
        raise Corrupt(f"{segment.name} has been renamed: it begins at position {state.head.tail}")
    first_cut, end = state.head.cut, block.end
    for block in blocks:
        trailer = decode_trailer(block.trailer)
        at = 0
        for shard, key in trailer.labels:
            header = read_header(block.body, at)
            data = block.body[at : at + header.size]
            location = block.at + BLOCK_HEADER_BYTES + at
            ledger.stage(
                Append(
                    state.partitions[key],
                    header,
                    data,
                    header.base_offset,
                    shard,
                    header.leader_epoch,
                    location,
                )
            )
            at += header.size
        for cut in trailer.cuts:
            ledger.apply(cut, index)
        end = block.end
    return Replayed(ledger, index, first_cut, end)
