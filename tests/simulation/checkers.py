"""Holds a history against the log's promises. But for wasted positions, it knows only what clients do."""

from bisect import bisect_left
from collections import defaultdict
from itertools import accumulate, pairwise

from tests.simulation import topics
from tests.simulation.history import NEVER, History, Scan, Sighting, Write, require

MAX_RECORD_OVERHEAD_BYTES = 100  # with a batch's header and a key
ROUNDING_SECONDS = 0.002


def check(history: History) -> None:
    facts = Facts(history)
    check_writes(facts)
    check_transactions(facts)
    check_real_time(facts)
    check_writers_order(facts)
    check_offsets(facts)
    for scan in history.scans:
        check_scan_contents(facts, scan)
        check_scan_skips_nothing(facts, scan)
        check_trimmed_has_cause(facts, scan)


class Facts:
    """All sightings of each record, merged. `at` is the earliest."""

    def __init__(self, history: History) -> None:
        self.history = history
        self.writes = history.writes
        self.records: dict[bytes, Sighting] = {}
        for new in history.sightings:
            require(new.value in self.writes, "a record was read that nobody wrote", new)
            old = self.records.get(new.value, new)
            pairs = list(zip(old[1:], new[1:], strict=True))
            agree = all(a == b or a is None or b is None for a, b in pairs)
            require(agree, "a record was stored twice, or has moved", old[2:], new[2:], new.value)
            self.records[new.value] = Sighting(old.at, *(b if a is None else a for a, b in pairs))
        placed = [record for record in self.records.values() if record.position is not None]
        self.ordered = sorted(placed, key=lambda record: record.position)
        for a, b in pairwise(self.ordered):
            require(a.position != b.position, "two records have one position", a[2:], b[2:])
        self.possible: dict[str, list[Write]] = defaultdict(list)  # by topic
        self.written: dict[str, list[Write]] = defaultdict(list)  # with the aborted, which take room too
        for write in self.writes.values():
            if write.outcome != "refused":
                self.possible[write.topic].append(write)
            if write.outcome != "refused" or write.transaction is not None:
                self.written[write.topic].append(write)

    def position(self, write: Write) -> int | None:
        record = self.records.get(write.value)
        return record.position if record else None

    def may_be_removed(self, write: Write, at: float) -> bool:
        position = self.position(write) or 0
        if write.topic == topics.AGED:
            age = at - write.began + self.history.clock_spread_seconds
            return age + ROUNDING_SECONDS >= topics.AGE_SECONDS
        if write.topic == topics.CAPPED:
            later = (
                len(other.value) + MAX_RECORD_OVERHEAD_BYTES
                for other in self.written[write.topic]
                if other.began < at and (self.position(other) is None or self.position(other) > position)
            )
            return any(size >= topics.CAP_BYTES for size in accumulate(later))
        return any(
            write.began < removal.ended if removal.below is None else position < removal.below
            for removal in self.history.removals
            if removal.topic == write.topic and removal.began < at
        )

    def must_be_removed(self, record: Sighting, at: float) -> bool:
        return any(
            record.at < removal.began if removal.below is None else record.position < removal.below
            for removal in self.history.removals
            if removal.topic == record.topic and removal.ended < at
        )


def check_writes(facts: Facts) -> None:
    for record in facts.records.values():
        write = facts.writes[record.value]
        require(write.outcome != "refused", "a refused record was stored", write, record[2:])
        for asked, got in (
            (write.topic, record.topic),
            (write.partition, record.partition),
            (write.expect_offset, record.offset),
        ):
            require(None in (asked, got) or asked == got, "a record is not where it was sent", write, record)


def check_transactions(facts: Facts) -> None:
    """Once any of a transaction's records is known, a whole read that begins later has them all."""
    known: dict[int, float] = {}
    for record in facts.records.values():
        if (number := facts.writes[record.value].transaction) is not None:
            known[number] = min(known.get(number, NEVER), record.at)
    whole = [
        s for s in facts.history.scans if s.outcome == "complete" and s.position == 0 and s.below == NEVER
    ]
    for write in facts.writes.values():
        if write.transaction in known and write.value not in facts.records:
            for scan in whole:
                due = scan.covers(write.topic) and scan.began > known[write.transaction]
                excused = not due or facts.may_be_removed(write, scan.ended)
                require(excused, "only a part of a transaction was stored", write, scan)


