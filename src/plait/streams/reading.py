"""The first stage: decodes the sources, and keeps their watermarks. Each task has some partitions."""

import math
import zlib
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable, Sequence
from copy import copy
from itertools import chain
from typing import NamedTuple

from msgspec.structs import replace

import plait
from plait.jobs.stored import BEGINNING, DOUBTFUL, END, SOURCES, Cursor, partition_name
from plait.streams.operators import Operator
from plait.streams.shapes import schema_text
from plait.streams.sources import Run, Source
from plait.streams.stages import Context, Epoch, Replica, Stage
from plait.streams.stateful import Process

MAX_EPOCH_BATCHES = 48  # each has about 512 KiB
# The sources stay within this of the stages after them, which bounds what those must hold.
MAX_LEAD_POSITIONS = 500_000

Partition = tuple[str, int]


class Records(NamedTuple):
    """Of one partition, from a batch that ended at `end`. Any below `start` were dealt before."""

    partition: Partition
    batch: plait.Batch
    rows: int
    start: int
    end: int

    @property
    def positions(self) -> Sequence[int]:
        first = self.batch.start
        return (
            range(first, first + self.rows) if self.batch.end - first == self.rows else self.batch.positions
        )


class _Slice(NamedTuple):
    records: Records
    first: int
    stop: int

    def read(self) -> tuple[Sequence[bytes | None], Sequence[int]]:
        """From a copy of the batch, which would keep the values long after their use."""
        span = slice(self.first, self.stop)
        return copy(self.records.batch).values[span], self.records.positions[span]

    def stamps(self) -> Iterable[tuple[int, int | None]]:
        return zip(self.records.positions, copy(self.records.batch).timestamps, strict=True)


Taken = dict[Partition, list[_Slice]]


class _Sample(NamedTuple):
    time: float
    end_offsets: dict[Partition, int]
    peak: int  # of all partitions' watermarks


