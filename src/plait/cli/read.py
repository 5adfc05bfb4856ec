"""`plait read`."""

import os
import select
import stat
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Annotated, cast

import msgspec
from cyclopts import Parameter

import plait
from plait.cli.options import Flag, Server, connect
from plait.cli.output import write
from plait.cli.progress import Progress
from plait.cli.units import parse_place
from plait.client.session import DEFAULT_TIMEOUT_SECONDS


class Binary(msgspec.Struct, gc=False):
    """Bytes that are not UTF-8. Being an object, it cannot be mistaken for text."""

    base64: bytes


Shown = str | Binary | None


class JsonRecord(msgspec.Struct, gc=False):
    position: int
    topic: str
    partition: int
    offset: int
    key: Shown
    value: Shown
    headers: dict[str, Shown | list[Shown]]
    timestamp: int | None


def read(
    *topics: str,
    start: Annotated[str | None, Parameter(name="--from", metavar="POSITION|TIME")] = None,
    follow: Annotated[Flag, Parameter(alias="-f")] = False,
    json: Flag = False,
    skip_removed: Flag = False,
    server: Server = None,
) -> None:
    """
    Args:
        topics: The topics to read; all of them by default.
        start: Begin at a position, some time ago (10m), or an ISO 8601 time (2026-03-01T12:00Z).
        follow: Go on printing records as they arrive.
        json: Print all fields of each record, as one JSON object a line, instead of its value.
        skip_removed: Pass over records that were trimmed or have expired, instead of failing.
    """
    place = None if start is None else parse_place(start)
    render = json_lines if json else _value_lines
    mode = os.fstat(sys.stdout.fileno()).st_mode
    # A bar would garble whatever else draws on the terminal, such as a pager.
    with (
        connect(server, *topics, timeout=DEFAULT_TIMEOUT_SECONDS) as log,
        Progress(wanted=stat.S_ISREG(mode)) as progress,
    ):
        begin = log.subscribe_batches if follow else log.read_batches
        batches = begin(*topics, start=place, skip_removed=skip_removed)
        if follow and stat.S_ISFIFO(mode):
            threading.Thread(target=_when_pipe_closes, args=(batches.close,), daemon=True).start()
        count = 0
        try:
            for batch in batches:
                write(render(batch))
                count += len(batch)
                progress.show(f"read {count:,} records")
        except plait.Trimmed as error:
            raise plait.Trimmed(f"{error}; --skip-removed reads what is left") from None


def _when_pipe_closes(stop: Callable[[], None]) -> None:
    """A write would tell too, but a quiet topic may never give cause for one."""
    poller = select.poll()
    poller.register(sys.stdout, select.POLLHUP)
    if any(events & (select.POLLERR | select.POLLHUP) for _, events in poller.poll()):
        stop()


def _value_lines(batch: plait.Batch) -> bytes:
    try:
        return b"\n".join(cast(list[bytes], [*batch.values, b""]))
    except TypeError:  # null values are rare, so they are not looked for first
        return b"".join((value or b"") + b"\n" for value in batch.values)


def json_lines(batch: plait.Batch) -> bytes:
    return msgspec.json.Encoder().encode_lines(
        JsonRecord(
            r.position,
            r.topic,
            r.partition,
            r.offset,
            shown(r.key),
            shown(r.value),
            shown_headers(r.header_pairs) if r.header_pairs else {},
            r.timestamp,
        )
        for r in batch
    )


def shown(data: bytes | None) -> Shown:
    if data is None:
        return None
    try:
        return data.decode()
    except UnicodeDecodeError:
        return Binary(data)


def shown_headers(pairs: Sequence[tuple[str, bytes | None]]) -> dict[str, Shown | list[Shown]]:
    grouped: dict[str, list[Shown]] = {}
    for name, value in pairs:
        grouped.setdefault(name, []).append(shown(value))
    return {name: values[0] if len(values) == 1 else values for name, values in grouped.items()}
