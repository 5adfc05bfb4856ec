"""The calls that describe a job. Each checks what it can at once, so a mistake is found before the start."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from inspect import iscoroutinefunction
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import polars as pl

from plait import Error, Invalid, check_topic_name
from plait.streams import steps
from plait.streams.agg import Aggregate
from plait.streams.graph import Graph, Node
from plait.streams.joins import IntervalJoin, Side, TableJoin
from plait.streams.operators import Operator
from plait.streams.outputs import Outputs
from plait.streams.rows import FAILURES, RESERVED, Frame, Row, blank, visible
from plait.streams.sinks import CallbackSink, ParquetSink, SqlSink, TopicSink
from plait.streams.stateful import Deduplication, Made, Process, State
from plait.streams.times import SECOND, Duration, TimeColumn, microseconds
from plait.streams.windows import END_COLUMN, START_COLUMN, FixedWindows, Sessions

MAX_WINDOWS_PER_ROW = 10_000

Schema = Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Stream:
    """Rows, in the log's order. Use one twice to branch. `schema` is None where a function has hidden it."""

    _graph: Graph
    _node: Node
    schema: pl.Schema | None
    _time: TimeColumn | None

    def select(self, *columns: str | pl.Expr, **named: pl.Expr) -> "Stream":
        _check_by_row("select", [*columns, *named.values()])
        return self._columnar("select", steps.projection(lambda frame: frame.select(*columns, **named)))

    def with_columns(self, *columns: pl.Expr, **named: pl.Expr) -> "Stream":
        _check_by_row("with_columns", [*columns, *named.values()])
        work = steps.projection(lambda frame: frame.with_columns(*columns, **named))
        return self._columnar("with_columns", work)

    def filter(self, condition: pl.Expr | Callable[[Row], object]) -> "Stream":
        if isinstance(condition, pl.Expr):
            _check_by_row("filter", [condition])
            return self._columnar("filter", steps.selection(condition))
        return self._then(steps.PerRow("filter", _function("filter", condition), None), self.schema)

    def map(self, function: Callable[[Row], Row], *, schema: Schema | None = None) -> "Stream":
        """The function takes a row as a dict, and returns one. Without `schema`, types are inferred."""
        known = as_schema(schema)
        return self._then(steps.PerRow("map", _function("map", function), known), known)

    def flat_map(self, function: Callable[[Row], Made], *, schema: Schema | None = None) -> "Stream":
        """Like `map`, but the function returns or yields any number of rows."""
        known = as_schema(schema)
        return self._then(steps.PerRow("flat_map", _function("flat_map", function), known), known)

    def map_batches(self, function: Callable[[Frame], Frame], *, schema: Schema | None = None) -> "Stream":
        """The function takes and returns a Polars DataFrame. Where batches begin and end is arbitrary."""
        known = as_schema(schema)
        work = steps.in_batches(_function("map_batches", function), self._time, known)
        return self._then(steps.Columnar(steps.named("map_batches", function), work), known)

    def union(self, *others: "Stream") -> "Stream":
        """Merged in the log's order. A column that some of them lack is null in their rows."""
        streams = [self, *map(self._of_this_job, others)]
        frames = [Frame(schema=stream.schema) for stream in streams if stream.schema is not None]
        with _checking("union"):
            schema = pl.concat(frames, how="diagonal_relaxed").schema if len(frames) == len(streams) else None
        node = self._graph.add(None, *(stream._node for stream in streams))
        return Stream(self._graph, node, schema, self._time if all(s._time for s in streams) else None)

    def branch(self, condition: pl.Expr) -> tuple["Stream", "Stream"]:
        """The rows for which it is true, and all the others."""
        if not isinstance(condition, pl.Expr):
            raise Invalid("branch takes a Polars expression; `map` can put a function's verdict in a column")
        return self.filter(condition), self.filter(~condition.fill_null(False))

    def key_by(self, *columns: str) -> "KeyedStream":
        if not columns or not all(isinstance(column, str) for column in columns):
            raise Invalid("key_by takes the names of one or more columns; `with_columns` can compute one")
        self._check_columns("key_by", columns)
        return KeyedStream(self, columns)

    def window(self, size: Duration, *, every: Duration | None = None) -> "Windowed":
        """Over all rows, whatever their keys."""
        return KeyedStream(self, ()).window(size, every=every)

    def sink(self, topic: str, *, key: str | None = None) -> None:
        """Append each row to a topic as JSON. The column `key`, as text, is the record's key."""
        self._check_columns("sink", [] if key is None else [key])
        check_topic_name(topic)
        self._graph.add(TopicSink(topic, key), self._node)

    def sink_parquet(self, directory: str | PathLike[str], *, every: Duration = "10s") -> None:
        """Write a file this often, exactly once. Every worker must see the same directory."""
        seconds = microseconds("every", every, may_be_zero=True) / SECOND
        self._graph.add(ParquetSink(Path(directory), seconds), self._node)

    def sink_sql(self, url: str, table: str) -> None:
        """Insert rows, exactly once, at sqlite:///PATH or postgresql://... The table is made if need be."""
        self._graph.add(SqlSink(url, table), self._node)

    def sink_callback(self, function: Callable[[Row], object]) -> None:
        """Call it with each row, at least once: after a failure, some rows may come again."""
        self._graph.add(CallbackSink(_function("sink_callback", function)), self._node)

    def _then(self, action: steps.Step | Operator, schema: pl.Schema | None, *others: "Stream") -> "Stream":
        node = self._graph.add(action, self._node, *(other._node for other in others))
        return replace(self, _node=node, schema=schema)

    def _columnar(self, what: str, work: steps.Work) -> "Stream":
        schema = None
        if self.schema is not None:
            with _checking(what):
                schema = visible(work(blank(self.schema, timed=bool(self._time)))).schema
        return self._then(steps.Columnar(what, work), schema)

    def _check_columns(self, what: str, columns: Iterable[str]) -> None:
        for column in columns:
            if self.schema is not None and column not in self.schema:
                raise Invalid(f"{what}: there is no column {column!r}, only {self.schema.names()}")
            if self.schema is not None and self.schema[column].is_nested():
                raise Invalid(f"{what}: column {column!r} is nested, so it cannot be a key")

    def _timed(self, what: str) -> TimeColumn:
        if self._time is None:
            raise Invalid(f"{what} needs event time: give every source before it a `time` column")
        return self._time

    def _of_this_job(self, other: "Stream") -> "Stream":
        if not isinstance(other, Stream) or other._graph is not self._graph:
            raise Invalid("a stream can meet only another stream of the same job")
        return other


