"""`plait cache`."""

import time
from dataclasses import asdict

from cyclopts import App

from plait.cli.failures import Misuse
from plait.cli.options import Json, Namespace, Server, connect, misuse_if_invalid
from plait.cli.output import print_fields, print_json, print_table, say
from plait.cli.units import counted, parse_duration
from plait.errors import Error

app = App(name="cache")

# Each command imports plait.cache itself, so that --help works without the extra.
NAMESPACE = "plait-cache"


@app.command(sort_key=0)
def watch(
    url: str,
    /,
    *,
    queue: str | None = None,
    endpoint_url: str | None = None,
    namespace: Namespace = NAMESPACE,
    server: Server = None,
) -> None:
    """Turn the changes that are made without Plait into invalidations, until Ctrl-C.

    Args:
        url: A local folder, or s3://BUCKET[/PREFIX].
        queue: For S3, the URL of the SQS queue that gets its event notifications. Messages are deleted.
        endpoint_url: Where SQS is, if not at AWS.
    """
    from plait.cache import feeds, names

    with misuse_if_invalid():
        name = names.names_of(url)[0]
    protocol = name.partition("/")[0]
    if protocol not in (names.LOCAL, "s3"):
        raise Misuse(f"there is no feed for {protocol}; give one to plait.cache.watch in Python")
    if (protocol == "s3") != (queue is not None):
        raise Misuse("--queue is needed for S3, and only for S3")
    url = names.as_url(name)
    with connect(server) as log:
        try:
            feed: feeds.Feed = (
                feeds.SqsFeed(queue, url, endpoint_url=endpoint_url)
                if queue
                else feeds.LocalFeed(url.removeprefix("file://"))
            )
            say(f"watching {url}")
            feeds.watch(log, feed, namespace=namespace)
        except Exception as error:
            if not type(error).__module__.startswith("botocore."):
                raise
            raise Error(f"the queue cannot be read: {error}") from None


@app.command(sort_key=1)
def invalidate(url: str, /, *more: str, namespace: Namespace = NAMESPACE, server: Server = None) -> None:
    """Have every cache ask the store again about these paths and all that is in them."""
    from plait.cache import feeds

    with connect(server) as log, misuse_if_invalid():
        feeds.invalidate(log, url, *more, namespace=namespace)
    say(f"invalidated {counted(1 + len(more), 'path')}")


@app.command(sort_key=2)
def settle(
    url: str, /, *, older_than: str = "1h", namespace: Namespace = NAMESPACE, server: Server = None
) -> None:
    """Close the intents that dead writers left at or under a path, so that it is cached again.

    Args:
        older_than: Only those opened this long ago. Be sure that their uploads can no longer land.
    """
    from plait.cache import intents, names

    if (age := parse_duration(older_than)) is None:
        raise Misuse("--older-than takes a duration such as 10m")
    with connect(server) as log, misuse_if_invalid():
        folders, opened = names.names_of(url), intents.Intents(log, namespace)
        within = {
            key: intent
            for key, intent in opened.all()
            if any(names.is_within(intents.name_in(key), folder) for folder in folders)
        }
        old = [key for key, intent in within.items() if intent.opened <= time.time() - age.total_seconds()]
        closed = opened.map.delete_many(old)
    say(f"closed {counted(closed, 'intent')}, and left {len(within) - len(old)} younger than {older_than}")


@app.command(sort_key=3)
def stats(*, namespace: Namespace = NAMESPACE, server: Server = None, json: Json = False) -> None:
    """Show all caches' hits, the store calls that they saved, and the open intents."""
    from plait.cache import intents, names
    from plait.cache.stats import totals

    with connect(server) as log, misuse_if_invalid():
        opened, counts = intents.Intents(log, namespace), totals(log, namespace)
        found = sorted((names.as_url(intents.name_in(k)), i.writer, i.opened) for k, i in opened.all())
        readers = opened.readers()
    report = {"store_calls_saved": counts.store_calls_saved, **asdict(counts), "strong_mounts": len(readers)}
    if json:
        print_json(report | {"open_intents": [{"url": u, "writer": w, "opened": at} for u, w, at in found]})
        return
    print_fields({name.replace("_", " "): n for name, n in report.items()} | {"open intents": len(found)})
    if found:
        print()
        print_table(("url", "writer", "seconds"), ((u, w, round(time.time() - at)) for u, w, at in found))
