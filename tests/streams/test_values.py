"""A function's state comes back as it was, at any depth, or else it is refused."""

from collections import Counter, OrderedDict, defaultdict
from dataclasses import dataclass, field
from datetime import UTC, date, datetime
from decimal import Decimal
from enum import IntEnum, StrEnum
from functools import cached_property
from typing import Any, NamedTuple
from uuid import uuid1
from zoneinfo import ZoneInfo

import polars as pl
import pytest
from msgspec import Struct

from plait.streams import Job, JobFailed, testing
from plait.streams.values import Codec

Level, Colour = IntEnum("Level", "LOW"), StrEnum("Colour", "RED")
NOON = datetime(2026, 1, 1, 12, tzinfo=UTC)


class Pair(NamedTuple):
    left: Any
    right: Any = None


class Packed(Struct):
    item: Any


@dataclass(slots=True)
class Slotted:
    item: Any


@dataclass
class Tally:
    item: Any = None
    total: float = 0
    unseen: list[int] = field(default_factory=list, compare=False)
    undeclared = 0

    @cached_property
    def double(self):
        return 2 * self.total


# Each equals what msgpack makes of it.
LOOKALIKES = [
    *(Counter("a"), defaultdict(int), OrderedDict(a=1), Level.LOW, Colour.RED, bytearray(b"a")),
    *(NOON.astimezone(ZoneInfo("Asia/Tokyo")), {Level.LOW: 1}, {Pair(1): 1}),
]
HOLDERS = [
    (Any, lambda item: item),
    (Any, lambda item: (1, item)),
    (Any, lambda item: {"a": [0, {"b": item}]}),
    (dict[str, list[Any]], lambda item: {"a": [item]}),
    *((kind, kind) for kind in (Pair, Packed, Slotted, Tally)),
]


@pytest.mark.parametrize(("state_type", "hold"), HOLDERS)
def test_a_lookalike_is_refused_wherever_it_is(state_type, hold):
    codec = Codec(state_type)
    for item in [1, "a", [1.5, {"b": None}], NOON, float("nan")]:
        values = [None, hold(item), hold(0)]
        assert repr(codec.decode(codec.encode(values))) == repr(values).replace("total=0", "total=0.0")
    for item in LOOKALIKES:
        with pytest.raises(TypeError, match="come back"):
            codec.encode([None, hold(0), hold(item)])
        with pytest.raises(TypeError, match="come back"):
            codec.encode([hold(0), hold(item)])


def test_what_its_type_would_change_or_drop_is_refused():
    counted = Tally()
    counted.undeclared = 1
    for state_type, value in [(Level, 1), (set[int], {Level.LOW}), (date, "2026-01-01"), (Tally, counted)]:
        with pytest.raises(TypeError, match="come back"):
            Codec(state_type).encode([value])


def test_what_its_type_restores_is_kept():
    cached = Tally(unseen=[1], total=2)
    assert cached.double == 4
    mixed = {*range(20), *"abcdef", None}
    for value in [cached, Level.LOW, mixed, Decimal("1.50"), uuid1(), NOON.date(), bytearray(1)]:
        codec = Codec(type(value))
        assert codec.decode(codec.encode([value])) == [value]


@pytest.mark.parametrize("epoch", [None, 1])
def test_a_nested_counter_stops_the_job_wherever_epochs_end(epoch):
    def count(row, state):
        state.value = state.value or {"words": Counter()}
        state.value["words"][row["word"]] += 1

    job = Job("j")
    job.source("in", schema={"user": pl.String, "word": pl.String}).key_by("user").process(count).sink("out")
    with pytest.raises(JobFailed, match="a Counter would not come back"):
        testing.run(job, [("in", {"user": "u", "word": word}) for word in "ab"], epoch=epoch)
