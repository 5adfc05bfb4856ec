"""Watches the product from outside: which rare paths run, and what it logs."""

import logging
import re
from contextlib import ExitStack
from unittest.mock import patch

from plait.log.intake import Intake
from plait.log.ordered_reads import OrderedReader
from plait.storage.cache import IndexCache
from plait.storage.store import Store
from tests.simulation.world import World

# A path has run when this method is called with arguments that pass this test.
CALLS = [
    ("roll", Store, "begin_segment", lambda *_: True),
    ("rewrite", Store, "replace", lambda *_: True),
    ("merge", Store, "replace", lambda store, old, run: len(old) > 1),
    ("retry recognized", Intake, "_original", lambda *_: True),
    (
        "producer forgotten",
        Intake,
        "_follows",
        lambda intake, partition, *_: partition.end.producers_known_from,
    ),
    ("index evicted", IndexCache, "_evict", lambda *_: True),
    ("paging", OrderedReader, "page", lambda reader, names, cursor: cursor.end and cursor.position),
]
EXPECTED_LOGS = {
    "index rebuilt": r"rebuilding the index",
    "disk full": r"refusing appends",
    "disk has room again": r"the disk has room again",
    "subscription outlasts an outage": r"a subscription is still waiting",
    "hoarder closed": r"closing the connection .* others need the memory",
}
DAMAGE_LOG = r"damaged|cut short"


def watch(world: World, stack: ExitStack) -> None:
    for path, owner, name, test in CALLS:
        stack.enter_context(patch.object(owner, name, _counting(world, path, getattr(owner, name), test)))
    logger = logging.getLogger("plait")
    stack.enter_context(patch.multiple(logger, handlers=[_Logs(world)], propagate=False))


def _counting(world: World, path: str, method, test):
    def counted(*args):
        world.seen[path] += bool(test(*args))
        return method(*args)

    return counted


class _Logs(logging.Handler):
    def __init__(self, world: World) -> None:
        super().__init__(logging.WARNING)
        self._world = world

    def emit(self, record: logging.LogRecord) -> None:
        world, text = self._world, self.format(record)
        expected = EXPECTED_LOGS | ({"damage reported": DAMAGE_LOG} if world.damaged else {})
        paths = [path for path, pattern in expected.items() if re.search(pattern, text)]
        if paths and not record.exc_info:
            world.seen[paths[0]] += 1
        else:
            world.scheduler.errors.append(f"an unexpected log record: {text}")
