"""Holds a history to the log's promises. It knows nothing of Plait's workings."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate

from tests.cluster.nemesis.history import History, Read, Seen

Violation = tuple[str, str]  # its kind, and an example
EXAMPLES_OF_A_KIND = 3


def report(history: History) -> bool:
    """Returns whether the history is sound."""
    outcomes = Counter(append.outcome for append in history.appends)
    if outcomes:
        print(
            f"appends: {outcomes['acknowledged']} acknowledged, {outcomes['refused']} refused,"
            f" {outcomes['unknown']} unknown; {sum(read.finished for read in history.reads)} reads,"
            f" {len(history.tails)} tails, {len(history.final_reads)} final reads"
        )
    kinds: Counter[str] = Counter()
    for kind, example in violations(history):
        kinds[kind] += 1
        if kinds[kind] <= EXAMPLES_OF_A_KIND:
            print(f"VIOLATION {kind}: {example}")
    print(f"violations: {dict(kinds) or 'none'}")
    return not kinds


def violations(history: History) -> Iterator[Violation]:
    yield from (("failure", text) for text in history.failures)
    yield from (("no progress", text) for text in history.stalls)
    yield from (("fork", text) for text in history.forks)
    if history.judged:
        return
    if history.final_reads or not history.topics:
        history = _without_gaps(history) if history.topics else history
        yield from _agreement(history)
    if not history.final_reads:
        yield "no progress", "no server gave the whole log at the end"
        return
    log = history.final_reads[0].records
    stored = {record.value: record for record in log}
    yield from _contents(history, log, stored)
    yield from _key_order(history, stored)
    yield from _real_time(history, log, stored)


def _without_gaps(history: History) -> History:
    """Renumbers positions as if its topics were alone in the log. One that no record has becomes -1."""
    positions = sorted(record.position for record in history.final_reads[0].records)
    ranks = {None: None} | {position: rank for rank, position in enumerate(positions)}

    def renumber(read: Read) -> Read:
        records = [record._replace(position=ranks.get(record.position, -1)) for record in read.records]
        return replace(read, start=bisect_left(positions, read.start), records=records)

    return replace(
        history,
        appends=[replace(append, position=ranks.get(append.position, -1)) for append in history.appends],
        reads=list(map(renumber, history.reads)),
        final_reads=list(map(renumber, history.final_reads)),
        tails=[replace(tail, position=bisect_left(positions, tail.position)) for tail in history.tails],
    )


def _agreement(history: History) -> Iterator[Violation]:
    """This needs no final read, so it also judges a cluster that has halted."""
    seen: dict[int, tuple[str, Seen]] = {}
    for read in (*history.final_reads, *history.reads):
        for expected, record in enumerate(read.records, read.start):
            if record.position != expected:
                yield "skipped", f"{read.reader} got position {record.position} in place of {expected}"
                break
            reader, first = seen.setdefault(record.position, (read.reader, record))
            if first != record:
                yield "disagreement", f"{reader} read {first}, but {read.reader} read {record}"
    values = {position: record.value for position, (_, record) in seen.items()}
    for append in history.appends:
        if append.position is not None and values.setdefault(append.position, append.value) != append.value:
            yield "disagreement", f"{values[append.position]!r} has the position of {append}"


def _contents(history: History, log: list[Seen], stored: dict[bytes, Seen]) -> Iterator[Violation]:
    sent = {(append.topic, append.key, append.value) for append in history.appends}
    offsets: Counter[tuple[str, int]] = Counter()
    for record in log:
        if stored[record.value] is not record:
            yield "duplicate", f"{record} is also at position {stored[record.value].position}"
        if (record.topic, record.key, record.value) not in sent:
            yield "phantom", f"nobody sent {record}"
        if record.offset != (due := offsets[record.topic, record.partition]):
            yield "offsets", f"{record} should have offset {due}"
        offsets[record.topic, record.partition] = record.offset + 1
    for append in history.appends:
        record = stored.get(append.value)
        if append.outcome == "refused" and record:
            yield "refused but stored", f"{append} is at position {record.position}"
        elif append.outcome == "acknowledged":
            if not record:
                yield "lost", str(append)
            elif append.position not in (None, record.position) or not _is_at(append.place, record):
                yield "moved", f"{append} is stored as {record}"
    if history.fetched is not None:
        for odd in history.fetched ^ {(r.topic, r.partition, r.offset, r.value) for r in log}:
            yield "disagreement", f"Kafka's consumer and Plait's reader differ on {odd}"


def _key_order(history: History, stored: dict[bytes, Seen]) -> Iterator[Violation]:
    """An append that was given up on may land at any later time, so it holds back none after it."""
    floors: dict[tuple[str, str, bytes], int] = {}
    for append in history.appends:
        if record := stored.get(append.value):
            lane = append.writer, append.topic, append.key
            if record.position < floors.get(lane, 0):
                yield "key order", f"{append} overtook the record at position {floors[lane]}"
            if append.outcome == "acknowledged":
                floors[lane] = record.position


def _real_time(history: History, log: list[Seen], stored: dict[bytes, Seen]) -> Iterator[Violation]:
    """Whatever returns proves that the log had some length. Nothing that begins later may find it shorter."""
    proofs: list[tuple[float, int, str]] = []
    claims: list[tuple[float, int, str, object]] = []
    for append in history.appends:
        if record := stored.get(append.value):
            claims.append((append.began, record.position, "real-time order", append))
            if append.outcome == "acknowledged":
                proofs.append((append.ended, record.position + 1, append.writer))
    for read in (*history.reads, *history.final_reads):
        end = read.start + len(read.records)
        if read.records:
            proofs.append((read.ended, end, read.reader))
        if read.finished:
            claims.append((read.began, end, "stale read", f"a read by {read.reader}"))
    for tail in history.tails:
        proofs.append((tail.ended, tail.position, tail.reader))
        claims.append((tail.began, tail.position, "stale tail", tail))

    proofs.sort()
    times = [time for time, _, _ in proofs]
    longest = list(accumulate((proof[1:] for proof in proofs), max, initial=(0, "")))
    for began, length, kind, what in claims:
        known, witness = longest[bisect_left(times, began)]
        if length < known:
            yield kind, f"{what} found the log {length} long, after {witness} had found it {known} long"
    if longest[-1][0] > len(log):
        yield "lost", f"{longest[-1][1]} found the log {longest[-1][0]} long, but it ends at {len(log)}"


def _is_at(place: tuple[int, int | None] | None, record: Seen) -> bool:
    """librdkafka gives no offset for a batch in doubt that it takes as acknowledged by the next one."""
    return place in ((record.partition, record.offset), (record.partition, None))
