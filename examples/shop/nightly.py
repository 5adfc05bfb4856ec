"""Exports the totals to a folder or bucket. Run it on several machines: they take turns.

python nightly.py s3://my-bucket/reports
"""

import sys

import fsspec
import polars as pl

import plait

TOTAL = {"window_start": pl.Datetime, "product": pl.String, "orders": pl.Int64, "cents": pl.Int64}

with plait.connect() as log, log.lock("nightly").hold(timeout=600) as held:
    totals = log.read_frame("totals", schema=TOTAL).select(*TOTAL)
    # A store knows nothing of fences. So each holder writes a file of its own, and then makes it the
    # latest with a fenced write, which fails if the lock has passed on meanwhile.
    url = f"{sys.argv[1]}/totals-{held.fence}.parquet"
    with fsspec.open(f"plait::{url}", "wb") as file:
        totals.write_parquet(file)
    log.reference("latest-export").set(url, fence=held)
print(f"exported {len(totals)} totals to {url}")
