"""Chooses the cheapest standby mode that would recover in time. It only decides; the worker acts."""

from collections import Counter
from typing import NamedTuple

from plait.jobs.modes import MODES, Mode
from plait.jobs.stored import JobRecord, Measures, View

LONGEST_SILENCE_SECONDS = 3.0
SHORTEST_SILENCE_SECONDS = 0.5
BEATS_PER_SILENCE = 5
MAX_LOAD = 0.75  # a job that is busier would never catch up, whatever its mode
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


def predict(
    measures: Measures, silence: float, state_bytes: int, replay_bytes: int, positions_per_second: float
) -> dict[Mode, float]:
    """For each mode, the seconds from a worker's falling silent until its key groups have caught up."""
    tick = silence / BEATS_PER_SILENCE
    takeover = silence + tick + measures.epoch_seconds
    hot = takeover + replay_bytes / measures.replay_bytes_per_second
    cold = hot + replay_bytes / measures.load_bytes_per_second
    deployed = cold + state_bytes / measures.load_bytes_per_second
    outages = (deployed + measures.start_seconds, deployed, cold, hot, takeover, 2 * measures.epoch_seconds)
    load = min(positions_per_second * measures.seconds_per_position, MAX_LOAD)
    return {mode: outage / (1 - load) for mode, outage in zip(MODES, outages, strict=True)}


def predict_worst(view: View, silence: float, positions_per_second: float) -> dict[Mode, float]:
    """Whichever worker fails."""
    state: Counter[str | None] = Counter()
    replay: Counter[str | None] = Counter()
    places = view.plan.places if view.plan else []
    for (_, group), commit in view.commits.items():
        owner = places[group].primary if places else None
        state[owner] += commit.checkpoint.bytes if commit.checkpoint else 0
        replay[owner] += commit.replay_bytes
    each = [
        predict(worker.measures, silence, state[worker.id], replay[worker.id], positions_per_second)
        for worker in view.workers.values()
    ]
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
