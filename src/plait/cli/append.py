"""`plait append`."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from queue import Queue
from typing import Annotated

import msgspec
from cyclopts import Parameter

import plait
from plait.cli.inputs.blocks import Chunk
from plait.cli.inputs.formats import Format
from plait.cli.inputs.source import STDIN, Source
from plait.cli.options import Json, Server, check_range, connect
from plait.cli.output import print_json, say
from plait.cli.progress import Progress
from plait.cli.units import counted
from plait.client.session import DEFAULT_TIMEOUT_SECONDS


class Tally(msgspec.Struct):
    topic: str
    records: int = 0
    first_position: int | None = None
    last_position: int | None = None

    def add(self, positions: list[int]) -> None:
        if self.first_position is None:
            self.first_position = min(positions)
        self.last_position = max(positions)
        self.records += len(positions)


def append(
    topic: str,
    /,
    *files: str,
    form: Format | None = None,
    partition: Annotated[int | None, Parameter(metavar="N")] = None,
    skip: Annotated[int, Parameter(metavar="N", show_default=False)] = 0,
    server: Server = None,
    json: Json = False,
) -> None:
    """
    Args:
        topic: If there is none of this name, it is made with one partition.
        files: Read in turn; standard input if there are none, or for "-".
        partition: Put every record in this partition.
        skip: Leave out the input's first N records, to go on after a failure.
    """
    form = form or Format()
    form.validate()
    check_range("--partition", partition)
    check_range("--skip", skip)
    sources = [Source(path) for path in files or [STDIN]]
    tally = Tally(topic)
    with (
        connect(server, topic, timeout=DEFAULT_TIMEOUT_SECONDS) as log,
        Progress(wanted=not any(s.is_terminal for s in sources)) as progress,
    ):
        total = sum(source.size for source in sources) if all(s.rereadable for s in sources) else None
        try:
            _check_files(sources, form, progress)
            for chunk in _read_ahead(_skipping(skip, _chunks(sources, form))):
                # One call at a time, each pipelined within: a later one must not succeed after a failure.
                tally.add(log.append_many(topic, chunk.values, chunk.keys, partition=partition))
                done = sum(source.bytes_read for source in sources)
                progress.show(f"appended {tally.records:,} records", done, total)
        except plait.Error as error:
            raise plait.Error(_account(error, tally.records, skip)) from None
        if not tally.records:
            with suppress(plait.Conflict):  # so that empty input, too, can be read back
                log.create_topic(topic)
    if json:
        print_json(tally)
    else:
        say(f"appended {counted(tally.records, 'record')} to {topic}")


def _check_files(sources: Sequence[Source], form: Format, progress: Progress) -> None:
    files = [source for source in sources if source.rereadable]
    done, total = 0, sum(source.size for source in files)
    for source in files:
        with source.blamed():
            for _ in form.check(source.pieces(rewind=True)):
                progress.show(f"checking {source.name}", done + source.bytes_read, total)
        done, source.bytes_read = done + source.bytes_read, 0


def _chunks(sources: Sequence[Source], form: Format) -> Iterator[Chunk]:
    for source in sources:
        with source.blamed():
            yield from form.chunks(source.pieces())


def _skipping(count: int, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
    for values, keys in chunks:
        if len(values) > count:
            yield Chunk(values[count:], keys and keys[count:]) if count else Chunk(values, keys)
        count = max(0, count - len(values))


def _read_ahead(chunks: Iterator[Chunk]) -> Iterator[Chunk]:
    """Prepare the next chunk while this one is synced. The thread may block on a pipe for ever."""
    ready: Queue[Chunk | Exception | None] = Queue(1)

    def fill() -> None:
        try:
            for chunk in chunks:
                ready.put(chunk)
            ready.put(None)
        except Exception as error:
            ready.put(error)

    threading.Thread(target=fill, name="plait-input", daemon=True).start()
    while (item := ready.get()) is not None:
        if isinstance(item, Exception):
            raise item
        yield item


def _account(error: BaseException, appended: int, skipped: int) -> str:
    """The failure, what was appended before it, and how to go on."""
    later = 0
    if isinstance(error, plait.PartlyAppended):
        positions = error.positions
        unbroken = [*positions, None].index(None)
        appended += unbroken
        later = len(positions) - positions.count(None) - unbroken
        error = error.__cause__ or error
    count = f"{counted(appended + later, 'record')} {'was' if appended + later == 1 else 'were'} appended"
    resume = f"--skip {skipped + appended}"
    if isinstance(error, plait.OutcomeUnknown):
        return f"{error}; {count} for certain, and more may be, so read the topic before using {resume}"
    if later:
        return f"{error}; {count}, {later} of them after a gap, which {resume} would fill but also repeat"
    return f"{error}; {count}, so go on with {resume}" if appended else f"{error}; {count}"
