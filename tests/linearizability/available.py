"""Flake ids must be unique, and available objects must converge with nothing lost."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import pairwise
from random import Random

from plait.client.aio import AsyncLog
from tests.linearizability.history import Call, Recorder
from tests.linearizability.workloads import Action

IDS_AT_ONCE = 100  # more than a first block


class AvailableWorkload:
    def __init__(self, log: AsyncLog, recorder: Recorder, random: Random) -> None:
        self._log = log
        self._record = recorder
        self._random = random
        self._name = str(recorder.unique())

    def actions(self) -> list[Action]:
        return [self.take_ids, self.count, self.add_member, self.put]

    async def take_ids(self) -> None:
        ids = self._log.ids("ids")
        self._record.note("available", self._name, "ids", *[await ids.next() for _ in range(IDS_AT_ONCE)])

    async def count(self) -> None:
        with self._record.calling("available", self._name, "count", 1) as call:
            call.result = [await self._log.available.counter("counter").add(1)]

    async def add_member(self) -> None:
        with self._record.calling("available", self._name, "add", member := self._record.unique()):
            await self._log.available.set("set").add(member)

    async def put(self) -> None:
        await self._log.available.map("map").put(self._random.randrange(5), self._record.unique())


async def state(log: AsyncLog) -> tuple[int, set[int], dict[int, set[int]]]:
    """The counter, the set and the map, as the client's server has them."""
    available = log.available
    values = {key: set(siblings) for key, siblings in await available.map("map").all_items()}
    return await available.counter("counter").get(), await available.set("set").members(), values


def violations(calls: list[Call], total: int, members: set[int]) -> Iterator[str]:
    """`total` and `members` are what all servers have come to agree on."""
    of: dict[tuple[str, str], list[Call]] = defaultdict(list)
    for call in calls:
        of[call.action, call.outcome].append(call)
    ids = Counter(id for call in of["ids", "done"] for id in call.args)
    yield from (f"an id was given twice: {id}" for id, times in ids.items() if times > 1)
    done, unknown = len(of["count", "done"]), len(of["count", "unknown"])
    if not done <= total <= done + unknown:
        yield f"the counter is wrong: {total} after {done} additions and {unknown} in doubt"
    for earlier, later in pairwise(sorted(of["count", "done"], key=lambda call: (call.subject, call.began))):
        if earlier.subject == later.subject and later.result <= earlier.result:
            yield f"the counter went back: {earlier}, {later}"
    added, doubtful = ({call.args[0] for call in of["add", outcome]} for outcome in ("done", "unknown"))
    yield from (f"a member was lost: {member}" for member in added - members)
    yield from (f"a member came from nowhere: {member}" for member in members - added - doubtful)