def check_real_time(facts: Facts) -> None:
    """Whatever began after a position was known comes later in the order, and so does the tail."""
    tails = facts.history.tails
    known = sorted([(r.at, r.position + 1) for r in facts.ordered] + [(t.ended, t.position) for t in tails])
    times = [at for at, _ in known]
    floors = [0, *accumulate((position for _, position in known), max)]
    for record in facts.ordered:
        write = facts.writes[record.value]
        floor = floors[bisect_left(times, write.began)]
        require(record.position >= floor, "an append went before an earlier one", write, record[2:], floor)
    starts = sorted(write.began for writes in facts.possible.values() for write in writes)
    for tail in tails:
        require(tail.position >= floors[bisect_left(times, tail.began)], "the tail went back", tail)
        stored = tail.position - sum(wasted < tail.position for wasted in facts.history.wasted_positions)
        sent = bisect_left(starts, tail.ended)
        require(stored <= sent or not facts.history.dense, "more was stored than was sent", tail)


def check_writers_order(facts: Facts) -> None:
    """A record whose outcome is unknown is exempt: it may arrive after its writer has gone on."""
    last: dict[tuple, Write] = {}
    for write in facts.writes.values():
        if write.outcome == "stored" and facts.position(write) is not None:
            stream = (write.writer, write.topic, write.key, write.partition)
            if before := last.get(stream):
                in_order = facts.position(before) < facts.position(write)
                require(in_order, "a writer's records changed places", before, write)
            last[stream] = write


def check_offsets(facts: Facts) -> None:
    """Offsets rise with positions. That they leave no gaps is checked in each scan."""
    last: dict[tuple, Sighting] = {}
    for record in facts.ordered:
        if record.offset is not None and record.topic != topics.DELETED:
            if before := last.get((record.topic, record.partition)):
                require(before.offset < record.offset, "offsets do not rise", before[2:], record[2:])
            last[record.topic, record.partition] = record


def check_scan_contents(facts: Facts, scan: Scan) -> None:
    position = scan.position or 0
    offsets: dict[tuple, int] = {}
    for record in scan.records:
        wanted = scan.covers(record.topic) and position <= record.position < scan.below
        require(wanted, "a reader got a record out of turn", scan, record[2:])
        removed = facts.must_be_removed(facts.records[record.value], scan.began)
        require(not removed, "a removed record came back", scan, record[2:])
        from_first = record.topic in topics.KEPT and not scan.position and scan.time_ms is None
        expected = offsets.get((record.topic, record.partition), 0 if from_first else record.offset)
        dense = record.offset == expected or (record.topic, record.offset) == (topics.DELETED, 0)
        require(dense or not facts.history.dense, "offsets have a gap", scan, record[2:], expected)
        position, offsets[record.topic, record.partition] = record.position + 1, (record.offset or 0) + 1
    if scan.time_ms is not None and scan.records:
        first = scan.records[0]
        # If no record is late enough, a read begins at the tail; and the one found may be removed at once.
        excused = facts.records[first.value].at > scan.began or set(scan.topics or topics.ALL) - {
            *topics.KEPT
        }
        require(first.timestamp >= scan.time_ms or excused, "a read began too early", scan, first[2:])


def check_scan_skips_nothing(facts: Facts, scan: Scan) -> None:
    """With a final scan of everything, this is also the check that nothing is ever lost."""
    seen = {record.position for record in scan.records}
    last = max(seen, default=-1)
    opened = scan.records[0].at if seen else scan.ended
    strict = scan.position is not None and not scan.skip_removed
    start = min(seen, default=NEVER) if scan.time_ms is not None else scan.position or 0
    for record in facts.ordered:
        if record.position in seen or not scan.covers(record.topic) or record.position >= scan.below:
            continue
        due = record.position < last or (scan.outcome == "complete" and record.at < scan.began)
        timely = scan.time_ms is not None and (record.timestamp or 0) >= scan.time_ms
        if due and (record.position >= start or timely):
            excused = not strict and facts.may_be_removed(facts.writes[record.value], opened)
            require(excused, "a record was lost or skipped", scan, record[2:], facts.writes[record.value])


def check_trimmed_has_cause(facts: Facts, scan: Scan) -> None:
    if scan.outcome == "trimmed":
        cursor = scan.records[-1].position + 1 if scan.records else scan.position or 0
        ahead = (
            write
            for topic in scan.topics or topics.ALL
            for write in facts.written[topic]
            if write.began < scan.ended
            and ((position := facts.position(write)) is None or cursor <= position < scan.below)
        )
        empty = not facts.history.dense and all(record.position != cursor for record in facts.ordered)
        wasted = scan.below == cursor + 1 and (empty or cursor in facts.history.wasted_positions)
        require(
            wasted or any(facts.may_be_removed(w, scan.ended) for w in ahead),
            "Trimmed had no cause",
            scan,
            cursor,
        )
