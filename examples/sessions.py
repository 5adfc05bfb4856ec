"""Visits to a web site: each visitor's requests, until they have been away for half an hour.

python examples/sessions.py                   # appends a day of a made-up web log
plait run examples/sessions.py --until-end
plait read visits
"""

import json
import random
from datetime import UTC, datetime, timedelta

import polars as pl

import plait
from plait.streams import Job, agg

REQUEST = {"time": pl.String, "visitor": pl.String, "path": pl.String, "status": pl.Int16}

job = Job("sessions")
(
    job.source("web-log", schema=REQUEST, time="time", lateness="1m")
    .filter((pl.col("status") < 400) & ~pl.col("path").str.starts_with("/static/"))
    .key_by("visitor")
    .session("30m")
    .agg(views=agg.count(), pages=agg.distinct("path"), entry=agg.first("path"), exit=agg.last("path"))
    .sink("visits", key="visitor")
)

if __name__ == "__main__":
    paths = ["/", "/pricing", "/docs", "/docs/start", "/signup", "/static/site.css"]
    yesterday, requests = datetime.now(UTC) - timedelta(days=1), []
    for _ in range(300):
        visitor, time = f"visitor-{random.randrange(100)}", yesterday + timedelta(hours=random.uniform(0, 23))
        for _ in range(random.randint(1, 12)):
            time += timedelta(seconds=random.uniform(2, 240))
            path, status = random.choice(paths), random.choices([200, 404], [20, 1])[0]
            requests.append({"time": time.isoformat(), "visitor": visitor, "path": path, "status": status})
    with plait.connect() as log:
        log.append_many("web-log", map(json.dumps, sorted(requests, key=lambda request: request["time"])))
