"""`plait verify`."""

from contextlib import closing
from dataclasses import asdict
from pathlib import Path

from plait.cli.options import Json
from plait.cli.output import print_json
from plait.cli.progress import Progress
from plait.cli.units import counted, show_size
from plait.log.verify import verify as verify_disk
from plait.runtime.disk import LocalDisk


def verify(dir: Path, /, *, json: Json = False) -> int:
    """
    Args:
        dir: A data directory that no server is using. Nothing in it is changed.
    """
    with closing(LocalDisk(dir, create=False)) as disk, Progress() as progress:
        report = verify_disk(disk, lambda done, total: progress.show("verifying", done, total))
    if json:
        print_json({"intact": not report.damage, **asdict(report)})
    else:
        for note in report.notes:
            print(f"note: {note}")
        for damage in report.damage:
            print(f"damage: {damage}")
        if report.damage:
            print(f"{dir} is DAMAGED")
        else:
            contents = f"{counted(report.records, 'record')} in {counted(report.files, 'file')}"
            print(f"{dir} is intact: {contents}, {show_size(report.bytes)}")
    return 1 if report.damage else 0
