"""`plait topic`."""

import sys
from contextlib import closing
from datetime import datetime
from typing import Annotated

from cyclopts import App, Parameter

import plait
from plait.cli.failures import Misuse
from plait.cli.options import Flag, Json, Server, check_range, connect, parse_server_ids
from plait.cli.output import print_fields, print_json, print_table, say
from plait.cli.units import (
    at_least,
    counted,
    parse_duration,
    parse_place,
    parse_size,
    show_duration,
    show_limit,
    show_size,
)
from plait.client.admin.topics import Unchanged
from plait.wire.topics import MAX_TOPIC_PARTITIONS

app = App(name="topic")

Retention = Annotated[
    str | None, Parameter(metavar="DURATION", help="Remove records older than this: 12h, 7d, forever.")
]
RetentionBytes = Annotated[
    str | None,
    Parameter(metavar="SIZE", help="Keep about this much of each partition: 10GB, 512MiB, forever."),
]
Compact = Annotated[
    bool | None,
    Parameter(negative="--no-compact", help="Keep only each key's latest record.", show_default=False),
]
PinZone = Annotated[str | None, Parameter(metavar="NAME", help="Write it only on primaries in this zone.")]
PinServer = Annotated[
    list[str] | None, Parameter(metavar="ID[,...]", help="Write it only on these primaries.")
]
Unpin = Annotated[Flag, Parameter(help="Write it on any server.")]


@app.command(sort_key=0)
def create(
    name: str,
    /,
    *,
    partitions: int = 1,
    retention: Retention = None,
    retention_bytes: RetentionBytes = None,
    compact: Compact = None,
    pin_zone: PinZone = None,
    pin_server: PinServer = None,
    unpin: Unpin = False,
    server: Server = None,
    json: Json = False,
) -> None:
    """Make a topic. It is no error if one exists that is set up just so."""
    check_range("--partitions", partitions, 1, MAX_TOPIC_PARTITIONS)
    age = None if retention is None else parse_duration(retention)
    size = None if retention_bytes is None else parse_size(retention_bytes)
    pin = _parse_pin(pin_zone, pin_server, unpin)
    with connect(server, name) as log:
        topic = log.create_topic(
            name, partitions, retention=age, retention_bytes=size, compact=bool(compact), pin=pin
        )
    _report(topic, json)


@app.command(name="list", sort_key=1)
def list_topics(*, server: Server = None, json: Json = False) -> None:
    """List the topics."""
    with connect(server) as log:
        topics = log.topics()
    if json:
        print_json(list(map(_as_json, topics)))
    else:
        print_table(
            ("name", "partitions", "records", "size", "retention"),
            ((t.name, len(t.partitions), *_amounts(t), _retention(t)) for t in topics),
        )


@app.command(sort_key=2)
def describe(name: str, /, *, server: Server = None, json: Json = False) -> None:
    """Show a topic and its partitions."""
    with connect(server, name) as log:
        topic = log.describe_topic(name)
    if json:
        print_json(_as_json(topic))
        return
    records, size = _amounts(topic)
    fields: dict[str, object] = {
        "topic": name,
        "records": records,
        "size": size,
        "retention": _retention(topic),
    }
    if compaction := topic.retention.compaction:
        fields["compaction"] = _compaction(compaction)
    print_fields(fields | ({"pinned to": pin} if (pin := _pin(topic)) else {}))
    print()
    print_table(
        ("partition", "shard", "start offset", "end offset", "size", "primary"),
        (
            (
                p.index,
                "-" if p.shard < 0 else p.shard,
                p.start_offset,
                at_least(p.end_offset, p.stale),
                at_least(show_size(p.bytes), p.stale),
                p.server or "-",
            )
            for p in topic.partitions
        ),
    )


@app.command(sort_key=3)
def configure(
    name: str,
    /,
    *,
    partitions: Annotated[int | None, Parameter(help="Grow to this many. Most keys then move.")] = None,
    retention: Retention = None,
    retention_bytes: RetentionBytes = None,
    compact: Compact = None,
    pin_zone: PinZone = None,
    pin_server: PinServer = None,
    unpin: Unpin = False,
    server: Server = None,
    json: Json = False,
) -> None:
    """Change what is given, and leave the rest. A new pin replaces the old one."""
    pin = _parse_pin(pin_zone, pin_server, unpin)
    check_range("--partitions", partitions, 1, MAX_TOPIC_PARTITIONS)
    if all(given is None for given in (partitions, retention, retention_bytes, compact, pin)):
        raise Misuse(
            "there is nothing to change; give --partitions, --retention, --retention-bytes, --compact,"
            " --no-compact, --pin-zone, --pin-server or --unpin"
        )
    age = Unchanged.UNCHANGED if retention is None else parse_duration(retention)
    size = Unchanged.UNCHANGED if retention_bytes is None else parse_size(retention_bytes)
    with connect(server, name) as log:
        topic = log.configure_topic(
            name, retention=age, retention_bytes=size, compact=compact, partitions=partitions, pin=pin
        )
    _report(topic, json)


