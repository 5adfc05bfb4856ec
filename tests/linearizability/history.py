"""What clients asked of objects and were told. Times are nanoseconds of one monotonic clock."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from random import Random
from typing import Literal

from msgspec import Struct

from plait.errors import Conflict, Unavailable


class Call(Struct):
    """`model` says what kind of thing its `subject` is. A call that was refused must have had no effect."""

    id: int
    model: str
    subject: str
    action: str
    args: list[int]
    began: int
    ended: int | None = None
    result: list[int] | None = None
    outcome: Literal["unknown", "done", "refused"] = "unknown"


class Recorder:
    """`save` gets a call before it is made and whenever it changes, so that a crash loses none."""

    def __init__(self, random: Random, clock: Callable[[], float], save: Callable[[Call], object]) -> None:
        self.save = save
        self._random = random
        self._clock = clock

    def now(self) -> int:
        return round(self._clock() * 1e9)

    def unique(self) -> int:
        return self._random.getrandbits(60) + 1

    def begin(self, model: str, subject: str, action: str, *args: int) -> Call:
        return Call(self.unique(), model, subject, action, list(args), self.now())

    def note(self, model: str, subject: str, action: str, *args: int) -> None:
        with self.calling(model, subject, action, *args):
            pass

    @contextmanager
    def calling(self, model: str, subject: str, action: str, *args: int) -> Iterator[Call]:
        self.save(call := self.begin(model, subject, action, *args))
        try:
            yield call
        except (Unavailable, Conflict):
            call.outcome = "refused"
            self.save(call)
            raise
        self.finish(call, *call.result or ())

    def finish(self, call: Call, *result: int) -> None:
        call.outcome, call.ended, call.result = "done", self.now(), list(map(int, result))
        self.save(call)
