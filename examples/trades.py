"""How closely two exchanges' prices for each symbol have moved together over the last minute.

python examples/trades.py                     # appends ten minutes of made-up trades
plait run examples/trades.py --until-end
plait read correlations
"""

import json
import random
import time

import polars as pl

import plait
from plait.streams import Job, agg

TRADE = {"ts": pl.Int64, "symbol": pl.String, "price": pl.Float64}

job = Job("trades", recover_within="5s")
east, west = (
    job.source(topic, schema=TRADE, time="ts", lateness="2s").key_by("symbol")
    for topic in ("trades-east", "trades-west")
)
x, y, mean = pl.col("price"), pl.col("price_west"), agg.mean
covariance = pl.col("xy") - pl.col("x") * pl.col("y")
spread = ((pl.col("xx") - pl.col("x") ** 2) * (pl.col("yy") - pl.col("y") ** 2)).sqrt()
(
    east.join(west, within="500ms", suffix="_west")
    .key_by("symbol")
    .window("1m", every="10s")
    .agg(pairs=agg.count(), x=mean(x), y=mean(y), xx=mean(x * x), yy=mean(y * y), xy=mean(x * y))
    .filter(pl.col("pairs") >= 10)
    .select("symbol", "window_end", "pairs", correlation=(covariance / spread).round(3))
    .sink("correlations", key="symbol")
)

if __name__ == "__main__":
    now, prices = round(time.time() * 1000), {"ACME": 100.0, "GLOBEX": 40.0}
    with plait.connect() as log:
        for ts in range(now - 600_000, now, 500):
            for symbol in prices:
                prices[symbol] += random.gauss(0, 0.05)
                for topic in ("trades-east", "trades-west"):
                    price = round(prices[symbol] + random.gauss(0, 0.03), 2)
                    trade = {"ts": ts + random.randrange(400), "symbol": symbol, "price": price}
                    log.send(topic, json.dumps(trade), key=symbol)