@dataclass(frozen=True, eq=False)
class KeyedStream:
    """All the rows of one key meet in one place."""

    _stream: Stream
    _keys: tuple[str, ...]

    def window(self, size: Duration, *, every: Duration | None = None) -> "Windowed":
        """Tumbling windows; or with `every`, sliding ones. They are aligned to the Unix epoch."""
        time = self._stream._timed("a window")
        length = microseconds("a window's size", size)
        step = length if every is None else microseconds("every", every)
        time.check_fits("a window's size", length)
        time.check_fits("every", step)
        if not step <= length <= step * MAX_WINDOWS_PER_ROW:
            raise Invalid(f"a window's size must be from 1 to {MAX_WINDOWS_PER_ROW} times `every`")
        return Windowed(self, lambda named: FixedWindows(self._keys, named, time, length, step))

    def session(self, gap: Duration) -> "Windowed":
        """A session ends `gap` after its last row."""
        time, length = self._stream._timed("a session"), microseconds("gap", gap)
        time.check_fits("gap", length)
        return Windowed(self, lambda named: Sessions(self._keys, named, time, length))

    def join(
        self,
        other: "KeyedStream",
        *,
        within: Duration | None = None,
        before: Duration | None = None,
        after: Duration | None = None,
        suffix: str = "_right",
    ) -> Stream:
        """Pair each row with those of `other` that have its key, and a time from `before` it to `after` it.

        `within` sets both. Both ends count.
        """
        if (within is None) == (before is None and after is None):
            raise Invalid(
                "a join needs either `within`, or `before` and `after`; for a table, use join_table"
            )
        reach = [
            microseconds(name, within or given or "0s", may_be_zero=True)
            for name, given in (("before", before), ("after", after))
        ]
        operator = IntervalJoin(*self._sides(other), suffix, *reach)
        for side in (self, other):
            side._stream._timed("a join")
        return self._stream._then(operator, operator.schema, other._stream)

    def join_table(
        self,
        table: "KeyedStream",
        *,
        how: Literal["inner", "left"] = "left",
        deleted: pl.Expr | None = None,
        suffix: str = "_right",
    ) -> Stream:
        """Add to each row the columns of the last row of `table` with its key that came before it in the log.

        A row of the table for which `deleted` is true removes its key.
        """
        if how not in ("inner", "left"):
            raise Invalid(f"how is 'inner' or 'left', not {how!r}")
        left, right = self._sides(table)
        operator = TableJoin(
            left,
            right,
            suffix,
            inner=how == "inner",
            deleted=pl.lit(False) if deleted is None else deleted,
            timed=bool(self._stream._time),
        )
        with _checking("join_table"):
            operator.prepare(1, blank(right.schema, timed=False), Outputs("stop"))
        return self._stream._then(operator, operator.schema, table._stream)

    def deduplicate(self, *, within: Duration | None = None) -> Stream:
        """Keep each key's first row. With `within`, a key is forgotten that long after its newest row."""
        if within is not None:
            self._stream._timed("deduplicate(within=...)")
        operator = Deduplication(self._keys, None if within is None else microseconds("within", within))
        return self._then(operator, self._stream.schema)

    def process(
        self,
        function: Callable[[Row, State], Made],
        *,
        on_timer: Callable[[State], Made] | None = None,
        ttl: Duration | None = None,
        state_type: Any = Any,
        schema: Schema | None = None,
    ) -> Stream:
        """Call `function(row, state)` for each row, in order. It returns a row, several or None.

        `state.value` is forgotten once the watermark is `ttl` past the key's newest row.
        """
        if ttl is not None or on_timer is not None:
            self._stream._timed("a ttl or a timer")
        with _checking("process"):
            operator = Process(
                self._keys,
                _function("process", function),
                on_timer and _function("on_timer", on_timer),
                None if ttl is None else microseconds("ttl", ttl),
                state_type,
                as_schema(schema),
                timed=bool(self._stream._time),
            )
        return self._then(operator, as_schema(schema))

    def _then(self, operator: Operator, schema: pl.Schema | None) -> Stream:
        if (given := self._stream.schema) is not None:
            operator.signature += f", with keys of {[given[key] for key in self._keys]}"
        return self._stream._then(operator, schema)

    def _sides(self, other: "KeyedStream") -> tuple[Side, Side]:
        if not isinstance(other, KeyedStream):
            raise Invalid("both sides of a join need a key: call key_by on the other too")
        left, right = self._stream.schema, self._stream._of_this_job(other._stream).schema
        if left is None or right is None:
            raise Invalid("a join must know both sides' columns: give `schema` to the function before it")
        return Side(left, self._keys), Side(right, other._keys)


