"""Holds a history against the objects' promises. It knows only what clients saw."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise

from msgspec.structs import replace

from tests.linearizability import porcupine
from tests.linearizability.history import Call
from tests.linearizability.workloads import LAST_KEY

Calls = list[Call]


def violations(history: Iterable[Call]) -> list[str]:
    """The history must end with a `Workload.conclude`."""
    of: dict[str, Calls] = defaultdict(list)
    for call in history:
        of[call.model].append(call)
    return [
        *_linearizability([*of["register"], *of["lock"], *_as_in_ledger(of["bank"], of["ledger"])]),
        *_holders(of["lock"]),
        *_ledger(of["bank"], of["ledger"]),
        *_queue(of["queue"]),
        *_watches(of["watch"], of["register"]),
    ]


def _by_subject(calls: Iterable[Call]) -> dict[str, Calls]:
    groups: dict[str, Calls] = defaultdict(list)
    for call in calls:
        groups[call.subject].append(call)
    return groups


def _linearizability(calls: Calls) -> Iterator[str]:
    """Without the refused calls, so that any trace of one is illegal, and the reads that gave nothing."""
    histories = _by_subject(
        call
        for call in calls
        if call.outcome == "done" or (call.outcome == "unknown" and call.action not in ("read", "audit"))
    )
    for subject, verdict in zip(histories, porcupine.verdicts(list(histories.values())), strict=True):
        if verdict != "Ok":
            problem = "not linearizable" if verdict == "Illegal" else "too hard to check"
            yield f"{problem}: the {len(histories[subject])} calls to {subject!r}"


def _holders(calls: Calls) -> Iterator[str]:
    """The lock's model implies all of this, but could not say which promise is broken."""
    acquires = sorted((call for call in calls if call.action == "acquire"), key=lambda call: call.result)
    safe_until = {call.args[0]: call.began for call in calls if call.action == "release"}
    for earlier, later in pairwise(acquires):
        if earlier.result == later.result or later.ended < earlier.began:
            yield f"fences do not rise: {earlier}, {later}"
        elif later.ended < safe_until[earlier.result[0]]:
            yield f"two holders: {later} came before `lost` was set for {earlier}"
    passed_on = {earlier.result[0]: later.ended for earlier, later in pairwise(acquires)}
    for call in calls:
        if (
            call.action == "write"
            and call.result == [1]
            and passed_on.get(call.args[0], call.began) < call.began
        ):
            yield f"a stale fence wrote: {call}"


def _as_in_ledger(bank: Calls, ledger: Calls) -> Iterator[Call]:
    """A transfer counts if and only if its records do, and they say which balances it read."""
    saw = {entry.args[0]: entry.args[1:] for entry in ledger}
    for call in bank:
        if call.action == "audit" or call.id in saw:
            yield replace(call, result=saw.get(call.id, call.result))


def _ledger(bank: Calls, ledger: Calls) -> Iterator[str]:
    partitions: dict[int, list[str]] = defaultdict(list)
    for entry in ledger:
        partitions[entry.args[0]].append(entry.subject)
    allowed = {"done": [["0", "1"]], "refused": [[]], "unknown": [["0", "1"], []]}
    for call in bank:
        if call.action == "transfer" and sorted(partitions[call.id]) not in allowed[call.outcome]:
            yield f"not all or nothing: {call} has records in partitions {partitions[call.id]}"


def _queue(calls: Calls) -> Iterator[str]:
    stories: dict[int, dict[str, Calls]] = defaultdict(lambda: defaultdict(list))  # by item and action
    for call in calls:
        stories[call.args[0]][call.action].append(call)
    for item, story in stories.items():
        outcome = story["put"][0].outcome if story["put"] else "refused"
        seen = story["delivery"] + story["left"]
        ends = [call for call in story["acknowledge"] if call.outcome == "done"]
        counts = [call.args[1] for call in story["delivery"]]
        if outcome == "refused" and seen:
            yield f"an item came from nowhere: {seen[0]}"
        if (outcome == "done" or seen) and not (story["acknowledge"] or story["left"]):
            yield f"an item was lost: {item}"
        if len(ends + story["left"]) > 1 or (ends and ends[0].args[1] < max(counts)):
            yield f"an item came again after it was done: {item}"
        if len(set(counts)) < len(counts):
            yield f"an item went to two workers at once: {item}"


def _watches(changes: Calls, registers: Calls) -> Iterator[str]:
    """The last watch must have each write once, and the others must be its beginnings."""
    watches = [
        [(call.action, *call.args[1:]) for call in sorted(calls, key=lambda call: call.args)]
        for calls in _by_subject(call for call in changes if call.outcome == "done").values()
    ]
    whole = max(watches, key=lambda watch: (watch[-1][0] == LAST_KEY, len(watch)))
    if any(watch != whole[: len(watch)] for watch in watches):
        yield "a watch has a gap: two watches differ"
    if any(earlier[1] >= later[1] for earlier, later in pairwise(whole)):
        yield "a watch goes back: its positions do not rise"
    times_seen = Counter(value for _, _, value in whole)
    for call in registers:
        if call.subject.startswith("map") and call.action in ("write", "swap"):
            stored = call.outcome == "done" and call.result != [0]
            if times_seen[call.args[-1]] not in ((0, 1) if call.outcome == "unknown" else (stored,)):
                yield f"a watch has a gap or a repeat: it showed {times_seen[call.args[-1]]} of {call}"
