"""A batch as a Polars frame: its records as they are stored, or with their JSON values decoded to columns."""

from collections.abc import Mapping
from functools import lru_cache
from importlib.util import find_spec
from typing import Any

from plait.client.records import Batch, column_name
from plait.errors import Invalid

if find_spec("polars") is None:
    raise ModuleNotFoundError("frames need the export extra: pip install 'plait[export]'", name="polars")

import polars as pl

from plait.columns import Decoder

TIMESTAMP = pl.Datetime("ms", "UTC")
HEADERS = pl.List(pl.Struct({"name": pl.String, "value": pl.Binary}))
MISFIT = "_misfit"


def raw_frame(batch: Batch) -> pl.DataFrame:
    values = pl.Series("value", batch.values, pl.Binary)
    return pl.DataFrame([*_record_columns(batch, ""), values])


def decoded_frame(batch: Batch, decoder: Decoder, *, keep_misfits: bool) -> pl.DataFrame:
    """Every record gets a row. The fields of a tombstone or a misfit are null."""
    values = batch.values
    columns, refused = decoder.decode(values)
    # Polars would take a name such as "^a$" for a pattern, and in a list of columns replace an empty one.
    fields = {column_name(column.name): column.alias("") for column in columns}
    tombstones, misfits = _repeated(False, batch, pl.Boolean), _repeated(None, batch, pl.Binary)
    if refused:
        wrong = sorted(index for index in refused if values[index] is not None)
        if wrong and not keep_misfits:
            raise Invalid(
                f"the record at position {batch.positions[wrong[0]]} of topic {batch.topics[wrong[0]]} does"
                f" not fit the schema: {refused[wrong[0]]}; keep_misfits=True keeps it in {MISFIT}"
            )
        is_refused = tombstones.clone().scatter(list(refused), True)
        rows = ((~is_refused).cum_sum().cast(pl.Int64) - 1).set(is_refused, None)
        fields = {name: column.gather(rows) for name, column in fields.items()}
        stored = pl.Series(values, dtype=pl.Binary)
        tombstones, misfits = stored.is_null(), stored.zip_with(is_refused, misfits)
    own = [*_record_columns(batch, "_"), tombstones.alias("_tombstone")]
    if keep_misfits:
        own.append(misfits.alias(MISFIT))
    return pl.DataFrame(fields | {column.name: column for column in own})


def decoder_for(schema: Mapping[str, Any]) -> Decoder:
    try:
        return _decoder(tuple(schema.items()))
    except (TypeError, AttributeError) as error:
        raise Invalid(f"a schema is a dict of names and Polars types: {error}") from None


@lru_cache(32)
def _decoder(fields: tuple[tuple[str, Any], ...]) -> Decoder:
    schema = pl.DataFrame(schema=dict(fields)).schema
    return Decoder(schema, optional=schema)


def _record_columns(batch: Batch, prefix: str) -> list[pl.Series]:
    places = batch.places()
    runs = pl.Series([count for _, _, count in places], dtype=pl.UInt32)

    def by_run(values: list[Any], dtype: Any) -> pl.Series:
        return pl.Series(values, dtype=dtype).repeat_by(runs).explode(empty_as_null=False)

    offsets, timestamps, keys, headers = batch.envelopes()
    columns = {
        "position": pl.Series(batch.positions, dtype=pl.Int64),
        "topic": by_run([topic for topic, _, _ in places], pl.String),
        "partition": by_run([partition for _, partition, _ in places], pl.Int32),
        "offset": pl.Series(offsets, dtype=pl.Int64),
        "timestamp": pl.Series(timestamps, dtype=pl.Int64).cast(TIMESTAMP),
        "key": pl.Series(keys, dtype=pl.Binary),
        "headers": _headers(headers),
    }
    return [column.alias(prefix + name) for name, column in columns.items()]


def _headers(headers: list[Any]) -> pl.Series:
    """Built from two flat columns, since Polars is slow to make nested ones of Python's objects."""
    if not any(headers):
        return pl.Series([[]], dtype=HEADERS).new_from_index(0, len(headers))
    flat = pl.DataFrame(
        {
            "name": pl.Series([name for pairs in headers for name, _ in pairs], dtype=pl.String),
            "value": pl.Series([value for pairs in headers for _, value in pairs], dtype=pl.Binary),
        }
    )
    counts = pl.Series(list(map(len, headers)), dtype=pl.Int64)
    ends = counts.cum_sum()
    return pl.select(
        pl.lit(flat.to_struct()).implode().list.gather(pl.int_ranges(ends - counts, ends))
    ).to_series()


def _repeated(value: object, batch: Batch, dtype: Any) -> pl.Series:
    return pl.Series([value], dtype=dtype).new_from_index(0, len(batch))
