"""A stall must name its layer and its servers, in `status()` and in the error that an append gets."""

import asyncio

import plait
from plait.wire.topics import Pin
from tests.cluster.nemesis.clients import Through
from tests.cluster.nemesis.cluster import Node, hosts
from tests.cluster.nemesis.stage import Stage, Stalled

TOPIC = "diagnosed"
BRIEF_PAUSE_SECONDS = 0.5


async def brief_pauses(stage: Stage) -> None:
    await stage.heal()
    before = [(shard.id, shard.state) for shard in await stage.admin.shards()]
    for server in stage.cluster.servers:
        server.pause()
        await asyncio.sleep(BRIEF_PAUSE_SECONDS)
        server.revive()
        await asyncio.sleep(BRIEF_PAUSE_SECONDS)
    if (after := [(shard.id, shard.state) for shard in await stage.admin.shards()]) != before:
        stage.history.failures.append(f"brief pauses changed the shards from {before} to {after}")


async def replicas_apart(stage: Stage) -> None:
    """The sequencer is drained, or the cluster would use it as a backup and go on."""
    sequencer, ids = await _prepare(stage)
    one, *rest = apart = stage.cluster.others(sequencer)
    await stage.admin.drain_server(ids[sequencer])
    for node in rest:
        stage.cluster.network.split([node.host], hosts(*apart))
    await _expect(stage, one, "replicas", "cannot reach each other", *(node.address for node in apart))
    await stage.admin.undrain_server(ids[sequencer])


async def sequencer_out_of_reach(stage: Stage) -> None:
    """The topic is pinned to the server that is cut off, or its partition would move and go on."""
    sequencer, ids = await _prepare(stage)
    lonely = stage.cluster.others(sequencer)[0]
    await stage.admin.configure_topic(TOPIC, pin=Pin(servers=(ids[lonely],)))
    stage.cluster.network.split([lonely.host], [sequencer.host])
    await _expect(stage, lonely, "sequencer", "cannot reach the sequencer", lonely.address, sequencer.address)
    await stage.admin.configure_topic(TOPIC, pin=Pin())


async def etcd_without_quorum(stage: Stage) -> None:
    sequencer, _ = await _prepare(stage)
    dead = stage.cluster.etcd[:2]
    for node in dead:
        node.kill()
    await _expect(
        stage, stage.cluster.others(sequencer)[0], "consensus", "no quorum", *(n.address for n in dead)
    )


async def _prepare(stage: Stage) -> tuple[Node, dict[Node, int]]:
    status = await stage.heal()
    await stage.admin.create_topic(TOPIC)
    return stage.cluster.at(status.sequencer), {stage.cluster.at(s.address): s.id for s in status.servers}


async def _expect(stage: Stage, through: Node, layer: str, *words: str) -> None:
    def fits(found: str, message: str) -> bool:
        return found == layer and all(word in message for word in words)

    async def in_status() -> str:
        async with Through(through.address, timeout=5) as log:
            status = await log.status()
        assert not status.writable, status
        assert fits(status.problems[0].layer, status.problems[0].message), status.problems
        return status.problems[0].message

    stage.say(f"status: {await stage.until(f'the status to blame the layer {layer}', in_status)}")
    async with plait.aconnect(through.address, timeout=2) as log:
        try:
            await log.append(TOPIC, b"never stored")
        except plait.Unavailable as error:
            stage.say(f"append: {error.layer}: {error}")
            if not fits(error.layer, str(error)):
                stage.history.failures.append(f"expected {layer} and {words}, not {error.layer}: {error}")
        else:
            raise Stalled(f"an append succeeded while the status blamed the layer {layer}")
