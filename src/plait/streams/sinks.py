"""Where rows end. Those for a topic are part of the epoch's commit; the others go through an outbox."""

import os
import sqlite3
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from plait import Invalid
from plait.streams.outputs import Outputs
from plait.streams.rows import POSITION, Frame, json_lines, visible

MAX_RECORD_BYTES = 7 << 20
ENCODED_AT_ONCE = 16_384  # rows
PROGRESS_TABLE = "plait_progress"
BUSY_SECONDS = 30.0


class Outage(Exception):
    """The destination cannot be reached just now. The delivery is made again."""


@dataclass
class TopicSink:
    topic: str
    key: str | None

    def emit(self, frame: Frame, out: Outputs) -> None:
        def encode(some: Frame) -> Frame:
            values = json_lines(visible(some))
            if (largest := max(map(len, values))) > MAX_RECORD_BYTES:
                raise Invalid(f"the row has {largest} bytes; the limit is {MAX_RECORD_BYTES}")
            keys = None if self.key is None else some[self.key].cast(pl.String).cast(pl.Binary).to_list()
            out.records.append((self.topic, values, keys))
            out.counts["written"] += len(values)
            return Frame([some[POSITION]])

        for some in frame.iter_slices(ENCODED_AT_ONCE):
            out.attempt(f"sink({self.topic})", encode, some)


class Delivery(ABC):
    """A sink outside the log. A batch's rows are fixed by a commit before it is first delivered.

    Batches come in the order of their numbers. Any may come again, even after later ones.
    """

    every_seconds = 0.0
    signature: str
    label: str  # under which the test helper returns its rows

    @abstractmethod
    def deliver(self, frame: Frame, name: str, number: int) -> None:
        """`name` is this sink's, and no other's."""

    def rehearse(self, frame: Frame) -> list[dict[str, Any]]:
        """What the test helper does in place of a delivery."""
        return frame.to_dicts()


class ParquetSink(Delivery):
    def __init__(self, directory: Path, every_seconds: float) -> None:
        self._directory, self.every_seconds = directory, every_seconds
        self.signature, self.label = "a sink to Parquet files", str(directory)

    def deliver(self, frame: Frame, name: str, number: int) -> None:
        """A batch that comes again replaces its own file."""
        self._directory.mkdir(parents=True, exist_ok=True)
        staging = self._directory.resolve().with_name(f".{self._directory.resolve().name}.staging")
        if self._directory.is_mount() or not os.access(staging.parent, os.W_OK):
            staging = self._directory / ".staging"
        staging.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=staging) as private, (Path(private) / "part").open("wb") as file:
            frame.write_parquet(file)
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

    def deliver(self, frame: Frame, name: str, number: int) -> None:
        try:
            with closing(self._connect()) as database:
                self._insert(database, frame, name, number)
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
            database = sqlite3.connect(
                self._url.removeprefix("sqlite:///"), BUSY_SECONDS, isolation_level=None
            )
            database.execute("BEGIN IMMEDIATE")
            return database
        # A paused worker must not keep its locks from the one that takes over.
        server = self._driver.connect(self._url, connect_timeout=round(BUSY_SECONDS))
        server.execute(f"SET idle_in_transaction_session_timeout = '{BUSY_SECONDS:.0f}s'")
        # Or else two first deliveries could collide in making the tables.
        server.execute("SELECT pg_advisory_xact_lock(hashtext(%s))", [PROGRESS_TABLE])
        return server

    def _insert(self, database: Any, frame: Frame, name: str, number: int) -> None:
        mark, table = "?" if self._is_sqlite else "%s", ".".join(map(_quoted, self._table.split(".")))
        columns = ", ".join(f"{_quoted(column)} {_sql_type(dtype)}" for column, dtype in frame.schema.items())
        database.execute(f"CREATE TABLE IF NOT EXISTS {table} ({columns})")
        database.execute(f"CREATE TABLE IF NOT EXISTS {PROGRESS_TABLE} (sink TEXT PRIMARY KEY, batch BIGINT)")
        claimed = database.execute(
            f"INSERT INTO {PROGRESS_TABLE} VALUES ({mark}, {mark}) ON CONFLICT (sink)"
            f" DO UPDATE SET batch = excluded.batch WHERE {PROGRESS_TABLE}.batch < excluded.batch",
            [name, number],
        )
        if not claimed.rowcount:
            return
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
            pl.struct(value=name).struct.json_encode().str.slice(len('{"value":')).str.head(-1).alias(name)
            if dtype.is_nested()
            else pl.col(name).cast(pl.String)
            for name, dtype in frame.schema.items()
            if dtype.is_nested() or (self._is_sqlite and (dtype.is_temporal() or dtype.is_decimal()))
        )


class CallbackSink(Delivery):
    def __init__(self, function: Callable[[dict[str, Any]], object]) -> None:
        self._function = function
        self.signature, self.label = "a sink to a function", getattr(function, "__name__", "callback")

    def deliver(self, frame: Frame, name: str, number: int) -> None:
        for row in frame.iter_rows(named=True):
            self._function(row)

    def rehearse(self, frame: Frame) -> list[dict[str, Any]]:
        self.deliver(frame, self.label, 0)
        return super().rehearse(frame)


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
