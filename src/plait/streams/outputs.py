"""What one epoch makes, and what becomes of the rows that fail in it."""

import time
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, TypeVar

import msgspec
import polars as pl

from plait import Error
from plait.streams.rows import (
    FAILURES,
    LOOSE,
    POSITION,
    Frame,
    Row,
    as_dicts,
    as_json,
    json_lines,
    stacked,
    visible,
)

T = TypeVar("T")
OnError = Literal["stop", "dead_letter"]
Reason = Literal["undecodable", "late", "early", "error", "skipped"]

MAX_LETTER_CHARACTERS = 1_000_000
MAX_DETAIL_CHARACTERS = 2000
_OWN_CODE = str(Path(__file__).parent)
_LIBRARIES = (_OWN_CODE, str(Path(pl.__file__).parent))


class JobFailed(Error):
    """A job has stopped at its last commit, so nothing is lost. Mend the cause, and run it again."""


class DeadLetter(msgspec.Struct):
    """`value` is the record as it came if it is undecodable, or else the row as JSON."""

    reason: Reason
    detail: str
    position: int
    value: str | None


class Outputs:
    def __init__(self, on_error: OnError) -> None:
        self.stops = on_error == "stop"
        self.loose: list[Row] = []
        self.records: list[tuple[str, list[bytes], list[bytes | None] | None]] = []  # topic, values, keys
        self.onward: defaultdict[int, list[Frame]] = defaultdict(list)  # by the stage that they go to
        self.letters: list[DeadLetter] = []
        self.counts: Counter[str] = Counter()
        self.user_seconds = 0.0  # spent in the user's functions and expressions

    @contextmanager
    def timing(self) -> Iterator[None]:
        """For a block that calls the user's code."""
        began = time.perf_counter()
        yield
        self.user_seconds += time.perf_counter() - began

    def bury(self, reason: Reason, detail: str, position: int, value: bytes | None, count: int = 1) -> None:
        text = None if value is None else value.decode(errors="backslashreplace")[:MAX_LETTER_CHARACTERS]
        self.letters.append(DeadLetter(reason, detail[:MAX_DETAIL_CHARACTERS], position, text))
        self.counts[reason] += count

    def bury_rows(self, reason: Reason, detail: str, frame: Frame) -> None:
        try:
            values = self.json_lines(frame)
        except FAILURES:  # a column has no form in JSON
            values = [self._shown(row).encode() for row in frame.iter_slices(1)]
        for position, value in zip(frame[POSITION], values, strict=True):
            self.bury(reason, detail, position, value)

    def json_lines(self, frame: Frame) -> list[bytes]:
        return list(map(as_json, self.loose_rows(frame))) if LOOSE in frame else json_lines(visible(frame))

    def loose_rows(self, frame: Frame) -> Iterator[Row]:
        return map(self.loose.__getitem__, frame[LOOSE].to_list())

    def dicts(self, what: str, frame: Frame) -> tuple[Frame, Iterator[Row]]:
        """The rows for a function to keep or change. Any that Python cannot hold, such as year 0, fail."""
        if LOOSE in frame:
            return frame, map(dict, self.loose_rows(frame))
        return self.converted(what, frame, as_dicts)

    def converted(self, what: str, frame: Frame, convert: Callable[[Frame], T]) -> tuple[Frame, T]:
        """The rows that do not fail in this, and what it makes of them."""
        try:
            return frame, convert(frame)
        except FAILURES:
            pass

        def convertible(some: Frame) -> Frame:
            convert(some)
            return some

        if (kept := self.attempt(what, convertible, frame)) is None:
            kept = frame.clear()
        return kept, convert(kept)

    def _shown(self, row: Frame) -> str:
        try:
            return repr(next(self.loose_rows(row) if LOOSE in row else as_dicts(row)))
        except FAILURES:
            return repr({column.name: column.to_physical().to_list()[0] for column in visible(row)})

    def fail(self, what: str, row: Frame, error: BaseException) -> None:
        """The user's code has failed on one row."""
        if self.stops:
            where = f" on the record at position {row[POSITION][0]}" if row[POSITION][0] >= 0 else ""
            raise JobFailed(f"{what} failed{where}:\n{explain(error)}") from error
        self.bury_rows("error", f"{what}: {type(error).__name__}: {error}", row)

    def attempt(self, what: str, work: Callable[[Frame], Frame], frame: Frame) -> Frame | None:
        """Work on whole columns. If that fails, halve the rows until those to blame are found."""
        try:
            return work(frame)
        except FAILURES as error:
            if len(frame) == 1:
                self.fail(what, frame, error)
                return None
        half = len(frame) // 2
        done = [self.attempt(what, work, part) for part in (frame.slice(0, half), frame.slice(half))]
        kept = [part for part in done if part is not None]
        return stacked(kept) if kept else None


def explain(error: BaseException) -> str:
    """The traceback from the user's own code on, if that is in it."""
    entry = error.__traceback__
    while entry and entry.tb_frame.f_code.co_filename.startswith(_LIBRARIES):
        entry = entry.tb_next
    shown = traceback.TracebackException(type(error), error, entry)
    while isinstance(error, Error) and shown.stack and shown.stack[-1].filename.startswith(_OWN_CODE):
        shown.stack.pop()  # its message says all
    return "".join(shown.format(chain=bool(entry))).rstrip()
