"""A machine that is loaded from its log must equal the live one. This holds for every kind of machine."""

from collections import deque
from contextlib import ExitStack
from copy import deepcopy
from unittest.mock import patch

from plait.machines.entries import Entry, encode
from plait.machines.host import Host
from plait.machines.replay import Replay
from plait.machines.sessions import Sessions
from tests.simulation.world import World

# A machine's notes for its service, and a heap in which some entries are out of date.
NOT_STATE = {"touched", "changed", "granted", "news", "_deadlines"}
_receipts = Sessions.receipts  # as it is before any bug is planted


def watch(world: World, stack: ExitStack) -> None:
    """All hosts must agree at each offset, and so must a spare copy that is loaded from each snapshot."""
    init = Host.__init__
    logs: dict[tuple[int, int], Entry] = {}  # by topic and offset
    agreed: dict[tuple[int, int], dict[str, object]] = {}

    def compare(topic, replay: Replay) -> None:
        mine = _state(replay)
        theirs = agreed.setdefault((topic.id, replay.offset), mine)
        if parts := [part for part in mine if mine[part] != theirs[part]]:
            world.scheduler.errors.append(
                f"a loaded machine differs from the live one: {topic.name} at offset {replay.offset},"
                f" {mine[parts[0]]!r:.500} and not {theirs[parts[0]]!r:.500} as its {parts[0]}"
            )

    def watched_init(host, log, runtime, topic, machine, *rest) -> None:
        blank = deepcopy(machine)
        init(host, log, runtime, topic, machine, *rest)
        replay, world.history.dense = host._replay, False

        def feed(entry: Entry) -> list[object]:
            new, chunk, was_whole = (topic.id, replay.offset) not in logs, entry.chunk, replay.whole
            if new:
                logs[topic.id, replay.offset] = deepcopy(entry)
            results = Replay.feed(replay, entry)
            if replay.whole:
                compare(topic, replay)
                world.seen["machine loaded from a snapshot"] += not was_whole
            if new and chunk and chunk.last:
                spare = Replay(deepcopy(blank), chunk.snapshot)
                for offset in range(chunk.snapshot, replay.offset):
                    spare.feed(deepcopy(logs[topic.id, offset]))
                compare(topic, spare)
            before = logs.get((topic.id, replay.offset - 2))
            if before and before.chunk and not before.chunk.last:
                went_on = chunk and chunk.snapshot == before.chunk.snapshot
                world.seen["snapshot in chunks" if went_on else "snapshot cut short"] += 1
            return results

        replay.feed = feed

    stack.enter_context(patch.object(Host, "__init__", watched_init))


def _state(replay: Replay) -> dict[str, object]:
    """Read from the objects themselves, since a snapshot may be the very thing that is wrong."""
    sessions, machine = replay._sessions, replay._machine
    return {
        "fields": _frozen(machine),
        "snapshot": list(machine.snapshot()),
        "time": replay._step.time_ms,
        "verdicts": dict(replay.verdicts),
        "sessions": encode([sessions.known_from, list(sessions.all.values())]),
        "results": {(r.client, r.sequence): encode(r) for r in _receipts(sessions, encode)},
    }


def _frozen(thing: object) -> object:
    """As plain values, in which the order of a dict does not count."""
    if isinstance(thing, dict):
        return {key: _frozen(value) for key, value in thing.items()}
    if isinstance(thing, list | tuple | deque):
        return list(map(_frozen, thing))
    if isinstance(thing, set):
        return frozenset(thing)
    if (
        names := getattr(thing, "__struct_fields__", None)
        or getattr(thing, "__slots__", None)
        or getattr(thing, "__dict__", None)
    ):
        return {name: _frozen(getattr(thing, name)) for name in names if name not in NOT_STATE}
    return thing
