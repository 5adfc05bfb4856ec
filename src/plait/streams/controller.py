"""Chooses the cheapest standby mode that would recover in time. It only decides; the worker acts."""

import math
from collections import Counter
from typing import NamedTuple

from plait.jobs.modes import MODES, Mode
from plait.jobs.stored import JobRecord, Measures, View
from plait.streams.pacing import FIRST_EPOCH_ROWS, MAX_GROWTH

LONGEST_SILENCE_SECONDS = 3.0
SHORTEST_SILENCE_SECONDS = 0.5
BEATS_PER_SILENCE, MAX_TICK_SECONDS = 5, 0.2
WAIT_SECONDS = 0.05  # an idle stage looks at its duties this often
MAX_LOAD = 0.99  # a job that is busier would never catch up, whatever its mode
# It moves up soon. It moves down only to a mode that has long had room to spare, so it does not flap.
UP_AFTER_SECONDS = 1.0
DOWN_AFTER_SECONDS = 30.0
DOWN_MARGIN = 0.8


class Decision(NamedTuple):
    mode: Mode
    reason: str


def silence_seconds(job: JobRecord) -> float:
    """After how long without a word a worker counts as dead."""
    wanted = LONGEST_SILENCE_SECONDS if job.recover_within is None else job.recover_within / 3
    return min(max(wanted, SHORTEST_SILENCE_SECONDS), LONGEST_SILENCE_SECONDS)


def tick_seconds(silence: float) -> float:
    """A worker's pause between heartbeats."""
    return min(silence / BEATS_PER_SILENCE, MAX_TICK_SECONDS)


class Debt(NamedTuple):
    """The bytes that stand between a new primary and the old one's last commits."""

    state: int
    unread: int  # by stage, the most that any one key group has: the others' come with it
    replay: int


def predict(measures: Measures, silence: float, debt: Debt, records_per_second: float) -> dict[Mode, float]:
    """For each mode, the seconds from a worker's falling silent until its key groups have caught up."""
    held_up = max(silence, measures.commit_limit_seconds)  # if it stops in the middle of a commit
    # Another worker's next look finds it gone. That one changes the plan, and its stages see their duties.
    look = tick_seconds(silence) + measures.chore_seconds
    active = max(held_up, silence + look + measures.chore_seconds + WAIT_SECONDS)
    hot = active + debt.replay / measures.replay_bytes_per_second
    cold = hot + debt.unread / measures.read_bytes_per_second
    deployed = cold + debt.state / measures.load_bytes_per_second
    outages = (deployed + measures.start_seconds, deployed, cold, hot, active, held_up)
    return {
        mode: _caught_up(outage, measures, records_per_second)
        for mode, outage in zip(MODES, outages, strict=True)
    }


def _caught_up(outage: float, measures: Measures, records_per_second: float) -> float:
    """Input goes on coming all the while."""
    epochs = 3  # for what was left between the stages, for the backlog, and for what came during those
    limit = min(filter(None, measures.epoch_rows), default=FIRST_EPOCH_ROWS)
    if (backlog := outage * records_per_second) > limit:  # the epochs must first grow
        epochs += math.ceil(math.log(backlog / limit, MAX_GROWTH))
    load = min(records_per_second * measures.seconds_per_record, MAX_LOAD)
    return (outage + epochs * measures.epoch_seconds) / (1 - load)


def primaries(view: View) -> dict[str, list[int]]:
    """The living, with their key groups. Before there is a plan, any worker may get them all."""
    found: dict[str, list[int]] = {}
    for group, place in enumerate(view.plan.places if view.plan else ()):
        if place.primary in view.workers:
            found.setdefault(place.primary, []).append(group)
    return found or {worker: list(range(view.job.key_groups if view.job else 0)) for worker in view.workers}


def predict_worst(view: View, silence: float, records_per_second: float) -> dict[Mode, float]:
    """Whichever primary fails."""
    each = []
    for worker, groups in primaries(view).items():
        commits = [commit for (_, group), commit in view.commits.items() if group in groups]
        unread: Counter[int] = Counter()
        for commit in commits:
            unread |= Counter({commit.task[0]: commit.replay_bytes})
        state = sum(commit.checkpoint.bytes for commit in commits if commit.checkpoint)
        debt = Debt(state, unread.total(), sum(commit.replay_bytes for commit in commits))
        each.append(predict(view.workers[worker].measures, silence, debt, records_per_second))
    return {mode: round(max(one[mode] for one in each), 3) for mode in MODES}


class Controller:
    def __init__(self) -> None:
        self._too_slow_since: float | None = None
        self._roomy_since: dict[Mode, float] = {}

    def decide(
        self, job: JobRecord, mode: Mode | None, predictions: dict[Mode, float], now: float
    ) -> Decision:
        """`mode` is the present one, if there is one yet."""
        if job.standby:
            return Decision(job.standby, "the mode is fixed")
        if (target := job.recover_within) is None:
            return Decision("passive", "the job has no recovery target")
        if job.end is not None:
            return Decision("passive", "the job runs to an end, so a standby would only slow it")
        fitting = [candidate for candidate in MODES if predictions[candidate] <= target]
        best = fitting[0] if fitting else "active_replication"
        self._roomy_since = {
            candidate: self._roomy_since.get(candidate, now)
            for candidate in MODES
            if predictions[candidate] <= DOWN_MARGIN * target
        }
        if mode is None or mode in fitting or mode == best:
            self._too_slow_since = None
            settled = [m for m, since in self._roomy_since.items() if now - since >= DOWN_AFTER_SECONDS]
            mode = min([mode or best, *settled], key=list(MODES).index)
        elif self._too_slow_since is None:
            self._too_slow_since = now
        elif now - self._too_slow_since >= UP_AFTER_SECONDS:
            mode, self._too_slow_since = best, None
        if not fitting:
            return Decision(mode, f"no mode recovers within {target:g} s; the fastest is {best}")
        if mode == best:
            return Decision(mode, f"it is the cheapest mode that recovers within {target:g} s")
        if mode in fitting:
            return Decision(mode, f"{best} would do too, but has not had room to spare for long enough")
        return Decision(mode, f"it no longer recovers within {target:g} s; {best} is next")
