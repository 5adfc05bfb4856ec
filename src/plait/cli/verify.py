"""`plait verify`."""

import asyncio
from contextlib import closing
from dataclasses import asdict
from functools import partial
from pathlib import Path

from plait.cli.options import Json
from plait.cli.output import print_json
from plait.cli.progress import Progress
from plait.cli.units import counted, show_size
from plait.log.verify import verify as verify_disk
from plait.log.verify import verify_cold
from plait.runtime.bucket import open_bucket
from plait.runtime.disk import LocalDisk


def verify(dir: Path, /, *, bucket: str | None = None, json: Json = False) -> int:
    """
    Args:
        dir: A data directory that no server is using. Nothing in it is changed.
        bucket: The URL of the server's bucket, to download and check its cold data as well.
    """
    opened = None if bucket is None else open_bucket(bucket)
    with closing(LocalDisk(dir, create=False)) as disk, Progress() as progress:
        report = verify_disk(disk, lambda done, total: progress.show("verifying", done, total))
        if opened:
            asyncio.run(verify_cold(disk, opened, report, partial(progress.show, "downloading")))
    if report.cold_bytes and not opened:
        report.notes.append(
            f"{show_size(report.cold_bytes)} in the bucket {report.bucket or 'of this server'}"
            " went unchecked; give --bucket to check that too"
        )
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
            cold = f", and {show_size(report.cold_bytes)} in the bucket" if opened else ""
            print(f"{dir} is intact: {contents}, {show_size(report.bytes)}{cold}")
    return 1 if report.damage else 0
