"""What is stored is read as it was written, or else refused as damaged."""

import asyncio
import shutil
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from types import SimpleNamespace
from uuid import UUID

import pytest
from msgspec import Raw, msgpack

import plait
from plait.backup.formats import Lane, Manifest, Piece, seal, unseal
from plait.client.objects.values import Codec, KeyCodec
from plait.errors import Corrupt, WrongType
from plait.log.verify import verify
from plait.ordering import changes
from plait.ordering.box import Box
from plait.ordering.cut import Cut, Proposal
from plait.runtime.disk import LocalDisk
from plait.storage.cold.formats import decode_part, encode_part
from plait.storage.index import Entry
from plait.storage.segments import Segment
from plait.wire import messages as m
from plait.wire import native
from plait.wire.topics import Retention
from tests.embedded import open_log
from tests.fuzz.mutations import damaged, refused_only_by, rounds, spoilt
from tests.servers import wait_until

PIECE = Piece("pieces/1/0", 1, bytes(32), 2)
MANIFEST = Manifest("name", "log", 1, 2, 3, 4, 5, PIECE, [1], Lane([PIECE]), notes=["a note"])
CUT = Cut(1, 2, 3, 4, 0, [(0, 1)], {1: 1}, [Proposal(changes.CreateTopic("topic", 1, 1, Retention()))])
VALUES = [b"record-%d" % number + bytes(100) for number in range(30)]


def test_a_backups_object(rng, outcomes):
    sealed = seal(MANIFEST)
    for _ in range(rounds(500)):
        with refused_only_by(Corrupt, data := damaged(sealed, rng), outcomes):
            assert unseal(data, Manifest, "it") == MANIFEST
        with refused_only_by(Corrupt, body := spoilt(msgpack.encode(MANIFEST), rng), outcomes):
            unseal(seal(Raw(body)), Manifest, "it")  # with a checksum that fits


def test_a_cold_part(rng, outcomes):
    segment = Segment(0, 0, 0, 1, 7)
    batches = [(Entry(n, 1, n, 0, 0, 0, 0, 0, 5, 1, 0, 0, 0), memoryview(b"%05d" % n)) for n in range(3)]
    part, _ = encode_part(segment, 0, 0, batches, last=True)
    for _ in range(rounds(1000)):
        with refused_only_by(Corrupt, data := damaged(part, rng), outcomes):
            assert decode_part(segment, 0, "key", data) == decode_part(segment, 0, "key", part)


def test_what_etcd_holds(rng, outcomes):
    async def swap(key, expected, puts):
        held.update(puts)

    async def range_(start, end, limit):
        return [(key, spoilt(value, rng)) for key, value in held.items() if start <= key < end]

    async def main():
        box = Box(SimpleNamespace(swap=swap, range=range_))
        await box.commit("cluster", CUT, ["host:1"])
        for _ in range(rounds(300)):
            for read in (box.head, box.addresses, lambda: box.cuts_after(0, 1)):
                with refused_only_by(Corrupt, read, outcomes):
                    await read()

    held = {}
    asyncio.run(main())


@dataclass(frozen=True)
class Order:
    id: UUID
    price: Decimal
    at: datetime
    lines: tuple[tuple[str, int], ...]


@pytest.mark.parametrize("codec", [Codec(), Codec(Order), KeyCodec(), KeyCodec(Order)])
def test_an_objects_value(codec, rng, outcomes):
    """Any client may have written it, in any way."""
    order = Order(UUID(int=1), Decimal("1.5"), datetime(2026, 1, 1, tzinfo=UTC), (("é", 1),))
    for _ in range(rounds(1000)):
        with refused_only_by(WrongType, data := spoilt(msgpack.encode(order), rng), outcomes):
            codec.decode(data)


def test_a_servers_reply(rng, outcomes):
    replies = [m.Pong("log", 1, 2, ["host:1"]), plait.Conflict("no", 17), plait.Unavailable("no", "bucket")]
    for _ in range(rounds(1000)):
        frame = bytes(native.encode_reply(1, rng.choice(replies))[4:])
        with refused_only_by(Corrupt, data := frame[:5] + spoilt(frame[5:], rng), outcomes):
            assert isinstance(native.decode_reply(m.Ping(), memoryview(data)), m.Pong | plait.Error)


def test_a_data_directory(tmp_path, rng, outcomes):
    with open_log(good := tmp_path / "good", segment_batches=8, sort_after_seconds=0) as log:
        log.create_topic("t", partitions=2)
        for number, value in enumerate(VALUES):
            log.append("t", value, partition=number % 2)
        log.map("m").put("k", 1)
        log.available.counter("c").add(1)
        wait_until(lambda: list(good.glob("*.run")))
    for unfinished in good.glob("*.tmp"):  # of a rewrite that the close cut short; a start removes it unread
        unfinished.unlink()
    for _ in range(rounds(25)):
        shutil.rmtree(data := tmp_path / "data", ignore_errors=True)
        path = rng.choice(sorted(shutil.copytree(good, data).iterdir()))
        used = (content := path.read_bytes()).rstrip(b"\0")  # the rest is only allocated
        cut = used[: rng.randrange(len(used))]
        path.write_bytes(cut if rng.random() < 0.3 else damaged(used, rng) + content[len(used) :])
        with closing(LocalDisk(data)) as disk:
            damage = verify(disk).damage
        try:
            with open_log(data, upkeep_seconds=1e6) as log:
                assert [record.value for record in log.read("t")] == VALUES, path
                assert log.map("m").get("k") == log.available.counter("c").get() == 1, path
            outcomes["taken"] += 1
        except Corrupt:
            assert damage, path
            outcomes["refused"] += 1