@app.command(sort_key=4)
def trim(
    name: str,
    /,
    *,
    before: Annotated[str, Parameter(metavar="POSITION|TIME")],
    server: Server = None,
    json: Json = False,
) -> None:
    """Remove a topic's oldest records, for good.

    Args:
        before: The first record to keep: a position, how long ago (7d), or an ISO 8601 time.
    """
    place = parse_place(before)
    with connect(server, name) as log:
        position = _position_at(log, name, place) if isinstance(place, datetime) else place
        old = log.describe_topic(name)
        log.trim(name, before=position)
        new = log.describe_topic(name)
    removed = sum(p.start_offset for p in new.partitions) - sum(p.start_offset for p in old.partitions)
    if json:
        print_json(
            {"name": name, "before": position, "removed": removed, "records": _records(new)} | _doubt(new)
        )
    else:
        kept = at_least(_records(new), new.stale)
        say(f"removed {counted(removed, 'record')} before position {position}; {name} keeps {kept}")


@app.command(sort_key=5)
def delete(
    name: str,
    /,
    *,
    yes: Annotated[Flag, Parameter(alias="-y")] = False,
    server: Server = None,
    json: Json = False,
) -> int:
    """Remove a topic and all its records, for good.

    Args:
        yes: Do not ask. Only a person at a terminal is ever asked.
    """
    with connect(server, name) as log:
        topic = log.describe_topic(name)
        records = counted(_records(topic), "record")
        if topic.stale:
            records = f"records (at least {_records(topic)}; some replicas do not answer)"
        if not yes and not _agrees(f"Delete {name} and its {records} for good?"):
            say("nothing was deleted")
            return 1
        log.delete_topic(name)
    if json:
        print_json({"name": name, "removed": _records(topic)} | _doubt(topic))
    else:
        say(f"deleted {name} and its {records}")
    return 0


def _parse_pin(zone: str | None, servers: list[str] | None, unpin: bool) -> plait.Pin | None:
    if zone is None and servers is None:
        return plait.Pin() if unpin else None
    if unpin:
        raise Misuse("--unpin cannot go with --pin-zone or --pin-server")
    if zone == "":
        raise Misuse("--pin-zone: the zone's name is empty")
    return plait.Pin(parse_server_ids("--pin-server", servers), zone)


def _pin(topic: plait.TopicInfo) -> str:
    servers, zone = topic.pin.servers, topic.pin.zone
    places = [f"server {' or '.join(map(str, servers))}"] if servers else []
    return " in ".join(places + ([] if zone is None else [f"zone {zone}"]))


def _agrees(question: str) -> bool:
    if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
        return True
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _position_at(log: plait.Log, name: str, time: datetime) -> int:
    tail = log.tail()  # first, so that a record that arrives meanwhile is kept
    with closing(log.read(name, start=time)) as records:
        return next((record.position for record in records), tail)


def _report(topic: plait.TopicInfo, json: bool) -> None:
    if json:
        print_json(_as_json(topic))
    else:
        partitions = counted(len(topic.partitions), "partition")
        pinned = f"; pinned to {pin}" if (pin := _pin(topic)) else ""
        say(f"{topic.name} has {partitions}; retention: {_retention(topic)}{pinned}")


def _as_json(topic: plait.TopicInfo) -> dict[str, object]:
    return {
        "name": topic.name,
        "records": _records(topic),
        "bytes": _bytes(topic),
        "retention": topic.retention,
        "pin": topic.pin,
        "partitions": topic.partitions,
    } | _doubt(topic)


def _doubt(topic: plait.TopicInfo) -> dict[str, object]:
    return {"stale": True} if topic.stale else {}


def _amounts(topic: plait.TopicInfo) -> tuple[str, str]:
    return at_least(_records(topic), topic.stale), at_least(show_size(_bytes(topic)), topic.stale)


def _records(topic: plait.TopicInfo) -> int:
    return sum(partition.end_offset - partition.start_offset for partition in topic.partitions)


def _bytes(topic: plait.TopicInfo) -> int:
    return sum(partition.bytes for partition in topic.partitions)


def _compaction(compaction: plait.Compaction) -> str:
    when = f"when {compaction.dirty_ratio:.0%} is new"
    if compaction.max_lag_ms is not None:
        when += f" or after {show_duration(compaction.max_lag_ms)}"
    spared = f"; spares the last {show_duration(compaction.min_lag_ms)}" if compaction.min_lag_ms else ""
    return f"{when}{spared}; tombstones stay {show_duration(compaction.tombstone_ms)}"


def _retention(topic: plait.TopicInfo) -> str:
    limits = []
    if topic.retention.ms is not None:
        limits.append(show_duration(topic.retention.ms))
    if topic.retention.bytes is not None:
        limits.append(f"{show_limit(topic.retention.bytes)} a partition")
    return (" or ".join(limits) or "forever") + (", compacted" if topic.retention.compaction else "")
