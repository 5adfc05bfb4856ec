"""Deduplication, and the user's own functions with state and timers for each key."""

from bisect import insort
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import deepcopy
from functools import partial
from itertools import count, repeat
from operator import itemgetter
from typing import Any

import polars as pl
from msgspec import msgpack

from plait import Invalid
from plait.jobs.stored import BEGINNING, END
from plait.streams.calling import Calls
from plait.streams.operators import Operator, Result, on_time
from plait.streams.outputs import JobFailed, Outputs, explain
from plait.streams.rows import (
    DUE,
    HASH,
    KEY,
    MARK,
    NEVER,
    POSITION,
    RESERVED,
    SCALARS,
    TIME,
    Frame,
    Row,
    integers,
    items,
    keyed,
    places,
    stacked,
    without,
)
from plait.streams.state import Table
from plait.streams.steps import as_rows, from_rows, named
from plait.streams.times import in_words
from plait.streams.values import Codec

_VALUE, _TIMERS, _EXPIRY = (RESERVED + name for name in ("value", "timers", "expiry"))
_NO_TIME = "the stream has no event time; give its source a `time` column"
_encode = msgpack.Encoder().encode

Made = Row | Iterable[Row] | None
_Snapshot = tuple[Any, bytes | None, list[int] | None]  # a value, its encoding if it can change, and timers


class Deduplication(Operator):
    """A row repeats its key unless it comes `within` or more after the newest earlier row of that key."""

    def __init__(self, keys: Sequence[str], within: int | None) -> None:
        super().__init__(f"deduplication by {list(keys)} within {within and in_words(within)}")
        self._keys, self._within = keys, within

    def prepare(self, side: int, frame: Frame, out: Outputs) -> Frame | None:
        return keyed(frame if self._within is None else on_time(frame, out), self._keys)

    def take(self, table: Table, frame: Frame, out: Outputs) -> Result:
        seen = self._seen(table, frame)
        until = seen.select(pl.col(DUE).cum_max().shift().over(KEY)).to_series().tail(len(frame))
        is_new = until.is_null() if self._within is None else (frame[TIME] >= until).fill_null(True)
        return table.add(seen.group_by(KEY, HASH).max()), without(frame, KEY, HASH).filter(is_new)

    def absorb(self, table: Table, frame: Frame) -> Table:
        return table.add(self._seen(table, frame).group_by(KEY, HASH).max())

    def _seen(self, table: Table, frame: Frame) -> Frame:
        """When these rows' keys are due: first by the state, and then by each row."""
        due = pl.lit(NEVER) if self._within is None else pl.col(TIME) + self._within
        seen, known = frame.select(KEY, HASH, due.alias(DUE)), table.find(frame)
        return seen if known is None else stacked([known, seen])


class State:
    """What a function keeps for one key. Times are event times, in Unix milliseconds."""

    __slots__ = ("_expiry", "_passed", "_time", "_timers", "key", "value")

    def __init__(
        self, key: Any, value: Any = None, timers: list[int] | None = None, expiry: int = NEVER
    ) -> None:
        self.key = key  # a tuple, if it has several columns
        self.value = value  # anything that msgspec can encode; None, to keep nothing
        self._timers = timers
        self._expiry = expiry
        self._time: int | None = None
        self._passed = BEGINNING  # the watermark, as this key has seen it

    @property
    def time(self) -> int:
        """That of the row or timer in hand."""
        if self._time is None:
            raise Invalid(_NO_TIME)
        return self._time // 1000

    def set_timer(self, time: int) -> None:
        """Have `on_timer` called once the watermark reaches this time. If it has already, then just after."""
        if self._time is None:
            raise Invalid(_NO_TIME)
        if not BEGINNING < (due := round(time * 1000)) < END:
            raise Invalid(f"a timer's time is in Unix milliseconds, and {time} is out of range")
        due, self._timers = max(due, self._passed + 1), self._timers or []
        if due not in self._timers:
            insort(self._timers, due)

    def cancel_timers(self) -> None:
        self._timers = None

    def _keep_for(self, ttl: int) -> None:
        assert self._time is not None
        if self._expiry == NEVER or self._expiry < self._time + ttl:
            self._expiry = self._time + ttl