@dataclass(frozen=True, eq=False)
class Windowed:
    _keyed: KeyedStream
    _make: Callable[[Mapping[str, Aggregate]], FixedWindows | Sessions]

    def agg(self, **aggregates: Aggregate) -> Stream:
        """A row for each key and window, once it has closed: the key, window_start, window_end and these."""
        stream = self._keyed._stream
        if not aggregates or not all(isinstance(given, Aggregate) for given in aggregates.values()):
            raise Invalid("agg takes aggregates by name, as in agg(total=agg.sum('amount'))")
        if taken := {*aggregates} & {*self._keyed._keys, START_COLUMN, END_COLUMN}:
            raise Invalid(f"agg: the result already has a column {min(taken)!r}")
        operator, schema = self._make(aggregates), None
        if stream.schema is not None:
            with _checking("agg"):
                partial = operator.prepare(0, blank(stream.schema, timed=True), Outputs("stop"))
                assert partial is not None
                schema = visible(operator.finish(partial)).schema
            operator.signature += f" as {schema.dtypes()}"
        return self._keyed._then(operator, schema)


def as_schema(schema: Schema | None) -> pl.Schema | None:
    if schema is None:
        return None
    with _checking("schema"):
        known = Frame(schema=dict(schema)).schema
    if not known or any(name.startswith(RESERVED) for name in known):
        raise Invalid(f"a schema needs at least one column, and none whose name begins with {RESERVED}")
    return known


def _check_by_row(what: str, expressions: Iterable[Any]) -> None:
    """One that looks at other rows would give answers that depend on where epochs end."""
    for expression in expressions:
        if isinstance(expression, list | tuple):
            _check_by_row(what, expression)
        elif isinstance(expression, pl.Expr) and not steps.is_by_row(expression):
            raise Invalid(f"{what}: {expression} must give one value for each row, from that row alone")


def _function(what: str, function: Any) -> Any:
    if not callable(function) or iscoroutinefunction(function):
        raise Invalid(f"{what} takes a plain function, not {function!r:.100}")
    return function


@contextmanager
def _checking(what: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except FAILURES as error:
        raise Invalid(f"{what}: {str(error).splitlines()[0]}") from None
