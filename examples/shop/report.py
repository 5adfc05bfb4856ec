"""Prints each day's revenue from the latest export, which it reads through the file cache."""

import sys

import fsspec
import polars as pl

import plait

with plait.connect() as log:
    url = log.reference("latest-export").get() or sys.exit("nothing has been exported yet")
with fsspec.open(f"plait::{url}") as file:
    totals = pl.read_parquet(file)
for day, cents in totals.group_by("window_start").agg(pl.sum("cents")).sort("window_start").rows():
    print(f"{day:%Y-%m-%d}  {cents / 100:.2f}")
