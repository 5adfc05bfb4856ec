"""Calls a function with state on each row. The loop is written out for the columns, as `dataclasses` would.

A dict display in the loop itself takes a third less time than any way of making rows beforehand.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import chain
from typing import Any

from plait.streams.rows import Frame, Row, in_lists, visible

_LOOP = """
def loop(function, rows, keep, fail):
    for {values} state, in rows:
        try:
            if (result := function({{{members}}}, state)) is not None:
                keep(result, state)
        except Exception as error:
            fail(error, state)
"""


class Calls:
    """Column `key` is not converted, since each state has its value. Any that cannot be raises here."""

    def __init__(self, frame: Frame, key: str | None) -> None:
        frame = visible(frame)
        key = key if frame.width > 1 else None
        self._loop = _loop(tuple(frame.columns), key)
        self._columns = [in_lists(column) for column in frame.get_columns() if column.name != key]

    def make(
        self,
        function: Callable[[Row, Any], object],
        states: Iterator[Any],
        keep: Callable[[Any, Any], None],
        fail: Callable[[Exception, Any], None],
    ) -> None:
        """`states` has one for each row, and is run to its end."""
        pieces: Iterable[tuple[list[Any], ...]] = zip(*self._columns, strict=True)
        rows = chain.from_iterable(zip(*lists, states, strict=False) for lists in pieces)
        self._loop(function, rows, keep, fail)
        next(states, None)


@lru_cache(256)
def _loop(names: tuple[str, ...], key: str | None) -> Any:
    values = {name: "state.key" if name == key else f"value{number}" for number, name in enumerate(names)}
    source = _LOOP.format(
        values="".join(f"{value}, " for name, value in values.items() if name != key),
        members=", ".join(f"{name!r}: {value}" for name, value in values.items()),
    )
    exec(compile(source, __file__ + " (loop)", "exec"), made := dict[str, Any]())
    return made["loop"]
