"""The offline check of a data directory. It changes nothing."""

from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

from msgspec.structs import replace

from plait.errors import Corrupt, NotFound
from plait.log.recovery import reindex, replay_open_segment
from plait.runtime.bucket import Bucket
from plait.runtime.seams import Disk
from plait.storage.annex import Annex, annexed_shards
from plait.storage.blocks import BlockFile, Kind
from plait.storage.cold.folder import CLAIM_NAME, read_claim
from plait.storage.cold.formats import IN_STUB, check_stub, read_pointer, read_stub_index
from plait.storage.cold.reader import read_parts
from plait.storage.incarnations import MEMBER_NAME, read_incarnations
from plait.storage.index import ROW, Directory, read_index, unpack_rows
from plait.storage.journal import MARK_NAME, Mark
from plait.storage.prefixed import PrefixedDisk
from plait.storage.runs import check_run
from plait.storage.segments import Segment, survey
from plait.storage.sidecar import Sidecar

_Check = tuple[Disk, str, Callable[[], object]]  # where a file is, its name, and what raises if it is bad


@dataclass
class Report:
    """`damage` is lost or altered data. `notes` are flaws that the server mends by itself."""

    files: int = 0
    bytes: int = 0
    records: int = 0  # in the files, whether or not they have since been trimmed
    tail: int = 0
    cold_bytes: int = 0  # in the bucket, and not among `bytes`
    bucket: str | None = None  # that has them
    damage: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def verify(disk: Disk, progress: Callable[[int, int], None] = lambda done, total: None) -> Report:
    """Check every checksum, and every index against its data. `progress` is told files done and in all."""
    report = Report()
    try:
        segments, leftovers = survey(disk.names())
        mark = Mark.read(disk)
    except Corrupt as damage:
        report.damage.append(str(damage))
        return report
    if not segments:
        if mark is None:
            raise NotFound(f"{disk} holds no Plait data")
        report.damage.append("the journal is missing")
    report.notes += [f"{name} was left by a crash, and the next start removes it" for name in leftovers]
    checks = _closed_checks(disk, segments, report)
    if segments:
        checks.append((disk, segments[-1].name, partial(_verify_open, disk, segments[-1], mark, report)))
    if MEMBER_NAME in disk.names():
        checks.append((disk, MEMBER_NAME, partial(read_incarnations, disk)))
    if CLAIM_NAME in disk.names():
        checks.append((disk, CLAIM_NAME, partial(_verify_claim, disk, report)))
    for shard in annexed_shards(disk.names()):
        checks += _annex_checks(Annex(disk, shard), shard, report)
    if (sidecar := Sidecar(disk)).names():
        checks.append((sidecar, "the journal", partial(_verify_sidecar, sidecar, report)))
    for where, name, check in checks:
        try:
            check()
        except Corrupt as damage:
            report.damage.append(f"{_prefix(where)}{damage}")
        except OSError as error:
            report.damage.append(f"{_prefix(where)}{name} cannot be read: {error.strerror}")
        report.files += 1
        progress(report.files, len(checks))
    return report


