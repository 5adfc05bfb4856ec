"""One job with every operator, and for each an independent batch query that it must agree with."""

import json
import math
import random

import polars as pl

from plait.streams import Job, agg

ORDERS = {"id": pl.Int64, "ts": pl.Int64, "user": pl.String, "amount": pl.Int64}
PAYMENTS = {"ts": pl.Int64, "user": pl.String, "paid": pl.Int64}
USERS = {"user": pl.String, "tier": pl.Int64}
TOPICS = {"orders": ORDERS, "payments": PAYMENTS, "users": USERS}
START_MS = 1_700_000_000_000


def events(seed, count, users=23):
    """Pairs of a topic and a row. Times are out of order, but by less than the job's lateness."""
    rng = random.Random(seed)
    for number in range(count):
        ts, user, kind = START_MS + 20 * number + rng.randrange(900), f"u{rng.randrange(users)}", rng.random()
        if kind < 0.7:
            yield "orders", {"id": number, "ts": ts, "user": user, "amount": rng.randrange(-5, 100)}
        elif kind < 0.95:
            yield "payments", {"ts": ts, "user": user, "paid": number}
        else:
            yield "users", {"user": user, "tier": rng.randrange(4)}


def running_total(row, state):
    state.value = (state.value or 0) + row["amount"]
    return {"id": row["id"], "total": state.value}


def remind(row, state):
    """Two timers at one time would be one or two, by whether the first had fired. So each has its own."""
    state.set_timer(row["ts"] + 3000 + row["id"] % 100 / 100)


def hold_at_random(row, state):
    """Every id leaves exactly once, but when is a matter of chance."""
    state.value = [*(state.value or []), row["id"]]
    state.set_timer(row["ts"] + 3000)
    return release(state) if random.random() < 0.3 else None


def release(state):
    ids, state.value = state.value or [], None
    return [{"id": number} for number in ids]


def build(name="all", **settings):
    job = Job(name, **{"idle": "1h", "key_groups": 4} | settings)
    orders = job.source("orders", schema=ORDERS, time="ts", lateness="1s")
    payments = job.source("payments", schema=PAYMENTS, time="ts", lateness="1s")
    users = job.source("users", schema=USERS)
    by_user = orders.key_by("user")

    large, small = orders.branch(pl.col("amount") > 50)
    large.with_columns(double=pl.col("amount") * 2).select("id", "double").sink("columns", key="id")
    (
        small.filter(lambda row: row["id"] % 2)
        .flat_map(lambda row: [{"id": row["id"], "copy": n} for n in range(row["id"] % 3)])
        .map(
            lambda row: row | {"next": row["id"] + 1}, schema=dict.fromkeys(["id", "copy", "next"], pl.Int64)
        )
        .map_batches(lambda frame: frame.filter(pl.col("next") % 5 > 0))
        .sink("python")
    )
    tumbling = by_user.window("10s").agg(
        n=agg.count(),
        sum=agg.sum("amount"),
        min=agg.min("amount"),
        max=agg.max("amount"),
        mean=agg.mean("amount"),
        first=agg.first("id"),
        last=agg.last("id"),
        distinct=agg.distinct("amount"),
    )
    tumbling.sink("tumbling")
    tumbling.window("30s").agg(most=agg.max("n"), n=agg.sum("n")).sink("cascade")
    squares = agg.custom("amount", start=lambda v: v * v, merge=lambda a, b: a + b, result=math.sqrt)
    by_user.window("10s", every="4s").agg(n=agg.count(), norm=squares).sink("sliding")
    both = orders.select("ts", "user").union(payments.select("ts", "user"))
    both.key_by("user").session("700ms").agg(n=agg.count()).sink("sessions")
    by_user.join(payments.key_by("user"), before="200ms", after="600ms").select("id", "paid").sink("interval")
    joined = by_user.join_table(users.key_by("user"), deleted=pl.col("tier") == 0)
    joined.select("id", "tier").sink("table")
    orders.key_by("user", "amount").deduplicate(within="20s").select("id").sink("deduplicated")
    by_user.process(running_total).sink("totals")
    by_user.process(remind, on_timer=lambda state: {"user": state.key, "at": state.time}).sink("timers")
    scattered = orders.map(
        lambda row: row | {"bucket": random.randrange(50)}, schema=ORDERS | {"bucket": pl.Int64}
    )
    scattered.key_by("bucket").process(hold_at_random, on_timer=release).sink("random")
    return job


