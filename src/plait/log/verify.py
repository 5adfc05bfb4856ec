"""The offline check of a data directory. It changes nothing."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field

from plait.errors import Corrupt, NotFound
from plait.log.recovery import reindex, replay_open_segment
from plait.runtime.seams import Disk
from plait.storage.index import ROW, Directory, read_index, unpack_rows
from plait.storage.journal import Mark
from plait.storage.segments import Segment, survey


@dataclass
class Report:
    """`damage` is lost or altered data. `notes` are flaws that the server mends by itself."""

    files: int = 0
    bytes: int = 0
    records: int = 0  # in the files, whether or not they have since been trimmed
    tail: int = 0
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
    for place, segment in enumerate(segments):
        try:
            if segment == segments[-1]:
                _verify_open(disk, segment, mark, report)
            else:
                _verify_closed(disk, segment, segments[place + 1].start, report)
        except Corrupt as damage:
            report.damage.append(str(damage))
        except OSError as error:
            report.damage.append(f"{segment.name} cannot be read: {error.strerror}")
        report.files += 1
        progress(report.files, len(segments))
    return report


def _verify_open(disk: Disk, segment: Segment, mark: Mark | None, report: Report) -> None:
    replayed = replay_open_segment(disk, segment, mark)
    report.tail = replayed.ledger.state.head.tail
    report.records += report.tail - segment.start
    report.bytes += replayed.end
    with closing(disk.open(segment.name)) as file:
        if any(file.read(replayed.end, file.size() - replayed.end).strip(b"\0")):
            report.notes.append(
                f"{segment.name} has a torn write after byte {replayed.end}, which was never acknowledged"
            )


def _verify_closed(disk: Disk, segment: Segment, end_position: int, report: Report) -> None:
    built = reindex(disk, segment, end_position)
    directory = Directory(built[0])
    report.bytes += directory.file_bytes
    report.records += sum(entry.count for entry in unpack_rows(built[1][: directory.batches * ROW.size]))
    try:
        stored = read_index(disk, segment, parts=2)
    except (Corrupt, FileNotFoundError):
        report.notes.append(f"{segment.index_name} is missing or damaged, and is rebuilt when it is needed")
        return
    if tuple(map(bytes, stored)) != built:
        raise Corrupt(
            f"{segment.name} does not match its index; it is intact up to byte {directory.file_bytes}"
        )
