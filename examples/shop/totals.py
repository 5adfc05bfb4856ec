"""Each product's orders and revenue, by day, written exactly once."""

import polars as pl

from plait.streams import Job, agg

ORDER = {"at": pl.String, "product": pl.String, "cents": pl.Int64}

job = Job("totals")
(
    job.source("orders", schema=ORDER, time="at", lateness="10m")
    .key_by("product")
    .window("1d")
    .agg(orders=agg.count(), cents=agg.sum("cents"))
    .sink("totals")
)