class SourceStage(Stage[Records]):
    def __init__(self, context: Context) -> None:
        super().__init__(SOURCES, context)
        self._tasks = context.job.tasks[SOURCES]
        self._samples: deque[_Sample] = deque()
        self._starts: dict[Partition, int] = {}
        self._cut_off: dict[Partition, float] = {}  # when each last had no home, or no known end
        self._leading: set[int] = set()
        graph = context.graph
        self._shuffled = [n for n, head in graph.heads.items() if isinstance(head.action, Operator)]
        self._lanes = _lanes(graph.sources.values())
        self._has_functions = any(isinstance(head.action, Process) for head in graph.heads.values())

    def open(self, position: int) -> plait.Reader[plait.Batch]:
        context, start = self.context, position or None
        log, topics, skip = context.board.log, context.job.topics, context.job.guarantee == "gap"
        if context.job.end is None:
            return log.subscribe_batches(*topics, start=start, skip_removed=skip)
        return log.read_batches(*topics, start=start, end=context.job.end, skip_removed=skip)

    def deal(self, batch: plait.Batch, replicas: list[Replica[Records]]) -> None:
        by_group, end = {replica.group: replica for replica in replicas}, batch.end
        for partition, some in batch.by_partition().items():
            if (replica := by_group.get(partition[1] % self._tasks)) and end > replica.read_to:
                replica.held.append(Records(partition, some, len(some), replica.read_to, end))

    def follow(self, replica: Replica[Records]) -> bool:
        position = replica.commit.cursor.position
        if not replica.duty.commits:
            self._leading.discard(replica.group)
            position = max(position, replica.held_from)
        replica.hold_from(position)
        return True

    def forget(self, replica: Replica[Records]) -> None:
        self._leading.discard(replica.group)

    def wants_input(self, replicas: list[Replica[Records]], max_rows: int) -> bool:
        """A standby's share is bounded too, since only its primary's commits make it smaller."""
        leading = [replica for replica in replicas if replica.duty.commits]
        if leading:
            for replica in replicas:
                if not replica.duty.commits and _batches([replica]) > 2 * MAX_EPOCH_BATCHES:
                    replica.hold_from(replica.read_to)
            slowest = min(replica.read_to for replica in leading)
            usable = sum(item.rows for r in leading for item in r.held if item.end <= slowest)
            return usable < max_rows and _batches(leading, slowest) < MAX_EPOCH_BATCHES
        return _batches(replicas) < MAX_EPOCH_BATCHES

    def step(self, epoch: Epoch, replicas: list[Replica[Records]], max_rows: int, *, caught_up: bool) -> None:
        if self._skips(epoch, replicas) or self._is_too_far_ahead(replicas):
            return
        frontier = self._frontier(epoch, replicas, max_rows)
        self._take_sample()
        replicas = [replica for replica in replicas if replica.commit.cursor.position <= frontier]
        cursors = {replica.group: replica.commit.cursor for replica in replicas}
        reached: dict[int, dict[str, int]] = {group: {} for group in cursors}
        taken = _take(replicas, frontier, reached)
        if is_gap := self.context.job.guarantee == "gap":
            topics = self._sources_for(cursors, reached, taken)
            cursors = {group: _counting_in(topics, cursor, epoch) for group, cursor in cursors.items()}
        offsets = {group: cursor.offsets | reached[group] for group, cursor in cursors.items()}
        if is_gap:
            self._report_removed(epoch, cursors, offsets, taken)
        epoch.out.counts["read"] += sum(map(_count, taken.values()))

        marks: dict[int, dict[str, int]] = {group: {} for group in cursors}
        frames = {}
        for node, source in self.context.graph.sources.items():
            known = dict.fromkeys(chain(self._samples[-1].end_offsets, taken))
            mine = [p for p in known if p[0] == source.topic and p[1] % self._tasks in cursors]
            lanes = {p: partition_name(p) + self._lanes[source] for p in mine}
            before = {p: _mark(cursors[p[1] % self._tasks], lanes[p]) for p in mine}
            busy = [p for p in mine if p in taken]
            runs = [_run(taken[p], before[p]) for p in busy]
            frame, after = source.rows(runs, epoch.out, aside=self._has_functions)
            if frame is not None:
                frames[node] = frame
            for partition, mark in (
                (before | dict(zip(busy, after, strict=True))).items() if source.time else ()
            ):
                group = partition[1] % self._tasks
                if partition not in taken:
                    drained = caught_up and not any(replica.held for replica in replicas)
                    mark = max(mark, self._lift(partition, cursors[group], drained=drained))
                marks[group][lanes[partition]] = mark
        self.context.graph.flow(frames, epoch.out)

        for replica in replicas:
            old, mine_now, ids = replica.commit.cursor, marks[replica.group], cursors[replica.group].topic_ids
            watermark = (
                END if frontier == END else max(old.watermark, min(mine_now.values(), default=BEGINNING))
            )
            new = Cursor(
                frontier, frontier, watermark, offsets=offsets[replica.group], marks=mine_now, topic_ids=ids
            )
            if (new.position, new.watermark) != (old.position, old.watermark) or _remade(old, ids):
                epoch.extend(replica.commit, new)

    def _frontier(self, epoch: Epoch, replicas: list[Replica[Records]], max_rows: int) -> int:
        """Where the epoch ends."""
        frontier = min(replica.read_to for replica in replicas)
        held = [
            (item, max(item.start, r.commit.cursor.position))
            for r in replicas
            for item in r.held
            if item.end <= frontier
        ]
        epoch.full = (rows := sum(item.rows for item, _ in held)) >= max_rows
        if rows > 2 * max_rows:
            first = min(item.end for item, _ in held)
            if sum(item.rows for item, _ in held if item.end == first) <= max_rows:
                ends = sorted({item.end for item, _ in held})
                return ends[max(len(ends) * max_rows // rows - 1, 0)]
            left = [p for item, start in held if item.end == first for p in item.positions if p >= start]
            return sorted(left)[max_rows] if len(left) > max_rows else first
        return frontier

    def _is_too_far_ahead(self, replicas: list[Replica[Records]]) -> bool:
        view = self.context.board.view
        behind = [commit.cursor.frontier for stage in self._shuffled for commit in view.of_stage(stage)]
        slowest = min(replica.commit.cursor.frontier for replica in replicas)
        return slowest > min(behind, default=slowest) + MAX_LEAD_POSITIONS

    def _take_sample(self) -> None:
        """The first of the samples is the latest that is `idle_seconds` older than the last, if any is."""
        samples, (time, topics) = self._samples, self.context.topics
        if not samples or samples[-1].time < time:
            partitions = {(topic.name, p.index): p for topic in topics for p in topic.partitions}
            ends = {partition: p.end_offset for partition, p in partitions.items()}
            commits = self.context.board.view.of_stage(SOURCES)
            marks = (mark for commit in commits for mark in commit.cursor.marks.values())
            peak = max((mark for mark in marks if mark != DOUBTFUL), default=BEGINNING)
            samples.append(_Sample(time, ends, peak))
            self._starts = {partition: p.start_offset for partition, p in partitions.items()}
            self._cut_off |= {
                partition: time for partition, p in partitions.items() if p.stale or p.server is None
            }
        while len(samples) > 1 and samples[1].time <= time - self.context.idle_seconds:
            samples.popleft()

    def _lift(self, partition: Partition, cursor: Cursor, *, drained: bool) -> int:
        """A partition that has been silent for a while follows the others, as they were when that began.

        So neither a backlog, nor a burst that reaches one partition before the rest, makes records late.
        """
        first, last = self._samples[0], self._samples[-1]
        end = last.end_offsets.get(partition)
        if end is None or last.time - first.time < self.context.idle_seconds:
            return BEGINNING
        if self._cut_off.get(partition, -math.inf) >= first.time:  # its writers may be waiting
            return BEGINNING
        read = max(cursor.offsets.get(partition_name(partition), 0), self._starts[partition])
        return (
            first.peak if first.end_offsets.get(partition) == end and (drained or read >= end) else BEGINNING
        )

    def _sources_for(
        self, cursors: dict[int, Cursor], reached: dict[int, dict[str, int]], taken: Taken
    ) -> list[plait.TopicInfo]:
        """The latest news of them, unless one may have been made anew."""
        topics = self.context.topics[1]
        in_doubt = any(_remade(cursor, _ids(topics)) for cursor in cursors.values())
        for partition, slices in taken.items():
            group, name = partition[1] % self._tasks, partition_name(partition)
            in_doubt |= reached[group][name] - _count(slices) < cursors[group].offsets.get(name, 0)
        return self.context.board.sources(self.context.job) if in_doubt else topics

    def _report_removed(
        self, epoch: Epoch, cursors: dict[int, Cursor], offsets: dict[int, dict[str, int]], taken: Taken
    ) -> None:
        """With the gap guarantee nothing holds the input, so records may be gone before they are read."""
        for partition, start in self._starts.items():
            cursor = cursors.get(group := partition[1] % self._tasks)
            if cursor and not cursor.position:  # what was gone before the job began is no loss
                offsets[group].setdefault(partition_name(partition), start)
        for partition, slices in taken.items():
            cursor, name = cursors[group := partition[1] % self._tasks], partition_name(partition)
            before = cursor.offsets.get(name, 0)
            if cursor.position and (missing := offsets[group][name] - before - _count(slices)) > 0:
                # Aborted records leave holes too, but do not move the partition's start.
                start = (
                    self.context.board.log.describe_topic(partition[0]).partitions[partition[1]].start_offset
                )
                if (count := min(missing, start - before)) > 0:
                    detail = f"{count} records of {name}, from offset {before} on, were removed unread"
                    epoch.out.bury("skipped", detail, cursor.position, None, count)

    def _skips(self, epoch: Epoch, replicas: list[Replica[Records]]) -> bool:
        """With the gap guarantee, a task whose worker is gone goes on from the tail."""
        context = self.context
        new = [replica for replica in replicas if replica.group not in self._leading]
        alive = {"", context.worker, *context.board.view.workers}
        orphans = [r for r in new if context.job.guarantee == "gap" and r.commit.worker not in alive]
        self._leading.update(replica.group for replica in new if replica not in orphans)
        if not orphans:
            return False
        tail = context.board.log.tail()  # first, so that every record below it is counted
        topics = context.board.sources(context.job)
        if any(p.stale for topic in topics for p in topic.partitions):
            raise plait.Unavailable(
                "no replica says where a source ends, so a gap cannot be counted", "replicas"
            )
        for replica in orphans:
            old = _counting_in(topics, replica.commit.cursor, epoch)
            ends = {
                partition_name((topic.name, p.index)): p.end_offset
                for topic in topics
                for p in topic.partitions
                if p.index % self._tasks == replica.group
            }
            if count := sum(_since(old.offsets.get(name, 0), end) for name, end in ends.items()):
                detail = f"about {count} records of {sorted(ends)}, from position {old.position} up to {tail}"
                epoch.out.bury("skipped", detail, old.position, None, count)
            epoch.extend(replica.commit, replace(old, position=tail, frontier=tail, offsets=ends))
        return True


def _take(replicas: list[Replica[Records]], frontier: int, offsets: dict[int, dict[str, int]]) -> Taken:
    """The records that each partition has for the epoch. It notes the offsets that follow them."""
    taken: Taken = defaultdict(list)
    for replica in replicas:
        start = replica.commit.cursor.position
        for item in replica.held:
            positions = item.positions
            first, stop = bisect_left(positions, max(start, item.start)), bisect_left(positions, frontier)
            if first < stop:
                taken[item.partition].append(_Slice(item, first, stop))
                following = item.batch.next_offsets()[item.partition] - (item.rows - stop)
                offsets[replica.group][partition_name(item.partition)] = following
    return dict(taken)


def _run(slices: list[_Slice], mark: int) -> Run:
    return Run(map(_Slice.read, slices), mark, chain.from_iterable(map(_Slice.stamps, slices)))


def _count(slices: list[_Slice]) -> int:
    return sum(piece.stop - piece.first for piece in slices)


def _ids(topics: list[plait.TopicInfo]) -> dict[str, int]:
    return {topic.name: topic.id for topic in topics}


def _remade(cursor: Cursor, ids: dict[str, int]) -> list[str]:
    return [name for name, known in cursor.topic_ids.items() if known != ids.get(name, known)]


def _counting_in(topics: list[plait.TopicInfo], cursor: Cursor, epoch: Epoch) -> Cursor:
    """Without its offsets in any source that has since been made anew, of which a letter tells."""
    ids, offsets = _ids(topics), cursor.offsets
    for name in _remade(cursor, ids):
        if gone := {p: offset for p, offset in offsets.items() if p.rpartition("/")[0] == name}:
            detail = f"{name} was deleted, with any records that it had from these offsets on: {gone}"
            epoch.out.bury("skipped", detail, cursor.position, None, 0)
            offsets = {p: offset for p, offset in offsets.items() if p not in gone}
    return replace(cursor, offsets=offsets, topic_ids=ids)


def _since(offset: int, end: int) -> int:
    """How many records a partition has from an offset on.

    If it ends sooner, its topic was made anew. A cursor that 0.2.3 stored has no `topic_ids` to tell that.
    """
    return end - offset if offset <= end else end


def _batches(replicas: list[Replica[Records]], below: int = END) -> int:
    return len({item.end for replica in replicas for item in replica.held if item.end <= below})


def _lanes(sources: Collection[Source]) -> dict[Source, str]:
    """What follows a partition's name in that of its watermark. Sources share one only if they read alike."""
    lanes = {source: f"/{source.time and source.time.name}/{source.lateness}" for source in sources}
    users = Counter((source.topic, lane) for source, lane in lanes.items())
    for s in sources:
        if s.time and users[s.topic, lanes[s]] > 1:
            rest = schema_text(s.schema), sorted(s.optional), s.time.unit, s.max_ahead
            lanes[s] += f"/{zlib.crc32(repr(rest).encode())}"
    return lanes


def _mark(cursor: Cursor, lane: str) -> int:
    return cursor.marks.get(lane, cursor.watermark)
