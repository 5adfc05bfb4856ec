"""What the dashboard shows, but for records. A long list is cut to its most notable rows."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

import plait
from plait.jobs.stored import MAP, NAMESPACE_PREFIX, Entry, View
from plait.jobs.summary import JobInfo, summarize
from plait.wire.counts import BOUNDS_SECONDS, Counts

MAX_ROWS = 100
MAX_NAMESPACES = 50  # each takes a connection
MAX_CLAIMS = 5
COUNTS_WAIT_SECONDS = 1.0

Report = Callable[[plait.AsyncLog], Awaitable[object]]


async def status(log: plait.AsyncLog) -> object:
    async def counts_of(server: plait.ServerInfo) -> Counts | None:
        if server.lag_cuts is not None:  # it is heard
            with suppress(plait.Unavailable, TimeoutError):
                async with asyncio.timeout(COUNTS_WAIT_SECONDS):
                    return await log.counts(server.address if len(found.servers) > 1 else None)
        return None

    found = await log.status()
    counts = await asyncio.gather(*map(counts_of, found.servers))
    return {"status": found, "counts": counts, "bounds": BOUNDS_SECONDS, "version": plait.__version__}


async def shards(log: plait.AsyncLog) -> object:
    found = await log.shards()
    return _some([shard for shard in found if shard.state == "open"]) | {
        "finalized": sum(shard.state == "finalized" for shard in found)
    }


async def topics(log: plait.AsyncLog) -> object:
    def size(topic: plait.TopicInfo) -> int:
        return sum(partition.bytes for partition in topic.partitions)

    return _some(
        [
            {
                "name": topic.name,
                "partitions": len(topic.partitions),
                "appended": sum(partition.end_offset for partition in topic.partitions),
                "bytes": size(topic),
                "stale": topic.stale,
            }
            for topic in sorted(await log.topics(), key=size, reverse=True)
        ]
    )


async def groups(log: plait.AsyncLog) -> object:
    return _some(
        [
            {
                "name": group.name,
                "state": group.state,
                "members": len(group.members),
                "topics": sorted({offset.topic for offset in group.offsets})[:MAX_ROWS],
                "lag": group.lag,
                "stale": group.stale,
            }
            for group in sorted(await log.groups(), key=lambda group: (-group.lag, group.name))
        ]
    )


async def objects(log: plait.AsyncLog) -> object:
    spaces = [name for name in await log.namespaces() if not name.startswith(NAMESPACE_PREFIX)]
    found: list[tuple[str, plait.ObjectInfo]] = []
    for space in sorted(spaces, key=lambda name: name != "default")[:MAX_NAMESPACES]:
        with suppress(plait.Denied):
            found += [(space, info) for info in await log.namespace(space).objects()]
    found.sort(key=lambda row: (-len(row[1].waiters), -len(row[1].holders), row[1].kind != "queue"))
    rows = [
        {
            "namespace": space,
            "name": info.name,
            "kind": info.kind,
            "size": info.size,
            "held": len(info.holders),
            # As text, since JavaScript would round the fences of a restored log.
            "holders": [{"owner": one.owner, "fence": str(one.fence)} for one in info.holders[:MAX_CLAIMS]],
            "waiting": len(info.waiters),
        }
        for space, info in found[:MAX_ROWS]
    ]
    return {"rows": rows, "total": len(found), "unread_namespaces": max(len(spaces) - MAX_NAMESPACES, 0)}


async def jobs(log: plait.AsyncLog) -> object:
    found, unreadable = await all_jobs(log)
    found.sort(key=lambda job: (job.state != "failed", job.state != "running"))
    return _some(found) | {"unreadable": unreadable[:MAX_ROWS]}


async def all_jobs(log: plait.AsyncLog) -> tuple[list[JobInfo], list[str]]:
    """Those that can be read, and for each other one why not."""
    views, unreadable = {}, []
    for space in sorted(await log.namespaces()):
        if (name := space.removeprefix(NAMESPACE_PREFIX)) != space:
            try:
                entries = log.namespace(space).map(MAP, type=Entry).items()
                views[name] = View.of(name, {key: entry async for key, entry in entries})
            except (plait.Denied, plait.Invalid) as error:
                unreadable.append(f"Job {name} is not shown: {error}")
    found = await log.topics() if views else []
    return [summarize(name, view, found) for name, view in views.items() if view.job], unreadable


def _some(rows: Sequence[object]) -> dict[str, object]:
    return {"rows": rows[:MAX_ROWS], "total": len(rows)}


REPORTS: dict[str, Report] = {
    report.__name__: report for report in (status, shards, topics, groups, objects, jobs)
}
