"""What caches count. Each adds its own to totals in Plait now and then."""

from dataclasses import dataclass, fields

import plait


@dataclass(slots=True)
class Stats:
    hits: int = 0  # answers about paths that came from memory
    misses: int = 0
    block_hits: int = 0  # reads of content that came wholly from disk
    block_misses: int = 0
    bytes_saved: int = 0
    store_calls: int = 0  # made for reads
    changes_heard: int = 0  # an intent and its invalidation are two
    resumes: int = 0
    resyncs: int = 0

    @property
    def store_calls_saved(self) -> int:
        return self.hits + self.block_hits


COUNTS = [field.name for field in fields(Stats)]


def publish(log: plait.Log, namespace: str, stats: Stats, published: Stats) -> None:
    for count in COUNTS:
        if more := (now := getattr(stats, count)) - getattr(published, count):
            setattr(published, count, now)  # first, since too few is better than twice
            log.namespace(namespace).counter(count).add(more)


def totals(log: plait.Log, namespace: str) -> Stats:
    return Stats(*(log.namespace(namespace).counter(count).get() for count in COUNTS))
