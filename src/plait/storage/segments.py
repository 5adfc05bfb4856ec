"""Segments and their names. The names alone say which files make up the log."""

import re
from collections.abc import Collection
from typing import NamedTuple

from plait.errors import Corrupt
from plait.storage.blocks import TEMPORARY_SUFFIX, Kind

RESTORING_NAME = "restoring"  # a file that is there until a restore has ended
_NAME = re.compile(r"(\d{10})-(\d{10})-(\d{19})-(\d+)\.(journal|run|index)")


class Segment(NamedTuple):
    """A data file with the records from position `start` up to the next segment's start.

    Journal segments are numbered from 0 and have generation 0. The rewrite replaces neighbours
    `first` to `last` with one run of a higher generation, so a gap in the numbers is a lost file.
    """

    first: int
    last: int
    start: int
    generation: int = 0

    @property
    def kind(self) -> Kind:
        return Kind.RUN if self.generation else Kind.JOURNAL

    @property
    def name(self) -> str:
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
    named = {Segment(*map(int, match.groups()[:4])) for match in ours.values()}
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
