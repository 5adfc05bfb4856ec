"""Set sequences of faults, each aimed at one weak point. Plait must come through; a planted bug must not."""

import asyncio

from tests.cluster.nemesis import faults
from tests.cluster.nemesis.stage import Stage

DEPOSALS = 2


async def lose_a_primary(stage: Stage) -> None:
    """A primary takes batches that reach no backup, and then dies."""
    status = await stage.heal()
    primary = stage.cluster.others(stage.cluster.at(status.sequencer))[0]
    await faults.isolate(stage, primary)
    await asyncio.sleep(2)
    primary.kill()


async def depose_the_sequencer(stage: Stage) -> None:
    """The sequencer sleeps through its replacement, and wakes with only etcd to tell it so."""
    for _ in range(DEPOSALS):
        old = stage.cluster.at((await stage.heal()).sequencer)
        old.pause()
        await asyncio.sleep(0.2)  # reports gather in its sockets, so it will wake with a cut to commit
        await faults.cut_from_peers(stage, old)

        async def replaced(old=old) -> bool:
            return await stage.sequencer() not in (None, old)

        await stage.until("a new sequencer", replaced)
        await asyncio.sleep(0.5)
        old.revive()
        await asyncio.sleep(1)
