"""Writes batches to a Parquet file, a row group at a time."""

from collections.abc import Iterable
from typing import BinaryIO

import polars as pl
import pyarrow.parquet as pq

from plait import Batch
from plait.client import frames
from plait.columns import Decoder

ROW_GROUP_BYTES = 16 << 20  # in memory
_CELL_BYTES = 16  # what a cell takes, beside any text or bytes


def write(batches: Iterable[Batch], file: BinaryIO, decoder: Decoder | None) -> int:
    """Returns the number of misfits."""

    def frame_of(batch: Batch) -> pl.DataFrame:
        if decoder is None:
            return frames.raw_frame(batch)
        return frames.decoded_frame(batch, decoder, keep_misfits=True)

    def flush() -> None:
        writer.write_table(pl.concat(group).to_arrow())
        group.clear()

    schema = frame_of(Batch([])).to_arrow().schema
    rising = ["position", "offset"] if decoder is None else ["_position", "_offset"]
    group: list[pl.DataFrame] = []
    size = misfits = 0
    with pq.ParquetWriter(
        file,
        schema,
        compression="zstd",
        use_dictionary=[name for name in schema.names if name not in rising],
        column_encoding=dict.fromkeys(rising, "DELTA_BINARY_PACKED"),
    ) as writer:
        for frame in map(frame_of, batches):
            group.append(frame)
            size += int(frame.estimated_size()) + _CELL_BYTES * frame.width * frame.height
            misfits += frame[frames.MISFIT].count() if decoder else 0
            if size >= ROW_GROUP_BYTES:
                flush()
                size = 0
        if group:
            flush()
    return misfits
