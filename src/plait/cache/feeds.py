"""News of changes that were made without Plait."""

import logging
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import unquote_plus

import msgspec

import plait
from plait.cache.extras import require
from plait.cache.intents import Intents
from plait.cache.names import names_of
from plait.cache.settings import DEFAULT_NAMESPACE

SQS_WAIT_SECONDS = 10
SQS_BATCH_MESSAGES = 10  # the most that it gives
LOCAL_QUIET_MS = 20
LOCAL_DELAY_MS = 200  # at most, while events keep coming

logger = logging.getLogger("plait.cache")


class Feed(Protocol):
    def __iter__(self) -> Iterator[Iterable[str]]:
        """Batches of the URLs that have changed; a folder's stands for all that is in it.

        The next is asked for only once the last is in the log, so that is when to acknowledge it.
        """


def invalidate(log: plait.Log, *urls: str, namespace: str = DEFAULT_NAMESPACE) -> None:
    """Once it returns, no strong cache answers for these paths, or what is in them, from before the call."""
    Intents(log, namespace).invalidate([name for url in urls for name in names_of(url)], strong=True)


def watch(log: plait.Log, feed: Feed, *, namespace: str = DEFAULT_NAMESPACE) -> None:
    """Log what a feed reports, until it ends. It outlasts any outage of Plait."""
    intents = Intents(log, namespace)
    for urls in feed:
        names = [name for url in urls for name in names_of(url)]
        while names:
            try:
                intents.invalidate(names, strong=False)
                break
            except (plait.Unavailable, plait.OutcomeUnknown) as error:
                logger.warning("changes are still waiting to be logged: %s", error)


class LocalFeed:
    """The operating system's events for a folder. It reports only the changes made on this machine."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        require("watchfiles", "cache")
        self._folder = Path(folder).resolve(strict=True)

    def __iter__(self) -> Iterator[list[str]]:
        import watchfiles

        batches = watchfiles.watch(
            self._folder,
            watch_filter=None,
            debounce=LOCAL_DELAY_MS,
            step=LOCAL_QUIET_MS,
            rust_timeout=LOCAL_DELAY_MS,
            yield_on_timeout=True,
        )
        with closing(batches):
            next(batches)  # from here on nothing is missed, and anything may have changed before
            yield [str(self._folder)]
            for batch in batches:
                yield [path for _, path in batch]


class SqsFeed:
    """S3's event notifications from a queue: sent directly, through SNS, or through EventBridge.

    `url` is what to invalidate for a message that cannot be understood. `options` are for botocore's client.
    """

    def __init__(self, queue_url: str, url: str, **options: Any) -> None:
        require("botocore", "s3")
        import botocore.session

        if region := re.match(r"https://sqs\.([a-z0-9-]+)\.", queue_url):
            options.setdefault("region_name", region[1])
        self._queue = queue_url
        self._url = url
        self._sqs = botocore.session.get_session().create_client("sqs", **options)

    def __iter__(self) -> Iterator[list[str]]:
        while True:
            messages = self._sqs.receive_message(
                QueueUrl=self._queue, MaxNumberOfMessages=SQS_BATCH_MESSAGES, WaitTimeSeconds=SQS_WAIT_SECONDS
            ).get("Messages", [])
            yield [url for message in messages for url in self._urls(message["Body"])]
            if receipts := [
                {"Id": str(n), "ReceiptHandle": m["ReceiptHandle"]} for n, m in enumerate(messages)
            ]:
                self._sqs.delete_message_batch(QueueUrl=self._queue, Entries=receipts)

    def _urls(self, body: str) -> list[str]:
        try:
            event = msgspec.json.decode(body)
            if event.get("Type") == "Notification":
                event = msgspec.json.decode(event["Message"])
            if event.get("Event") == "s3:TestEvent":
                return []
            subjects = (
                [event["detail"]] if "detail" in event else [record["s3"] for record in event["Records"]]
            )
            keys = [(subject["bucket"]["name"], subject["object"]["key"]) for subject in subjects]
            # S3 encodes the key as a form does. Both readings are given for EventBridge, which may not.
            urls = [f"s3://{bucket}/{unquote_plus(key)}" for bucket, key in keys]
            return urls + [f"s3://{bucket}/{key}" for bucket, key in keys if "detail" in event]
        except (ValueError, RecursionError, AttributeError, KeyError, TypeError):
            logger.warning("a message is not an S3 event, so all of %s is invalidated", self._url)
            return [self._url]
