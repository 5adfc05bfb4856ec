"""What a sample holds: `fill` stores every kind of thing, and `picture` says what a client can see of it."""

import json
from datetime import timedelta
from hashlib import sha256
from pathlib import Path

import confluent_kafka
import msgspec

import plait
from plait import streams
from plait.cache.intents import Intents, keys_for
from plait.cli.mirror import mirror
from tests.servers import wait_until
from tests.streams.running import Launched, append, await_job, rows_of

JOB = Path(__file__).with_name("job.py")
CENTURY = timedelta(days=36_500)
TOPICS = ["plain", "gzip", "snappy", "lz4", "zstd", "compacted", "trimmed", "decided", "mirrored", "bulk"]
SALES = [{"ts": 1000 * n, "user": "abc"[n % 3], "cents": n} for n in range(30)]
STORED_SALES = 15  # the job has taken these, and its second window is open


def fill(log, scratch):
    _topics(log)
    _transactions(log)
    _objects(log)
    with plait.open(scratch / "source", listen="127.0.0.1:0") as source:
        source.append_many("mirrored", ["from", "kafka"])
        mirror(source.address, "mirrored", once=True, server=log.address)
    Intents(log, "plait-cache").open(keys_for(["s3://bucket/table"]), strong=False)
    append(log, "sales", SALES[:STORED_SALES])
    (job := scratch / JOB.name).write_bytes(JOB.read_bytes())
    with Launched(log.address, job) as run:
        wait_until(lambda: len(rows_of(log, "running")) == STORED_SALES and rows_of(log, "windows"))
        await_job(log, "sample", lambda job: not job.lag)
        run.process.terminate()
        run.wait()
    for _ in range(8):  # more than a segment, so that all the above is in closed files
        log.append("bulk", bytes(100_000))


def _topics(log):
    log.create_topic("plain", 2, retention=CENTURY, retention_bytes=1 << 30)
    log.append("plain", b"\xff", key="k", headers=[("a", b"1"), ("a", None)], timestamp=5, partition=1)
    log.append_many("plain", [b"%03d" % n for n in range(40)], partition=0)
    log.configure_topic("plain", partitions=3)
    log.finalize_shard(log.append("plain", None, partition=0).shard)
    log.hold("plain", "auditor", log.append("plain", "after the move", partition=0))
    for codec in ("gzip", "snappy", "lz4", "zstd"):
        producer = _producer(log, {"compression.type": codec, "enable.idempotence": True})
        log.create_topic(codec)
        producer.produce(codec, codec * 100)
        assert not producer.flush(30)
    log.create_topic("compacted", compact=plait.Compaction(max_lag_ms=100, tombstone_ms=1 << 50))
    log.append_many("compacted", ["old", "gone", "new", None], keys=["a", "b", "a", "b"])
    wait_until(lambda: len(list(log.read("compacted"))) == 2)
    log.trim("trimmed", before=log.append_many("trimmed", ["gone", "kept"])[1])
    log.append("deleted", "gone")
    log.delete_topic("deleted")
    log.reset_group("readers", "plain", to="latest")


def _transactions(log):
    with log.transaction() as transaction:
        transaction.append("decided", "committed")
    log.create_topic("undecided")
    producer = transactional_producer(log)
    for topic in ("decided", "undecided"):
        producer.begin_transaction()
        producer.produce(topic, "never committed")
        assert not producer.flush(30)
        if topic == "decided":
            producer.abort_transaction()


def _objects(log):
    def put_some(space):
        space.counter("counter").add(7)
        space.reference("reference").set({"a": [1, 2.5, None]})
        space.set("set").add("member")
        space.map("map").put("lasting", 1)
        space.map("map").put("expiring", 2, ttl=CENTURY)
        space.queue("queue", capacity=10).put_many(["first", "second"])
        space.latch("latch", count=2).count_down()
        with space.semaphore("semaphore", permits=2).hold(), space.lock("lock").hold() as held:
            space.reference("fence").set(held.fence)

    put_some(log.namespace("snapshot"))
    for value in (bytes(600_000), bytes(600_001), None):  # past the size at which a snapshot is taken
        log.namespace("snapshot").reference("padding").set(value)
    put_some(log.namespace("commands"))
    log.available.counter("hits").add(3)
    log.available.set("tags").add_many(["kept", "gone"])
    log.available.set("tags").discard("gone")
    log.available.map("carts").put("ann", "pen")
    log.namespace("commands").reference("id").set(log.ids("ids").next())


def _producer(log, settings):
    return confluent_kafka.Producer({"bootstrap.servers": log.address, **settings})


def transactional_producer(log):
    """It aborts what the one before left open."""
    producer = _producer(log, {"transactional.id": "writer", "transaction.timeout.ms": 900_000})
    producer.init_transactions(30)
    return producer


def picture(log):
    """Add to it, but change nothing in it: each sample has the picture that its own release took."""
    found = {f"topic {name}": _topic(log, name) for name in TOPICS}
    found |= {f"namespace {name}": _namespace(log.namespace(name)) for name in ("snapshot", "commands")}
    found["topics"] = sorted(topic.name for topic in log.topics())
    found["mirror"] = {record.key.decode(): record.value.decode() for record in log.read("plait-mirror")}
    found["group"] = sorted(
        (at.topic, at.partition, at.offset) for at in log.describe_group("readers").offsets
    )
    found["holds"] = [(hold.name, hold.position) for hold in log.status().holds if hold.topic == "plain"]
    found["intents"] = [key for key, _ in Intents(log, "plait-cache").all()]
    found["job"] = streams.describe(log, "sample").read
    available = log.available
    found["available"] = [
        available.counter("hits").get(),
        sorted(available.set("tags").members()),
        available.map("carts").get("ann"),
    ]
    return json.loads(msgspec.json.encode(found))


def _topic(log, name):
    topic = log.describe_topic(name)
    return {
        "partitions": len(topic.partitions),
        "retention": [topic.retention.ms, topic.retention.bytes, topic.retention.compaction is not None],
        "records": [
            [r.position, r.partition, r.offset, r.timestamp, r.key, r.header_pairs, _short(r.value)]
            for r in log.read(name)
        ],
    }


def _short(value):
    return sha256(value).hexdigest() if value and len(value) > 32 else value


def _namespace(space):
    return {
        "objects": sorted((each.name, each.kind, each.size) for each in space.objects()),
        "counter": space.counter("counter").get(),
        "reference": space.reference("reference").get(),
        "set": sorted(space.set("set").members()),
        "map": sorted(space.map("map").items()),
    }
