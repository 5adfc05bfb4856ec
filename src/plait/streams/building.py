"""The calls that describe a job. Each checks what it can at once, so a mistake is found before the start."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from inspect import iscoroutinefunction
from os import PathLike
from pathlib import Path
from typing import Any, Literal, NoReturn

import polars as pl

from plait import Error, Invalid, check_topic_name
from plait.streams import steps
from plait.streams.agg import Aggregate, Sum
from plait.streams.graph import Graph, Node
from plait.streams.joins import IntervalJoin, Side, TableJoin
from plait.streams.operators import Operator
from plait.streams.outputs import Outputs
from plait.streams.rows import FAILURES, RESERVED, Frame, Row, blank, visible
from plait.streams.shapes import types_text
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
    _traced: bool = True  # whether each row still has the position and time of its own record
    _retimed: bool = False  # whether a step has written over the time column, which changes no row's time

    def select(self, *columns: str | pl.Expr, **named: pl.Expr) -> "Stream":
        return self._projected("select", Frame.select, columns, named)

    def with_columns(self, *columns: pl.Expr, **named: pl.Expr) -> "Stream":
        return self._projected("with_columns", Frame.with_columns, columns, named)

    def filter(self, condition: pl.Expr | Callable[[Row], object]) -> "Stream":
        if isinstance(condition, pl.Expr):
            steps.check_by_row("filter", [condition])
            return self._columnar("filter", steps.selection(condition))
        return self._then(steps.PerRow("filter", _function("filter", condition), None), self.schema)

    def map(self, function: Callable[[Row], Row], *, schema: Schema | None = None) -> "Stream":
        """The function takes a row as a dict, and returns one. Steps that work on columns need `schema`."""
        known = as_schema(schema)
        return self._then(steps.PerRow("map", _function("map", function), known), known)

    def flat_map(self, function: Callable[[Row], Made], *, schema: Schema | None = None) -> "Stream":
        """Like `map`, but the function returns or yields any number of rows."""
        known = as_schema(schema)
        return self._then(steps.PerRow("flat_map", _function("flat_map", function), known), known)

    def map_batches(
        self, function: Callable[[Frame], Frame], *, schema: Schema | None = None, same_rows: bool = False
    ) -> "Stream":
        """The function takes and returns a Polars DataFrame. Where batches begin and end is arbitrary.

        `same_rows` promises that it drops, adds and reorders none, which any later operator with state needs.
        """
        self._typed("map_batches")
        known = as_schema(schema)
        work = steps.in_batches(_function("map_batches", function), known, same_rows=same_rows)
        made = self._then(steps.Columnar(steps.named("map_batches", function), work), known)
        return replace(made, _traced=self._traced and same_rows)

    def union(self, *others: "Stream") -> "Stream":
        """Merged in the log's order. If all have schemas, a column that some lack is null in their rows."""
        streams, schema = [self, *map(self._of_this_job, others)], None
        if any(stream.schema is None for stream in streams):
            streams = [stream.map(dict) for stream in streams]
        else:
            with _checking("union"):
                schema = pl.concat([Frame(schema=s.schema) for s in streams], how="diagonal_relaxed").schema
            # Or else a row's types would depend on whether its epoch has rows of the others.
            work = steps.projection(partial(steps.widened, schema))
            streams = [s if s.schema == schema else s._columnar("union", work) for s in streams]
        node = self._graph.add(None, *(stream._node for stream in streams))
        time = self._time if all(stream._time for stream in streams) else None
        traced, retimed = all(s._traced for s in streams), any(s._retimed for s in streams)
        return Stream(self._graph, node, schema, time, traced, retimed)

    def branch(self, condition: pl.Expr) -> tuple["Stream", "Stream"]:
        """The rows for which it is true, and all the others."""
        if not isinstance(condition, pl.Expr):
            raise Invalid("branch takes a Polars expression; `map` can put a function's verdict in a column")
        return self.filter(condition), self.filter(~condition.fill_null(False))

    def key_by(self, *columns: str) -> "KeyedStream":
        if not columns or not all(isinstance(column, str) for column in columns):
            raise Invalid("key_by takes the names of one or more columns; `with_columns` can compute one")
        return self._keyed("key_by", columns)

    def window(self, size: Duration, *, every: Duration | None = None) -> "Windowed":
        """Over all rows, whatever their keys."""
        return self._keyed("window", ()).window(size, every=every)

    def sink(self, topic: str, *, key: str | None = None) -> None:
        """Append each row to a topic as JSON. The column `key`, as text, is the record's key."""
        self._check_columns("sink", [] if key is None else [key])
        check_topic_name(topic)
        if binary := [name for name, dtype in (self.schema or {}).items() if dtype == pl.Binary]:
            raise Invalid(f"sink: JSON has no bytes; encode column {binary[0]!r}, as with .bin.encode('hex')")
        self._graph.add(TopicSink(topic, key), self._node)

    def sink_parquet(self, directory: str | PathLike[str], *, every: Duration = "10s") -> None:
        """Write a file this often, exactly once. Every worker must see the same directory."""
        self._typed("sink_parquet")
        if "://" in str(directory):
            raise Invalid(f"sink_parquet takes a directory of this machine, not a URL such as {directory}")
        seconds = microseconds("every", every, may_be_zero=True) / SECOND
        self._graph.add(ParquetSink(Path(directory), seconds), self._node)

    def sink_sql(self, url: str, table: str) -> None:
        """Insert rows, exactly once, at sqlite:///PATH or postgresql://... The table is made if need be."""
        self._typed("sink_sql")
        self._graph.add(SqlSink(url, table), self._node)

    def sink_callback(self, function: Callable[[Row], object]) -> None:
        """Call it with each row, at least once: after a failure, some rows may come again."""
        stream = self.map(dict) if self.schema is None else self
        self._graph.add(CallbackSink(_function("sink_callback", function)), stream._node)

    def _then(self, action: steps.Step | Operator, schema: pl.Schema | None, *others: "Stream") -> "Stream":
        node = self._graph.add(action, self._node, *(other._node for other in others))
        return replace(self, _node=node, schema=schema)

    def _columnar(self, what: str, work: steps.Work) -> "Stream":
        with _checking(what):
            schema = visible(work(blank(self._typed(what), timed=bool(self._time)))).schema
        return self._then(steps.Columnar(what, work), schema)

    def _projected(
        self, what: str, call: Callable[..., Frame], columns: tuple[Any, ...], named: dict[str, pl.Expr]
    ) -> "Stream":
        steps.check_by_row(what, [*columns, *named.values()])
        made = self._columnar(what, steps.projection(lambda frame: call(frame, *columns, **named)))
        if self._time is None or self._time.name not in self._typed(what):
            return made
        name = self._time.name
        given = [column for column in columns if isinstance(column, pl.Expr)]
        given += [column.alias(alias) for alias, column in named.items() if isinstance(column, pl.Expr)]
        rewrites = any(
            column.meta.output_name(raise_if_undetermined=False) == name
            and not column.meta.undo_aliases().meta.eq(pl.col(name))
            for column in given
        )
        return replace(made, _retimed=self._retimed or rewrites)

    def _typed(self, what: str) -> pl.Schema:
        """Types that were inferred would depend on where epochs end."""
        if self.schema is None:
            raise Invalid(
                f"{what} must know its columns' types: give the function before it a schema,"
                " as in map(f, schema={'user': pl.String, 'n': pl.Int64})"
            )
        return self.schema

    def _keyed(self, what: str, columns: tuple[str, ...]) -> "KeyedStream":
        if not self._traced:
            raise Invalid(
                f"{what} needs each row's time and place in the log, which map_batches may lose: give that"
                " same_rows=True if it drops, adds and reorders none. filter and flat_map may drop and add"
            )
        self._check_columns(what, columns)
        return KeyedStream(self, columns, self._typed(what))

    def _check_columns(self, what: str, columns: Iterable[str]) -> None:
        for column in columns:
            if self.schema is not None and column not in self.schema:
                raise Invalid(f"{what}: there is no column {column!r}, only {self.schema.names()}")
            if self.schema is not None and self.schema[column].is_nested():
                raise Invalid(f"{what}: column {column!r} is nested, so it cannot be a key")

    def _timed(self, what: str) -> TimeColumn:
        if self._time is None:
            raise Invalid(f"{what} needs event time: give every source before it a `time` column")
        if self._retimed:
            raise Invalid(
                f"{what} goes by the time that the source read, but a step has changed {self._time.name!r}."
                " Give the new column another name; or to go by it, write it to a topic for another job"
            )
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
    _schema: pl.Schema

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
        steps.check_by_row("deleted", [deleted])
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
        operator.signature += f", with keys of {types_text(self._schema[key] for key in self._keys)}"
        return self._stream._then(operator, schema)

    def _sides(self, other: "KeyedStream") -> tuple[Side, Side]:
        if not isinstance(other, KeyedStream):
            raise Invalid("both sides of a join need a key: call key_by on the other too")
        self._stream._of_this_job(other._stream)
        return Side(self._schema, self._keys), Side(other._schema, other._keys)


