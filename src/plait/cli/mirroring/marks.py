"""How far each partition has been copied, and which mirror may go on. A compacted topic keeps both."""

import msgspec

import plait
from plait.cli.mirroring.batches import Batch, Packer
from plait.cli.mirroring.brokers import Place

TOPIC = "plait-mirror"
HOME = Place(TOPIC, 0)


class Mark(msgspec.Struct, tag="mark/1", frozen=True):
    """Everything below the source's `offset` is in the topic that has `target_id` in Plait."""

    place: Place
    cluster: str
    source_id: str | None
    target_id: int
    offset: int


class Claim(msgspec.Struct, tag="claim/1", frozen=True):
    """The run that began last. It only tells earlier ones to give up: fencing is what keeps them out."""

    cluster: str
    run: int


_decoder: msgspec.json.Decoder[Mark | Claim] = msgspec.json.Decoder(Mark | Claim)


async def claim(log: plait.AsyncLog, mine: Claim) -> None:
    try:
        await log.describe_topic(TOPIC)
    except plait.NotFound:
        await log.create_topic(TOPIC, compact=True)
    await log.append(TOPIC, msgspec.json.encode(mine), key=f"/{mine.cluster}", partition=HOME.partition)


async def load(log: plait.AsyncLog, mine: Claim) -> dict[Place, Mark]:
    latest: dict[bytes | None, bytes | None] = {}
    async for batch in log.read_batches(TOPIC):
        latest.update(zip(batch.keys, batch.values, strict=True))
    try:
        notes = [_decoder.decode(value or b"") for value in latest.values()]
    except msgspec.DecodeError as error:
        raise plait.Corrupt(f"topic {TOPIC!r} has a record that this mirror cannot read: {error}") from None
    if mine not in notes:
        raise plait.Conflict("another mirror of this source has started, and takes over from this one")
    return {note.place: note for note in notes if isinstance(note, Mark)}


def as_batches(marks: list[Mark], now_ms: int) -> list[Batch]:
    packer = Packer()
    for mark in marks:
        packer.add(
            now_ms, f"{mark.place.topic}/{mark.place.partition}".encode(), msgspec.json.encode(mark), []
        )
    return packer.finish()
