"""`plait backup` and `plait restore`."""

import asyncio
from contextlib import closing
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import App, Parameter
from msgspec import Struct

import plait
from plait.backup import contents, pruning, restoring, taking
from plait.backup.folder import PENDING, Folder, maker_of
from plait.backup.formats import Manifest
from plait.cli.failures import Misuse
from plait.cli.options import CONNECT_TIMEOUT_SECONDS, Flag, Json, Server, check_range, misuse_if_invalid
from plait.cli.output import print_json, print_table, say
from plait.cli.progress import Progress
from plait.cli.units import counted, parse_duration, show_size
from plait.client.session import parse_servers
from plait.errors import Corrupt, NotFound
from plait.runtime.bucket import Bucket, MissingObject, open_bucket
from plait.runtime.disk import LocalDisk
from plait.runtime.paths import expanded
from plait.runtime.system import SystemRuntime
from plait.storage.limits import Limits
from plait.wire.topics import Pin

Url = Annotated[str, Parameter(help="A folder, or s3://BUCKET/FOLDER, gs://... or az://...")]
Name = Annotated[
    str | None, Parameter(metavar="NAME", help="A backup's name or number; by default, the newest.")
]

app = App(name="backup")


class Summary(Struct):
    """`bytes` is what a restore reads, and `added_bytes` what this backup put in the folder."""

    name: str
    state: Literal["complete", "damaged", "unfinished"]
    time: datetime | None = None
    cut: int | None = None
    tail: int | None = None
    topics: int | None = None
    bytes: int | None = None
    added_bytes: int | None = None
    notes: list[str] = []

    @classmethod
    def of(cls, manifest: Manifest) -> "Summary":
        size = sum(piece.size for piece in manifest.pieces)
        added = sum(piece.size for piece in manifest.pieces if maker_of(piece.key) == manifest.name)
        time = datetime.fromtimestamp(manifest.time_ms // 1000, UTC)
        return cls(
            manifest.name,
            "complete",
            time,
            manifest.cut,
            manifest.tail,
            manifest.topics,
            size,
            added,
            manifest.notes,
        )

    def __str__(self) -> str:
        return (
            f"backup {self.name}: {counted(self.topics or 0, 'topic')} up to position {self.tail},"
            f" as of {self.time:%Y-%m-%d %H:%M:%S} UTC, {show_size(self.bytes or 0)}"
        )


@app.default
def backup(url: Url, /, *, full: Flag = False, server: Server = None, json: Json = False) -> None:
    """Back up a running server or cluster at one cut. It copies only what the last backup there lacks.

    Args:
        full: Copy everything anew, and share nothing with earlier backups.
    """
    with misuse_if_invalid():
        parse_servers(server)

    async def run(progress: Progress) -> Manifest:
        async with plait.aconnect(server, connect_timeout=CONNECT_TIMEOUT_SECONDS) as log:
            show = partial(progress.show, "backing up")
            return await taking.take(log._live(), _open(url, create=True), full=full, progress=show)

    with Progress() as progress:
        summary = Summary.of(asyncio.run(run(progress)))
    _report(summary, f"took {summary}, of which {show_size(summary.added_bytes or 0)} are new", json)


@app.command(name="list", sort_key=0)
def list_backups(url: Url, /, *, json: Json = False) -> None:
    """List the backups in a folder, oldest first."""
    found = asyncio.run(_summaries(Folder(_open(url))))
    if json:
        print_json(found)
        return
    print_table(
        ("name", "state", "tail", "topics", "size", "added"),
        (
            (s.name, s.state, *("-",) * 4)
            if s.bytes is None
            else (s.name, s.state, s.tail, s.topics, show_size(s.bytes), show_size(s.added_bytes or 0))
            for s in found
        ),
    )
    for summary in found:
        for note in summary.notes:
            say(f"{summary.name}: {note}")


@app.command(sort_key=1)
def verify(url: Url, /, *, name: Name = None, json: Json = False) -> None:
    """Read a whole backup, and check every checksum. Exits 1 on damage."""
    folder = Folder(_open(url))

    async def run(progress: Progress) -> Manifest:
        manifest = await folder.choose(name)
        await contents.verify(folder, manifest, partial(progress.show, "verifying"))
        return manifest

    with Progress() as progress:
        summary = Summary.of(asyncio.run(run(progress)))
    _report(summary, f"{summary}, is intact", json)


@app.command(sort_key=2)
def prune(
    url: Url,
    /,
    *,
    keep: Annotated[int, Parameter(metavar="N")],
    unfinished: Annotated[str, Parameter(metavar="DURATION")] = "2d",
    json: Json = False,
) -> None:
    """Remove all but the newest backups, and whatever only the others need.

    Args:
        keep: How many backups stay.
        unfinished: An unfinished backup that began longer ago than this counts as interrupted.
    """
    check_range("--keep", keep, least=1)
    if (patience := parse_duration(unfinished)) is None:
        raise Misuse(f"--unfinished must be a duration such as 2d, not {unfinished!r}")
    before_ms = SystemRuntime().now_ms() - round(1000 * patience.total_seconds())
    pruned = asyncio.run(pruning.prune(Folder(_open(url)), keep, before_ms))
    if json:
        print_json(pruned._asdict())
    else:
        say(
            f"removed {counted(len(pruned.backups), 'backup')} and {len(pruned.unfinished)} unfinished,"
            f" which freed {show_size(pruned.freed_bytes)}"
        )


def restore(
    url: Url, /, *, data: Annotated[Path, Parameter(metavar="DIR")], name: Name = None, json: Json = False
) -> None:
    """Make a data directory from a backup, for a single server or the first of a new cluster.

    Args:
        data: A new or empty directory.
    """
    folder = Folder(_open(url))

    async def run(progress: Progress) -> tuple[Summary, bool]:
        manifest = await folder.choose(name)
        show = partial(progress.show, "restoring")
        with closing(LocalDisk(data)) as disk:
            state = await restoring.restore(SystemRuntime(), folder, manifest, disk, Limits(), show)
        summary = Summary.of(manifest)
        summary.notes += [
            f"topic {topic.name!r} is pinned; in a cluster it takes appends only once a server fits the pin"
            for topic in state.visible_topics()
            if topic.pin != Pin()
        ]
        return summary, bool(state.users)

    with Progress() as progress:
        summary, has_users = asyncio.run(run(progress))
    login = " and, since it has users, the `--config` that `plait init` makes" if has_users else ""
    _report(summary, f"restored {summary}; start it with `plait serve --data {data}`{login}", json)


def _open(url: str, *, create: bool = False) -> Bucket:
    if url and "://" not in url and not (create or expanded(url).is_dir()):
        raise NotFound(f"there is no folder {url}")
    with misuse_if_invalid():
        return open_bucket(url)


def _report(summary: Summary, message: str, json: bool) -> None:
    if json:
        print_json(summary)
    else:
        for note in summary.notes:
            say(f"note: {note}")
        say(message)


async def _summaries(folder: Folder) -> list[Summary]:
    pending, names = await folder.names(PENDING), await folder.names()
    sizes, found = await folder.sizes(), []
    for name in names:
        try:
            folder.check_present(manifest := await folder.manifest(name), sizes)
            found.append(Summary.of(manifest))
        except Corrupt as damage:
            found.append(Summary(name, "damaged", notes=[str(damage)]))
        except MissingObject:
            continue  # it has just been pruned
    return found + [Summary(name, "unfinished") for name in pending if name not in names]
