"""Watches the product from outside: which rare paths run, and what it logs."""

import logging
import re
from contextlib import ExitStack
from unittest.mock import patch

from plait.cluster.follower import Follower
from plait.cluster.sequencing import Sequencing
from plait.log.collector import Collector
from plait.log.holdings import Holdings
from plait.log.intake import Intake
from plait.log.ledger import Snapshot
from plait.log.ordered_reads import OrderedReader
from plait.log.rewrite import Rewriter
from plait.machines.coordinator.transactions import LateCall
from plait.machines.host import Host
from plait.ordering.box import Box
from plait.ordering.changes import TakeOver
from plait.storage.annex import Annex
from plait.storage.cache import IndexCache
from plait.storage.cold.folder import first_folder
from plait.storage.cold.tier import Tier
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
    ("page from memory", Holdings, "scan_recent", lambda holdings, *_: holdings._recent._kept),
    ("verdict with its batch", Host, "_store", lambda host, entry: any(sent.cargo for sent in host._sent)),
    ("index evicted", IndexCache, "_evict", lambda *_: True),
    ("paging", OrderedReader, "page", lambda reader, names, cursor, *_: cursor.end and cursor.position),
    (
        "takeover",
        Sequencing,
        "_announce",
        lambda sequencing, cut: any(p.change == TakeOver(sequencing._state.me) for p in cut.proposals),
    ),
    (
        "snapshot",
        Follower,
        "_step",
        lambda follower, step: isinstance(step, Snapshot) and follower._state.head.cut,
    ),
    ("aggregator relay", Sequencing, "_relay", lambda *_: True),
    ("annex copy", Annex, "seal", lambda *_: True),
    ("prune", Box, "prune", lambda *_: True),
    ("recover", Box, "restore", lambda *_: True),
    ("late call refused", LateCall, "__init__", lambda *_: True),
]
COLD_CALLS = [
    ("move to the bucket", Tier, "write", lambda *_: True),
    ("cold rewrite", Rewriter, "_rewrite", lambda rewriter, sources, *_: any(s.cold for s in sources)),
    ("cold annex", Tier, "write", lambda tier, disk, *_: isinstance(disk, Annex)),
    ("cold read", Tier, "read", lambda *_: True),
    ("cold parts deleted", Collector, "_delete", lambda *_: True),
]
EXPECTED_LOGS = {
    "appends wait": r"^appends wait: ",
    "stop without a hand-over": r"^could not hand over",
    "bucket outage": r"old data stays where it is meanwhile$",
    "bucket works again": r"^the bucket \S+ works again",
    "index rebuilt": r"rebuilding the index",
    "disk full": r"refusing appends",
    "disk has room again": r"the disk has room again",
    "subscription outlasts an outage": r"a subscription is still waiting",
    "group outlasts an outage": r"^group \S+ is still waiting",
    "group left without a commit": r"^group \S+ may repeat some records",
    "Kafka client turned away": r"closing the connection .* has not joined its cluster yet",
    "hoarder closed": r"closing the connection .* others need the memory",
    "etcd does not answer": r"^(no etcd endpoint is reachable|etcd has no quorum)$",
    "etcd is full": r"^etcd is out of space$",
    "etcd answers again": r"etcd answers again",
}
DAMAGE_LOGS = {
    "damage reported": r"damaged|cut short",
    "mend": r"^mended",
}
TWIN_LOGS = {"folder given up": "copies its cold data to", "folder left": "may be a copy or have one"}
LOST_ETCD_LOGS = {"halt": r"^halting", "resumption": r"etcd agrees with this server again"}


def watch(world: World, stack: ExitStack) -> None:
    for path, owner, name, test in CALLS + COLD_CALLS:
        stack.enter_context(patch.object(owner, name, _counting(world, path, getattr(owner, name), test)))
    logger = logging.getLogger("plait")
    stack.enter_context(patch.multiple(logger, handlers=[_Logs(world)], propagate=False))


def _counting(world: World, path: str, method, test):
    def counted(*args, **options):
        world.seen[path] += bool(test(*args))
        return method(*args, **options)

    return counted


def _removed_folders(world: World) -> set[str]:
    known = (member for server in world.servers if server.log for member in server.log.state.servers.values())
    return {first_folder(member.token) for member in known if member.role == "removed"}


class _Logs(logging.Handler):
    def __init__(self, world: World) -> None:
        super().__init__(logging.WARNING)
        self._world = world

    def emit(self, record: logging.LogRecord) -> None:
        world, text = self._world, self.format(record)
        expected = EXPECTED_LOGS | (DAMAGE_LOGS if world.damaged else {})
        expected |= TWIN_LOGS if world.has_twin or world.damaged else {}  # a lost claim looks like a twin's
        expected |= LOST_ETCD_LOGS if world.etcd.replaced else {}
        if gone := "|".join(_removed_folders(world)):  # a server may not know yet that it has been removed
            expected |= {"folder taken from a removed server": rf"is damaged: \S+/({gone})[/ ]"}
        paths = [path for path, pattern in expected.items() if re.search(pattern, text)]
        if paths and not record.exc_info:
            world.seen[paths[0]] += 1
        else:
            world.scheduler.errors.append(f"an unexpected log record: {text}")
