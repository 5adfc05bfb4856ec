"""Segments and their names. The names alone say which files make up the log."""

import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from plait.errors import Corrupt
from plait.storage.blocks import TEMPORARY_SUFFIX, Kind

RESTORING_NAME = "restoring"  # a file that is there until a restore has ended
_NUMBER = "[0-9a-f]{16}"
_COLD = re.compile(rf"-({_NUMBER})\.cold")
_NAME = re.compile(rf"(\d{{10}})-(\d{{10}})-(\d{{19}})-(\d+)(?:\.journal|\.run|\.index|{_COLD.pattern})")


class Segment(NamedTuple):
    """A data file with the records from position `start` up to the next segment's start.

    Journal segments are numbered from 0 and have generation 0. The rewrite replaces neighbours
    `first` to `last` with one run of a higher generation, so a gap in the numbers is a lost file.
    The file of a cold segment is a stub, and `cold` is the random number of its parts in the bucket.
    """

    first: int
    last: int
    start: int
    generation: int = 0
    cold: int = 0

    @property
    def kind(self) -> Kind:
        return Kind.STUB if self.cold else Kind.RUN if self.generation else Kind.JOURNAL

    @property
    def name(self) -> str:
        if self.cold:
            return f"{self._stem}-{self.cold:016x}.cold"
        return f"{self._stem}.{'run' if self.generation else 'journal'}"

    @property
    def index_name(self) -> str:
        return f"{self._stem}.index"

    @property
    def _stem(self) -> str:
        return f"{self.first:010}-{self.last:010}-{self.start:019}-{self.generation}"


def survey(names: Collection[str]) -> tuple[list[Segment], list[str]]:
    """The segments of the log in order, and the files that a crash left behind."""
    if RESTORING_NAME in names:
        raise Corrupt("the data directory holds an unfinished restore; delete its files, and restore again")
    ours = {name: match for name in names if (match := _NAME.fullmatch(name.removesuffix(TEMPORARY_SUFFIX)))}
    named = set(map(_segment, ours.values()))
    segments: list[Segment] = []
    expected = 0
    for segment in sorted(named, key=lambda segment: (segment.first, -segment.generation)):
        if segment.name not in ours or segment.last < expected:
            continue
        if segment.first != expected:
            raise Corrupt(f"the file of segment {expected} is missing; it belongs before {segment.name}")
        segments.append(segment)
        expected = segment.last + 1
    if segments and segments[-1].generation:
        raise Corrupt(f"journal segment {expected} is missing; it belongs after {segments[-1].name}")
    needed = {name for segment in segments for name in (segment.name, segment.index_name)}
    return segments, sorted(ours.keys() - needed)


def cold_number(text: str) -> int:
    """0 if it is none."""
    return int(text, 16) if re.fullmatch(_NUMBER, text) else 0


def cold_numbers(names: Iterable[str]) -> set[int]:
    """Of all stubs, whatever their store."""
    return {int(match[1], 16) for name in names if (match := _COLD.search(name))}


def _segment(match: re.Match[str]) -> Segment:
    first, last, start, generation = map(int, match.groups()[:4])
    return Segment(first, last, start, generation, cold_number(match[5] or ""))
