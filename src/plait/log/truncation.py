"""The last resort for a single server whose open segment is damaged: give up the damage and all after it."""

from contextlib import closing
from typing import NamedTuple

from plait.errors import Invalid, NotFound
from plait.log.recovery import new_log_id, replay, replay_open_segment
from plait.runtime.seams import Disk, Runtime
from plait.storage.blocks import BlockFile, Kind
from plait.storage.journal import DamagedJournal, Mark, create_segment
from plait.storage.limits import Limits
from plait.storage.segments import Segment, survey

KEPT_SUFFIX = ".damaged"
_COPY_BYTES = 1 << 20


class Truncation(NamedTuple):
    tail: int
    kept_as: str


def truncate_at_damage(disk: Disk, runtime: Runtime) -> Truncation:
    """Positions will be given again, so the log gets a new id: a reader of the old one is then told."""
    segments = survey(disk.names())[0]
    if not segments:
        raise NotFound(f"{disk} holds no Plait data")
    old = segments[-1]
    try:
        replay_open_segment(disk, old, Mark.read(disk))
    except DamagedJournal:
        pass
    else:
        raise Invalid(f"{disk} needs no truncation: its open segment is whole")
    with closing(BlockFile.open(disk, old.name, Kind.JOURNAL)) as file:
        state = replay(old, file.blocks()).ledger.state
        if state.servers:
            raise Invalid(f"{disk} belongs to a server of a cluster, which mends it from the other copies")
        with closing(disk.create(old.name + KEPT_SUFFIX)) as kept:  # the rewrite will replace the original
            for at in range(0, file.file.size(), _COPY_BYTES):
                kept.write(at, [file.file.read(at, _COPY_BYTES)])
            kept.sync()
    state.cluster_id = new_log_id(runtime)
    new = Segment(old.last + 1, old.last + 1, state.head.tail)
    create_segment(disk, new, runtime.random.getrandbits(64), [((), state.checkpoint())], Limits())
    return Truncation(state.head.tail, old.name + KEPT_SUFFIX)
