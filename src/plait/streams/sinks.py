"""Where rows end. Those for a topic are part of the epoch's commit; the others go through an outbox."""

import os
import sqlite3
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

import polars as pl
from msgspec import json

from plait import Invalid
from plait.streams.outputs import MAX_DETAIL_CHARACTERS, Outputs
from plait.streams.rows import LOOSE, POSITION, RESERVED, Frame, Row, as_json, as_text, visible
from plait.streams.values import decode_row, encode_row, encode_tagged_rows

MAX_RECORD_BYTES = 7 << 20
ENCODED_AT_ONCE = 16_384  # rows
PROGRESS_TABLE = "plait_progress"
BUSY_SECONDS = 30.0
_PACKED = RESERVED + "packed"  # a row without a schema, on its way to a callback
_TAGGED = RESERVED + "tagged"  # the same with its types, if it needs them; up to 0.2.3 this is passed over

_Refusal = tuple[int, str]  # a row's number in its batch, and the database's words


class Outage(Exception):
    """The destination cannot be reached just now. The delivery is made again."""


@dataclass
class TopicSink:
    topic: str
    key: str | None

    def emit(self, frame: Frame, out: Outputs) -> None:
        def encode(some: Frame) -> Frame:
            values = out.json_lines(some)
            keys = None if self.key is None else _keys(self.key, some, out)
            largest = max(map(len, values))
            if keys and 2 * largest > MAX_RECORD_BYTES:  # a key is part of its value too
                largest += max(len(key or b"") for key in keys)
            if largest > MAX_RECORD_BYTES:
                raise Invalid(f"the row has {largest} bytes; the limit is {MAX_RECORD_BYTES}")
            out.records.append((self.topic, values, keys))
            out.counts["written"] += len(values)
            return some

        for some in frame.iter_slices(ENCODED_AT_ONCE):
            out.attempt(f"sink({self.topic})", encode, some)


class Delivery(ABC):
    """A sink outside the log. A batch's rows are fixed by a commit before it is first delivered.

    Batches come in the order of their numbers. Any may come again, even after later ones.
    """

    every_seconds = 0.0
    signature: str
    label: str  # under which the test helper returns its rows

    def prepare(self, frame: Frame, out: Outputs) -> Frame | None:
        """Before the rows leave their stage."""
        return frame

    @abstractmethod
    def deliver(self, frame: Frame, name: str, number: int, out: Outputs) -> None:
        """`name` is this sink's, and no other's. A row that it cannot take fails, each time that it comes."""

    def rehearse(self, frame: Frame, out: Outputs) -> list[Row]:
        """What the test helper does in place of a delivery."""
        return list(out.dicts(self.signature, frame)[1])


