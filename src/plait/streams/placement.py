"""Gives each key group a primary and a standby. Groups stay put when they can, and move only once ready."""

from collections import Counter
from collections.abc import Collection, Iterable

from msgspec.structs import replace

from plait.jobs.stored import Place, WorkerRecord


def regulars(workers: Iterable[WorkerRecord]) -> list[str]:
    """Those that are not spares."""
    taken: Counter[str] = Counter()
    found = []
    for worker in sorted(workers, key=lambda worker: (worker.rank, worker.id)):
        taken[worker.launcher] += 1
        if taken[worker.launcher] <= worker.slots:
            found.append(worker.id)
    return found


def place(
    before: list[Place], workers: dict[str, WorkerRecord], source_tasks: int, *, standbys: bool
) -> list[Place]:
    """The first `source_tasks` groups also read the sources, so they are spread evenly too."""
    working = regulars(workers.values())
    places = [_after_news(group, old, workers) for group, old in enumerate(before)]
    bound = [place.successor or place.primary for place in places]
    bound = [owner if owner in working else None for owner in bound]
    _balance(bound, working, range(source_tasks))
    _balance(bound, working, range(len(bound)), movable=range(source_tasks, len(bound)))
    places = [
        Place(place.primary or owner, place.standby, owner if place.primary not in (None, owner) else None)
        for place, owner in zip(places, bound, strict=True)
    ]
    if not standbys:
        return [replace(place, standby=None) for place in places]
    burden: Counter[str] = Counter()
    return [replace(place, standby=_standby(place, workers, working, burden)) for place in places]


def _after_news(group: int, old: Place, workers: dict[str, WorkerRecord]) -> Place:
    primary, standby, successor = (
        w if w in workers else None for w in (old.primary, old.standby, old.successor)
    )
    if successor and group in workers[successor].ready:
        return Place(successor, standby)
    return Place(primary or standby or successor, standby, successor)


def _balance(
    owners: list[str | None], working: list[str], groups: range, movable: Collection[int] | None = None
) -> None:
    def share(worker: str | None) -> int:
        return sum(owners[group] == worker for group in groups)

    for group in groups:
        owners[group] = owners[group] or min(working, key=share)
    for group in groups if movable is None else movable:
        if share(owners[group]) > share(idlest := min(working, key=share)) + 1:
            owners[group] = idlest


def _standby(
    place: Place, workers: dict[str, WorkerRecord], working: list[str], burden: Counter[str]
) -> str | None:
    """Best on another machine, and then on a spare."""
    assert place.primary
    primary = workers[place.primary]

    def drawbacks(worker: WorkerRecord) -> tuple[bool, bool, bool, int]:
        return (
            worker.host == primary.host,
            worker.id in working,
            worker.id != place.standby,
            burden[worker.id],
        )

    others = [worker for _, worker in sorted(workers.items()) if worker is not primary]
    if not others:
        return None
    burden[chosen := min(others, key=drawbacks).id] += 1
    return chosen