async def verify_cold(
    disk: Disk,
    bucket: Bucket,
    report: Report,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> None:
    """After `verify`: download every part, and check it and its stub's index. Raises BucketError."""
    cold: list[tuple[Disk, Segment]] = []
    for where in (disk, *(Annex(disk, shard) for shard in annexed_shards(disk.names()))):
        with suppress(Corrupt):  # `verify` has dealt with it
            cold += [(where, segment) for segment in survey(where.names())[0] if segment.cold]
    for done, (where, segment) in enumerate(cold, 1):
        try:
            await _verify_parts(where, segment, bucket)
        except Corrupt as damage:
            if (text := f"{_prefix(where)}{damage}") not in report.damage:
                report.damage.append(text)
        progress(done, len(cold))


async def _verify_parts(disk: Disk, segment: Segment, bucket: Bucket) -> None:
    directory, rows = read_stub_index(disk, segment, parts=2)
    indexed = unpack_rows(rows[: Directory(directory).batches * ROW.size])
    mismatch = Corrupt(f"{segment.name} does not match its parts in the bucket")
    async for batches in read_parts(bucket, read_pointer(disk, segment).folder, segment):
        for entry, _ in batches:
            row = next(indexed, None)
            if row is None or row != (
                replace(entry, location=row.location) if row.location >= IN_STUB else entry
            ):
                raise mismatch
    if next(indexed, None):
        raise mismatch


def _verify_claim(disk: Disk, report: Report) -> None:
    if claim := read_claim(disk):
        report.bucket = claim.bucket
    else:
        report.notes.append(f"the file {CLAIM_NAME!r} is damaged, so the cold data will get a new folder")


def _closed_checks(disk: Disk, segments: list[Segment], report: Report) -> list[_Check]:
    return [
        (disk, segment.name, partial(_verify_closed, disk, segment, following.start, report))
        for segment, following in pairwise(segments)
    ]


def _annex_checks(annex: Annex, shard: int, report: Report) -> list[_Check]:
    names = annex.names()
    if not any(name.endswith(".journal") for name in names):
        report.notes.append(f"the copy of shard {shard} is unfinished, and the next start removes it")
        return []
    try:
        segments, leftovers = survey(names)
    except Corrupt as damage:
        report.damage.append(f"{_prefix(annex)}{damage}")
        return []
    report.notes += [
        f"{annex}{name} was left by a crash, and the next start removes it" for name in leftovers
    ]
    seal = segments[-1].name
    return [
        *_closed_checks(annex, segments, report),
        (annex, seal, lambda: BlockFile.open(annex, seal, Kind.JOURNAL).close()),
    ]


def _verify_sidecar(sidecar: Sidecar, report: Report) -> None:
    if found := sidecar.replay(lambda block: None):
        report.bytes += found.end
        if found.torn:
            report.notes.append(
                f"{sidecar}{found.segment.name} has a torn write after byte {found.end},"
                " which was never acknowledged"
            )


def _prefix(disk: Disk) -> str:
    return f"among the files {disk}*, " if isinstance(disk, PrefixedDisk) else ""


def _verify_open(disk: Disk, segment: Segment, mark: Mark | None, report: Report) -> None:
    replayed = replay_open_segment(disk, segment, mark)
    state = replayed.ledger.state
    report.tail = state.head.tail
    _count(replayed.index.encode(replayed.end), report)
    if state.me in state.servers and MEMBER_NAME not in disk.names():
        report.damage.append(f"the file {MEMBER_NAME!r} is missing, so server {state.me} cannot rejoin")
    if mark is None:
        report.notes.append(
            f"the file {MARK_NAME!r} is missing or damaged, so a journal cut short could go unseen"
        )
    with closing(BlockFile.open(disk, segment.name, Kind.JOURNAL)) as file:
        if file.has_bytes_after(replayed.end):
            report.notes.append(
                f"{segment.name} has a torn write after byte {replayed.end}, which was never acknowledged"
            )


def _verify_closed(disk: Disk, segment: Segment, end_position: int, report: Report) -> None:
    if segment.cold:
        report.bytes += check_stub(disk, segment)
        pointer = read_pointer(disk, segment)
        report.records += pointer.records
        report.cold_bytes += pointer.size
        return
    if segment.kind is Kind.RUN:
        built, vacant = check_run(disk, segment)
        report.records -= vacant
    else:
        built = reindex(disk, segment, end_position)
    directory = _count(built, report)
    try:
        stored = read_index(disk, segment, parts=2)
    except (Corrupt, FileNotFoundError):
        report.notes.append(
            f"{_prefix(disk)}{segment.index_name} is missing or damaged, and is rebuilt when it is needed"
        )
        return
    if not directory.agrees_with(Directory(stored[0])) or bytes(stored[1]) != built[1]:
        raise Corrupt(
            f"{segment.name} does not match its index; it is intact up to byte {directory.file_bytes}"
        )


def _count(index: tuple[bytes, bytes], report: Report) -> Directory:
    """By the index and not by positions, since a cluster's server holds only some of those."""
    directory = Directory(index[0])
    report.bytes += directory.file_bytes
    report.records += sum(entry.count for entry in unpack_rows(index[1][: directory.batches * ROW.size]))
    return directory