class Process(Operator):
    """A key's timers fire before any row of it whose mark has reached them, wherever epochs happen to end."""

    replayable = False

    def __init__(
        self,
        keys: Sequence[str],
        function: Callable[[Row, State], Made],
        on_timer: Callable[[State], Made] | None,
        ttl: int | None,
        state_type: Any,
        schema: pl.Schema | None,
        *,
        timed: bool,
    ) -> None:
        super().__init__(f"a function with state by {list(keys)}")
        self._keys, self._function, self._on_timer, self._ttl = list(keys), function, on_timer, ttl
        self._schema, self._timed = schema, timed
        self._codec = Codec(state_type)
        self._what = named("process", function)

    def prepare(self, side: int, frame: Frame, out: Outputs) -> Frame | None:
        return keyed(on_time(frame, out, pl.lit(False)) if self._timed else frame, self._keys)

    def take(self, table: Table, frame: Frame, out: Outputs) -> Result:
        key = self._keys[0] if len(self._keys) == 1 and frame[self._keys[0]].dtype == pl.String else None
        frame, calls = out.converted(self._what, frame, partial(Calls, key=key))
        if not len(frame):
            return table, None
        holders, states = self._load_or_make(table, frame)
        numbers = places(frame[KEY], holders[KEY]).to_list()
        owners = iter(itemgetter(*numbers)(states) if len(numbers) > 1 else [states[numbers[0]]])
        # The row in hand is number `last - left()`. Counting them all would cost more than asking for some.
        last, left = len(frame) - 1, owners.__length_hint__  # type: ignore[union-attr]
        before: _Snapshot | None = None
        failed = -1  # the last row that did
        made: list[Row] = []
        origins: list[int] = []
        timer_times: dict[int, int] = {}  # by the number of a row that a timer made

        def in_time() -> Iterator[State]:
            """Each row's state, brought up to the row's time."""
            marks: Iterable[int] = repeat(BEGINNING)
            if self._ttl or self._on_timer:
                marks = items(frame[MARK].fill_null(frame[TIME]))  # a row without one came as time passed
            watermark, ttl = table.watermark, self._ttl
            for number, state, time, mark in zip(count(), owners, items(frame[TIME]), marks):
                if state._timers or state._expiry <= mark:
                    for due, fired in self._pass_time(state, mark, frame, number, out):
                        timer_times[len(made)] = due
                        made.append(fired)
                        origins.append(number)
                state._time, state._passed = time, mark if mark > watermark else watermark
                if ttl and state.value is None and not state._timers:
                    state._expiry = NEVER  # as after the end of an epoch, which stores nothing for it
                yield state
                if ttl and failed != number:
                    state._keep_for(ttl)

        def undoable(states: Iterator[State]) -> Iterator[State]:
            nonlocal before
            for state in states:
                before = self._snapshot(state)
                yield state

        def keep(result: Row | Iterable[Row], state: State) -> None:
            if type(result) is dict:
                made.append(result if _is_fixed(state.value) else _detached(result))
                origins.append(last - left())
            else:
                made.extend(several := _own_rows(result))
                origins.extend([last - left()] * len(several))

        def fail(error: Exception, state: State) -> None:
            nonlocal failed
            self._restore(state, before)
            out.fail(self._what, frame.slice(failed := last - left(), 1), error)

        each = in_time() if self._timed else owners
        with out.timing():
            calls.make(self._function, each if out.stops else undoable(each), keep, fail)
        sources = without(frame, KEY, HASH)[pl.Series(origins, dtype=pl.UInt32)]
        if timer_times:
            sources = sources.with_columns(
                sources[TIME].scatter(list(timer_times), list(timer_times.values())),
                sources[MARK].scatter(list(timer_times), None),
            )
        saved = self._saved(holders, states, table.watermark)
        return table.add(saved), from_rows(self._what, made, sources, self._schema, out)

    def fire(self, table: Table, watermark: int, out: Outputs) -> Result:
        if (due := table.due(watermark)) is None:
            return table, None
        due = due.with_columns(pl.lit(-1, pl.Int64).alias(POSITION))
        states = self._load(due)
        with out.timing():
            fired = [
                (time, number, row)
                for number, state in enumerate(states)
                for time, row in self._pass_time(state, watermark, due, number, out)
            ]
        fired.sort(key=lambda entry: entry[0])
        sources = due.select(*self._keys, POSITION)[pl.Series([n for _, n, _ in fired], dtype=pl.UInt32)]
        sources = sources.hstack([integers(TIME, [time for time, _, _ in fired])])
        result = from_rows(self._what, [row for _, _, row in fired], sources, self._schema, out)
        saved = self._saved(due.select(KEY, HASH, *self._keys), states, watermark)
        return table.add(saved), None if result is None else result.drop(POSITION)

    def _pass_time(
        self, state: State, watermark: int, frame: Frame, number: int, out: Outputs
    ) -> list[tuple[int, Row]]:
        """At the end of the input, a timer that is set by another does not fire: that might never stop."""
        fired: list[tuple[int, Row]] = []
        last = min(watermark, state._timers[-1]) if state._timers and watermark == END else watermark
        while state._timers and (due := state._timers[0]) <= last:
            if self._on_timer is None:
                raise JobFailed(f"{self._what} has set a timer, but was given no `on_timer`")
            del state._timers[0]
            if state._expiry < due:
                state.value, state._expiry = None, NEVER
            state._time = state._passed = due
            before = None if out.stops else self._snapshot(state)
            try:
                result = self._on_timer(state)
                fired += [] if result is None else [(due, row) for row in _own_rows(result)]
            except Exception as error:
                self._restore(state, before)
                what = f"{named('on_timer', self._on_timer)} for key {state.key!r}"
                out.fail(what, frame.slice(number, 1), error)
            if self._ttl and state._expiry == NEVER and state.value is not None:
                state._keep_for(self._ttl)
        if state._expiry <= watermark:
            state.value, state._expiry = None, NEVER
        return fired

    def _snapshot(self, state: State) -> _Snapshot:
        """A function may change the value in place before it fails."""
        value = state.value
        packed = None if type(value) in SCALARS else self._encoded([value])[0]
        return value, packed, state._timers.copy() if state._timers else None

    def _restore(self, state: State, snapshot: _Snapshot | None) -> None:
        if snapshot:
            value, packed, state._timers = snapshot
            state.value = value if packed is None else self._codec.decode([packed])[0]

    def _encoded(self, values: list[Any]) -> list[bytes]:
        try:
            return self._codec.encode(values)
        except Exception as error:
            raise JobFailed(f"{self._what} keeps a state that cannot be stored:\n{explain(error)}") from error

    def _keys_of(self, frame: Frame) -> list[Any]:
        return frame[self._keys[0]].to_list() if len(self._keys) == 1 else frame.select(self._keys).rows()

    def _load_or_make(self, table: Table, frame: Frame) -> tuple[Frame, list[State]]:
        """A row for each key that these rows have, and its state."""
        columns = [KEY, HASH, *self._keys]
        firsts = frame[columns] if len(frame) == 1 else frame[columns][frame[KEY].arg_unique()]
        if (known := table.find(firsts)) is None:
            return firsts, list(map(State, self._keys_of(firsts)))
        holders = stacked([known[columns], firsts])
        holders = holders[holders[KEY].arg_unique()]
        return holders, [*self._load(known), *map(State, self._keys_of(holders.slice(len(known))))]

    def _load(self, known: Frame) -> list[State]:
        try:
            values = self._codec.decode(known[_VALUE].to_list())
        except ValueError as error:
            raise JobFailed(
                f"{self._what}: the stored state does not fit its `state_type`: {error}"
            ) from None
        packed = known[_TIMERS]
        timers = [data and msgpack.decode(data) for data in packed.to_list()]
        return list(map(State, self._keys_of(known), values, timers, known[_EXPIRY].to_list()))

    def _saved(self, holders: Frame, states: list[State], watermark: int) -> Frame:
        """`holders` has a row for each state, in their order."""
        encoded = self._encoded([state.value for state in states])
        due = [
            max(min(state._timers[0], state._expiry), watermark + 1)
            if state._timers
            else (BEGINNING if state.value is None else state._expiry)
            for state in states
        ]
        return holders.hstack(
            [
                pl.Series(_VALUE, encoded, pl.Binary),
                pl.Series(_TIMERS, [_encode(s._timers) if s._timers else None for s in states], pl.Binary),
                integers(_EXPIRY, [state._expiry for state in states]),
                integers(DUE, due),
            ]
        )


def _is_fixed(value: Any) -> bool:
    """Whether nothing in it can change."""
    if type(value) is not tuple:
        return type(value) in SCALARS
    try:
        hash(value)
    except TypeError:
        return False
    return True


def _detached(row: Any) -> Any:
    """A result may hold a part of the state, or be it, and the next row would then change it too."""
    return row.copy() if type(row) is dict and SCALARS.issuperset(map(type, row.values())) else deepcopy(row)


def _own_rows(result: Row | Iterable[Row]) -> list[Row]:
    return list(map(_detached, as_rows(result)))
