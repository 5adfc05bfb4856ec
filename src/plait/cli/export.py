"""`plait export`."""

import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, BinaryIO, Literal

from cyclopts import Parameter

import plait
from plait.cli.exporting import lines
from plait.cli.exporting.target import whole_file
from plait.cli.failures import Misuse
from plait.cli.options import Flag, Server, connect
from plait.cli.output import print_json, say, write
from plait.cli.progress import Progress
from plait.cli.units import counted, parse_place
from plait.client.session import DEFAULT_TIMEOUT_SECONDS

Format = Literal["parquet", "jsonl"]
FORMATS: dict[str, Format] = {".parquet": "parquet", ".jsonl": "jsonl", ".ndjson": "jsonl"}


@dataclass
class Range:
    """The records to export. Unless its end is `soft`, a second reading meets no new ones."""

    log: plait.Log
    topics: Sequence[str]
    start: int | datetime | None
    end: int
    soft: bool  # for compacted topics, where a fixed end could lose a key that is written again
    skip_removed: bool
    progress: Progress
    records: int = 0  # in the latest reading

    def batches(self, doing: str) -> Iterator[plait.Batch]:
        self.records = 0
        for batch in self.log.read_batches(
            *self.topics,
            start=self.start,
            end=None if self.soft else self.end,
            skip_removed=self.skip_removed,
        ):
            yield batch
            self.records, self.end = self.records + len(batch), max(self.end, batch.end)
            self.progress.show(f"{doing} {self.records:,} records", batch.end, self.end)


def export(
    *topics: str,
    output: Annotated[Path | None, Parameter(alias="-o", metavar="FILE")] = None,
    format: Format | None = None,
    decode: Flag = False,
    start: Annotated[str | None, Parameter(name="--from", metavar="POSITION|TIME")] = None,
    end: Annotated[str | None, Parameter(name="--to", metavar="POSITION|TIME")] = None,
    skip_removed: Flag = False,
    force: Flag = False,
    json: Flag = False,
    server: Server = None,
) -> None:
    """
    Args:
        topics: The topics to export; all of them by default.
        output: The file to make. By default, JSON lines go to standard output.
        format: By default, what the file's name says: .parquet, .jsonl or .ndjson.
        decode: The values are JSON objects; give each of their fields a column.
        start: Begin at a position, some time ago (10m), or an ISO 8601 time (2026-03-01T12:00Z).
        end: Stop before this position or time. By default, at the tail as of the call.
        skip_removed: Pass over records that were trimmed or have expired, instead of failing.
        force: Replace the file if it exists.
        json: Print a report as JSON. It needs --output.
    """
    output = None if output == Path("-") else output
    format = _format(output, format)
    if json and output is None:
        raise Misuse("--json prints a report, so the records need --output")
    first, stop = (None if place is None else parse_place(place) for place in (start, end))
    if first is not None and type(first) is type(stop) and first > stop:  # type: ignore[operator]
        raise Misuse(f"--from {start} is after --to {end}")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # so that the draft is removed
    with ExitStack() as stack:
        log = stack.enter_context(connect(server, *topics, timeout=DEFAULT_TIMEOUT_SECONDS))
        file = stack.enter_context(whole_file(output, replace=force)) if output else None
        progress = stack.enter_context(Progress(wanted=file is not None))
        soft = stop is None and any(
            t.retention.compaction for t in log.topics() if not topics or t.name in topics
        )
        records = Range(log, topics, first, _end(log, topics, stop), soft, skip_removed, progress)
        try:
            if file and format == "parquet":
                misfits = _to_parquet(records, file, decode)
            else:
                put: Callable[[bytes], object] = file.write if file else write
                misfits = lines.write(records.batches("exported"), put, decode=decode)
        except plait.Trimmed as error:
            raise plait.Trimmed(f"{error}; --skip-removed exports what is left") from None
    if misfits:
        say(f"{counted(misfits, 'value')} could not be decoded, and went whole into _misfit")
    if json:
        print_json({"file": str(output), "records": records.records, "misfits": misfits, "end": records.end})
    elif output:
        exported = counted(records.records, "record")
        say(f"exported {exported} to {output}; the next export is --from {records.end}")


def _format(output: Path | None, given: Format | None) -> Format:
    if output is None:
        if given == "parquet":
            raise Misuse("Parquet needs a file: give --output")
        return "jsonl"
    format = given or FORMATS.get(output.suffix.lower())
    if format is None:
        raise Misuse(
            f"{output} does not end in {', '.join(FORMATS)}; give --format parquet or --format jsonl"
        )
    if format == "parquet" and not (find_spec("polars") and find_spec("pyarrow")):
        raise plait.Invalid("Parquet needs the export extra: pip install 'plait[export]'")
    return format


def _end(log: plait.Log, topics: Sequence[str], stop: int | datetime | None) -> int:
    """A time ends an export where it would begin one, so that ranges meet without a gap or an overlap."""
    tail = log.tail()
    if not isinstance(stop, datetime):
        return tail if stop is None else min(stop, tail)
    later = log.read(*topics, start=stop, end=tail, skip_removed=True)
    record = next(later, None)
    later.close()
    return tail if record is None else record.position


def _to_parquet(records: Range, file: BinaryIO, decode: bool) -> int:
    from plait.cli.exporting import parquet
    from plait.cli.exporting.survey import Survey

    decoder = None
    if decode:  # a file has one schema, and the last record may bring a field
        survey = Survey()
        for batch in records.batches("surveyed"):
            survey.see(batch.values)
        decoder = survey.decoder()
    return parquet.write(records.batches("exported"), file, decoder)
