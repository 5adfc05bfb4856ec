"""One run: start a cluster and its clients, do harm, heal, require progress, and read everything back."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from random import Random

import plait
from tests.cluster.nemesis import appends, diagnoses, faults, scripts
from tests.cluster.nemesis.cluster import Cluster
from tests.cluster.nemesis.history import History
from tests.cluster.nemesis.pipeline import Pipeline
from tests.cluster.nemesis.stage import Stage

SCRIPTS = {
    script.__name__: script
    for script in (
        *(scripts.lose_a_primary, scripts.depose_the_sequencer, diagnoses.brief_pauses),
        *(diagnoses.replicas_apart, diagnoses.sequencer_out_of_reach, diagnoses.etcd_without_quorum),
    )
}
START_SECONDS = 60


@dataclass(frozen=True)
class Plan:
    seed: int
    seconds: float
    scripts: Sequence[str]
    servers: int
    bug: str | None
    patience: float  # in seconds, for anything that must happen
    pipeline: bool


async def run(plan: Plan, folder: Path) -> History:
    history = History()
    with closing(Cluster(folder, plan.servers, plan.bug, history)) as cluster:
        cluster.heal()
        async with plait.aconnect(cluster.addresses, timeout=3, connect_timeout=START_SECONDS) as admin:
            stage = Stage(cluster, admin, history, Random(plan.seed), START_SECONDS)
            await stage.heal()
            if plan.pipeline:
                history.judged = True
                await Pipeline(stage, folder).run(plan.seconds, plan.patience)
            else:
                await _observe(stage, plan)
    return history


async def _observe(stage: Stage, plan: Plan) -> None:
    async with appends.working(stage, plan.seed, plan.patience):
        stage.patience = plan.patience
        for script in plan.scripts:
            stage.say(script)
            await SCRIPTS[script](stage)
        await faults.torment(stage, plan.seconds, faults.FAULTS, stage.sequencer)
        await stage.heal()