class ParquetSink(Delivery):
    def __init__(self, directory: Path, every_seconds: float) -> None:
        self._directory, self.every_seconds = directory, every_seconds
        self.signature, self.label = "a sink to Parquet files", str(directory)

    def deliver(self, frame: Frame, name: str, number: int, out: Outputs) -> None:
        """A batch that comes again replaces its own file."""
        self._directory.mkdir(parents=True, exist_ok=True)
        staging = self._directory.resolve().with_name(f".{self._directory.resolve().name}.staging")
        if self._directory.is_mount() or not os.access(staging.parent, os.W_OK):
            staging = self._directory / ".staging"
        staging.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=staging) as private, (Path(private) / "part").open("wb") as file:
            visible(frame).write_parquet(file)
            file.flush()
            os.fsync(file.fileno())
            Path(file.name).replace(self._directory / f"{number:020}-{name}.parquet")
        folder = os.open(self._directory, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


class SqlSink(Delivery):
    """The rows and the batch's number go in one transaction of the database."""

    def __init__(self, url: str, table: str) -> None:
        self._url, self._table = url, table
        self._is_sqlite = url.startswith("sqlite:///")
        self.signature, self.label = "a sink to SQL", table
        if not (self._is_sqlite or url.startswith(("postgresql://", "postgres://"))):
            raise Invalid("a database's URL begins with sqlite:/// or postgresql://")
        self._driver: Any = sqlite3 if self._is_sqlite else _psycopg()

    def deliver(self, frame: Frame, name: str, number: int, out: Outputs) -> None:
        try:
            with closing(self._connect()) as database:
                for index, why in self._insert(database, visible(frame), name, number):
                    if out.stops:
                        why += "\nLet the table take the row, or pass over it with on_error='dead_letter'."
                    out.fail(f"sink_sql({self._table})", frame.slice(index, 1), Invalid(why))
                database.commit()
        except self._driver.Error as error:
            if self._will_pass(error):
                raise Outage(str(error)) from error
            raise

    def _will_pass(self, error: Any) -> bool:
        if self._is_sqlite:
            return getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY
        driver = self._driver
        return isinstance(error, driver.OperationalError | driver.errors.IdleInTransactionSessionTimeout)

    def _connect(self) -> Any:
        if self._is_sqlite:
            path = self._url.removeprefix("sqlite:///")
            try:
                database = sqlite3.connect(path, BUSY_SECONDS, isolation_level=None)
            except sqlite3.OperationalError as error:
                raise Invalid(f"{Path(path).absolute()}: {error}") from None
            database.execute("BEGIN IMMEDIATE")
            return database
        # A paused worker must not keep its locks from the one that takes over.
        server = self._driver.connect(self._url, connect_timeout=round(BUSY_SECONDS))
        server.execute(f"SET idle_in_transaction_session_timeout = '{BUSY_SECONDS:.0f}s'")
        # Or else two first deliveries could collide in making the tables.
        server.execute("SELECT pg_advisory_xact_lock(hashtext(%s))", [PROGRESS_TABLE])
        return server

    def _insert(self, database: Any, frame: Frame, name: str, number: int) -> list[_Refusal]:
        """The refusals are stored too: their dead letters may be lost, and the batch come again."""
        mark, table = "?" if self._is_sqlite else "%s", ".".join(map(_quoted, self._table.split(".")))
        columns = ", ".join(f"{_quoted(column)} {_sql_type(dtype)}" for column, dtype in frame.schema.items())
        database.execute(f"CREATE TABLE IF NOT EXISTS {table} ({columns})")
        database.execute(
            f"CREATE TABLE IF NOT EXISTS {PROGRESS_TABLE} (sink TEXT PRIMARY KEY, batch BIGINT, refused TEXT)"
        )
        claimed = database.execute(
            f"INSERT INTO {PROGRESS_TABLE} VALUES ({mark}, {mark}, '[]') ON CONFLICT (sink)"
            f" DO UPDATE SET batch = excluded.batch WHERE {PROGRESS_TABLE}.batch < excluded.batch",
            [name, number],
        )
        mine = f"WHERE sink = {mark} AND batch = {mark}"
        if not claimed.rowcount:
            stored = database.execute(f"SELECT refused FROM {PROGRESS_TABLE} {mine}", [name, number])
            return json.decode((stored.fetchone() or ["[]"])[0], type=list[_Refusal])
        refused = self._insert_some(database, table, frame, 0)
        database.execute(
            f"UPDATE {PROGRESS_TABLE} SET refused = {mark} {mine}",
            [json.encode(refused).decode(), name, number],
        )
        return refused

    def _insert_some(self, database: Any, table: str, frame: Frame, first: int) -> list[_Refusal]:
        """Halves the rows until those are found that the table does not take."""
        database.execute("SAVEPOINT plait_rows")
        why = None
        try:
            self._write(database, table, frame)
        except (self._driver.IntegrityError, self._driver.DataError, OverflowError, ValueError) as error:
            why = f"{type(error).__name__}: {error}"[:MAX_DETAIL_CHARACTERS]
            database.execute("ROLLBACK TO plait_rows")
        database.execute("RELEASE plait_rows")
        if why is None or len(frame) == 1:
            return [] if why is None else [(first, why)]
        half = len(frame) // 2
        refused = self._insert_some(database, table, frame.slice(0, half), first)
        return refused + self._insert_some(database, table, frame.slice(half), first + half)

    def _write(self, database: Any, table: str, frame: Frame) -> None:
        names, rows = ", ".join(map(_quoted, frame.columns)), self._plain(frame).iter_rows()
        if self._is_sqlite:
            database.executemany(
                f"INSERT INTO {table} ({names}) VALUES ({', '.join('?' * frame.width)})", rows
            )
        else:
            with database.cursor().copy(f"COPY {table} ({names}) FROM STDIN") as copy:
                for row in rows:
                    copy.write_row(row)

    def _plain(self, frame: Frame) -> Frame:
        """Nested values as JSON; and for SQLite, times as text."""
        return frame.with_columns(
            _as_json(name) if dtype.is_nested() else pl.col(name).cast(pl.String)
            for name, dtype in frame.schema.items()
            if dtype.is_nested() or (self._is_sqlite and (dtype.is_temporal() or dtype.is_decimal()))
        )


class CallbackSink(Delivery):
    def __init__(self, function: Callable[[dict[str, Any]], object]) -> None:
        self._function = function
        self.signature, self.label = "a sink to a function", getattr(function, "__name__", "callback")

    def prepare(self, frame: Frame, out: Outputs) -> Frame | None:
        def pack(some: Frame) -> Frame:
            rows = list(out.loose_rows(some))
            packed = Frame([some[POSITION], pl.Series(_PACKED, map(encode_row, rows), pl.Binary)])
            if (encoded := encode_tagged_rows(rows)) is None:
                return packed
            tagged = pl.Series(_TAGGED, encoded, pl.Binary)
            return packed.hstack([tagged.set(tagged == packed[_PACKED], None)])

        return out.attempt("sink_callback", pack, frame) if LOOSE in frame else frame

    def deliver(self, frame: Frame, name: str, number: int, out: Outputs) -> None:
        for row in self._rows(frame, out):
            self._function(row)

    def rehearse(self, frame: Frame, out: Outputs) -> list[Row]:
        rows = list(self._rows(frame, out))
        for row in rows:
            self._function(dict(row))
        return rows

    def _rows(self, frame: Frame, out: Outputs) -> Iterator[Row]:
        """After a change of code, a batch may have rows of both kinds."""
        frame, rows = out.dicts("sink_callback", frame)
        if _PACKED not in frame:
            return rows
        packed = (frame[_TAGGED].fill_null(frame[_PACKED]) if _TAGGED in frame else frame[_PACKED]).to_list()
        return (row if data is None else decode_row(data) for data, row in zip_longest(packed, rows))


def _keys(key: str, frame: Frame, out: Outputs) -> list[bytes | None]:
    if LOOSE not in frame:
        return as_text(frame[key]).cast(pl.Binary).to_list()
    return [_as_key(row[key]) for row in out.loose_rows(frame)]


def _as_key(value: Any) -> bytes | None:
    if isinstance(value, str):
        return value.encode()
    return value if value is None or isinstance(value, bytes) else as_json(value).strip(b'"')


def _as_json(name: str) -> pl.Expr:
    """A null stays one. Polars encodes only structs."""
    text = pl.struct(value=name).struct.json_encode().str.slice(len('{"value":')).str.head(-1)
    return pl.when(pl.col(name).is_not_null()).then(text).alias(name)


def _psycopg() -> Any:
    try:
        import psycopg
    except ImportError:
        raise Invalid("a PostgreSQL sink needs its driver: pip install 'psycopg[binary]'") from None
    return psycopg


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _sql_type(dtype: pl.DataType) -> str:
    if dtype.is_integer():
        return "BIGINT"
    if isinstance(dtype, pl.Datetime):
        return "TIMESTAMPTZ" if dtype.time_zone else "TIMESTAMP"
    known: dict[Any, str] = {
        pl.Boolean: "BOOLEAN",
        pl.Date: "DATE",
        pl.Binary: "BYTEA",
        pl.Decimal: "NUMERIC",
    }
    return "DOUBLE PRECISION" if dtype.is_float() else known.get(dtype.base_type(), "TEXT")