def expected(pairs):
    """`pairs` are in the log's order."""
    orders, payments, users = (
        pl.DataFrame(
            [row | {"at": at} for at, (t, row) in enumerate(pairs) if t == topic], s | {"at": pl.Int64}
        )
        for topic, s in TOPICS.items()
    )
    ts, amount, number = pl.col("ts"), pl.col("amount"), pl.col("id")
    by_time = orders.sort("ts", "at")
    tumbling = by_time.group_by("user", window_start=ts // 10_000 * 10_000).agg(
        window_end=ts.first() // 10_000 * 10_000 + 10_000,
        n=pl.len(),
        sum=amount.sum(),
        min=amount.min(),
        max=amount.max(),
        mean=amount.mean(),
        first=number.first(),
        last=number.last(),
        distinct=amount.n_unique(),
    )
    start = pl.col("window_start")
    sliding = pl.concat(orders.with_columns(window_start=ts // 4000 * 4000 - 4000 * n) for n in range(3))
    both = pl.concat([orders.select("ts", "user"), payments.select("ts", "user")]).sort("ts")
    tier = pl.col("tier")
    newest_before = ts.cum_max().shift().over("user", "amount")
    results = {
        "columns": orders.filter(amount > 50).select("id", double=amount * 2),
        "python": orders.filter(amount <= 50, number % 2 == 1, (number + 1) % 5 > 0)
        .join(pl.DataFrame({"copy": [0, 1]}), how="cross")
        .filter(pl.col("copy") < number % 3)
        .select("id", "copy", next=number + 1),
        "tumbling": tumbling,
        "cascade": tumbling.group_by(start // 30_000 * 30_000)
        .agg(most=pl.col("n").max(), n=pl.col("n").sum())
        .with_columns(window_end=start + 30_000),
        "sliding": sliding.filter(ts < start + 10_000)
        .group_by("user", "window_start")
        .agg(n=pl.len(), norm=(amount * amount).sum().sqrt())
        .with_columns(window_end=start + 10_000),
        "sessions": both.group_by("user", run=(ts.diff() >= 700).fill_null(True).cum_sum().over("user"))
        .agg(window_start=ts.min(), window_end=ts.max() + 700, n=pl.len())
        .drop("run"),
        "interval": orders.join_where(
            payments,
            pl.col("ts_right") >= ts - 200,
            pl.col("ts_right") <= ts + 600,
        )
        .filter(pl.col("user") == pl.col("user_right"))
        .select("id", "paid"),
        "table": pl.concat([orders, users], how="diagonal")
        .sort("at")
        .with_columns(tier.forward_fill().over("user"))
        .drop_nulls("id")
        .select("id", pl.when(tier > 0).then(tier)),
        "deduplicated": orders.filter((ts >= newest_before + 20_000).fill_null(True)).select("id"),
        "totals": orders.select("id", total=amount.cum_sum().over("user")),
        "timers": orders.select("user", at=ts + 3000),
        "random": orders.select("id"),
    }
    return {topic: frame.to_dicts() for topic, frame in results.items()}


def canonical(rows):
    return sorted(
        json.dumps({k: round(v, 6) if isinstance(v, float) else v for k, v in row.items()}, sort_keys=True)
        for row in rows
    )


def compare(written, wanted):
    for topic, rows in wanted.items():
        assert rows, f"the input gives {topic} nothing to do"
        got, want = canonical(written[topic]), canonical(rows)
        extra, missing = sorted({*got} - {*want})[:3], sorted({*want} - {*got})[:3]
        assert got == want, f"{topic} has {len(got)} rows, not {len(want)}; extra {extra}; missing {missing}"