@dataclass(frozen=True, eq=False)
class Windowed:
    _keyed: KeyedStream
    _make: Callable[[Mapping[str, Aggregate]], FixedWindows | Sessions]

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"a window has no {name!r}; call agg first, as in .agg(n=agg.count())")

    def agg(self, *unnamed: NoReturn, **aggregates: Aggregate) -> Stream:
        """A row for each key and window, once it has closed: the key, window_start, window_end and these."""
        if (
            unnamed
            or not aggregates
            or not all(isinstance(given, Aggregate) for given in aggregates.values())
        ):
            raise Invalid("agg takes aggregates by name, as in agg(total=agg.sum('amount'))")
        if taken := {*aggregates} & {*self._keyed._keys, START_COLUMN, END_COLUMN}:
            raise Invalid(f"agg: the result already has a column {min(taken)!r}")
        rows = blank(self._keyed._schema, timed=True)
        with _checking(f"agg of {', '.join(given.name for given in aggregates.values())}"):
            sums = {
                n: safe for n, a in aggregates.items() if isinstance(a, Sum) and (safe := a.guarded(rows))
            }
            operator, narrow = self._make(aggregates | sums), partial(steps.narrowed, list(sums))
            operator.check_merges(rows)
            prepared = operator.prepare(0, rows, Outputs("stop"))
            assert prepared is not None
            schema = narrow(visible(operator.finish(prepared))).schema
        operator.signature += f" as {types_text(schema.dtypes())}"
        results = self._keyed._then(operator, schema)
        return results._then(steps.Columnar("agg", narrow), schema) if sums else results


def as_schema(schema: Schema | None) -> pl.Schema | None:
    if schema is None:
        return None
    with _checking("schema"):
        known = Frame(schema=dict(schema)).schema
    if not known or any(name.startswith(RESERVED) for name in known):
        raise Invalid(f"a schema needs at least one column, and none whose name begins with {RESERVED}")
    return known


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
