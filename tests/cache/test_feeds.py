"""Writers that do not go through Plait."""

import json
import signal
import subprocess
from contextlib import contextmanager

import boto3
import pytest

import plait.cache
from tests.cache.test_coherence import warm
from tests.servers import PLAIT, wait_until


@contextmanager
def watcher(world, *arguments):
    where = ["--server", world.options["server"], "--namespace", world.namespace]
    with subprocess.Popen(
        [*PLAIT, "cache", "watch", *arguments, *where], stderr=subprocess.PIPE, text=True
    ) as child:
        try:
            assert child.stderr.readline().startswith("watching")
            yield
            child.send_signal(signal.SIGINT)
            assert "Traceback" not in child.stderr.read()
        finally:
            child.kill()


def test_local_events_and_what_happened_before_the_watch_began(local):
    fs, path = local.cache(max_age=None), f"{local.root}/.git/a"
    warm(fs, lambda: fs.exists(path))
    local.store.pipe(path, b"1")
    assert not fs.exists(path)
    with watcher(local, local.root):
        wait_until(lambda: fs.exists(path))
        warm(fs, lambda: fs.size(path))
        local.store.pipe(path, b"22")
        wait_until(lambda: fs.size(path) == 2)


@pytest.mark.parametrize("route", ["sqs", "sns"])
def test_s3_notifications(s3, moto, route):
    sqs, sns, buckets = (boto3.client(name, endpoint_url=moto.url) for name in ("sqs", "sns", "s3"))
    queue = sqs.create_queue(QueueName=s3.root)["QueueUrl"]

    def attributes():
        return sqs.get_queue_attributes(QueueUrl=queue, AttributeNames=["All"])["Attributes"]

    events, arn = {"Events": ["s3:ObjectCreated:*", "s3:ObjectRemoved:*"]}, attributes()["QueueArn"]
    if route == "sqs":
        configuration = {"QueueConfigurations": [{"QueueArn": arn, **events}]}
    else:
        topic = sns.create_topic(Name=s3.root)["TopicArn"]
        sns.subscribe(TopicArn=topic, Protocol="sqs", Endpoint=arn)
        configuration = {"TopicConfigurations": [{"TopicArn": topic, **events}]}
    s3.store.pipe(other := f"{s3.root}/other", b"1")
    buckets.put_bucket_notification_configuration(Bucket=s3.root, NotificationConfiguration=configuration)
    fs, path = s3.cache(max_age=None), f"{s3.root}/with space+é"
    warm(fs, lambda: (fs.exists(path), fs.exists(other)))
    with watcher(s3, s3.url, "--queue", queue, "--endpoint-url", moto.url):
        s3.store.pipe(path, b"1")
        wait_until(lambda: fs.exists(path))
        s3.store.rm_file(path)
        wait_until(lambda: not fs.exists(path))

        def is_other_kept():
            misses = fs.stats().misses
            return fs.exists(other) and fs.stats().misses == misses

        assert is_other_kept()
        sqs.send_message(QueueUrl=queue, MessageBody=json.dumps(["no event"]))
        wait_until(lambda: not is_other_kept())
        wait_until(lambda: attributes()["ApproximateNumberOfMessagesNotVisible"] == "0")


def test_any_iterable_of_batches_is_a_feed(local):
    fs, path = local.cache(max_age=None), f"{local.root}/a"
    warm(fs, lambda: fs.exists(path))
    local.store.pipe(path, b"1")
    plait.cache.watch(local.log, [[], [f"file://{path}"]], namespace=local.namespace)
    wait_until(lambda: fs.exists(path))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["watch", "s3://bucket"], "--queue"), (["invalidate", "nonesuch://a"], "nonesuch")],
)
def test_misuse_is_named(shared_server, arguments, message):
    done = subprocess.run(
        [*PLAIT, "cache", *arguments, "--server", shared_server.address], capture_output=True
    )
    assert done.returncode == 2 and message in done.stderr.decode()
