"""Fetch, ListOffsets and OffsetForLeaderEpoch, request by request."""

from plait.server.kafka.fetching import MAX_REPLY_BYTES
from plait.wire.batch import read_header
from plait.wire.kafka.codes import Code
from tests.clients.drivers import move_partitions
from tests.clients.raw import FOR_EVER_MS, batch, epoch_request, fetch_request, values_in

LATEST, EARLIEST, MAX_TIMESTAMP = -1, -2, -3


def first_partition(reply):
    return reply.responses[0].partitions[0]


def test_the_last_stable_offset_is_the_high_watermark_from_the_start(raw):
    for end in 0, 1:
        found = raw.fetch("t", 0, isolation_level=1)
        assert (found.error_code, found.high_watermark, found.last_stable_offset) == (0, end, end)
        assert not found.aborted_transactions
        raw.produce("t", batch(b"a"))


def test_the_first_batch_comes_whole_whatever_the_limits(raw):
    large = bytes(MAX_REPLY_BYTES + 1)
    raw.produce("t", batch(large))
    raw.produce("t", batch(b"next"))
    for limit in -1, 0, 1, (1 << 31) - 1:
        assert values_in(raw.fetch("t", 0, max_bytes=limit, partition_max_bytes=limit).records) == [large]


def test_a_reply_keeps_to_the_clients_limits_and_the_servers(raw):
    data = batch(bytes(1_000_000))
    for _ in range(6):
        raw.produce("t", data)
    for whole, partition, expected in [(2, 9, 2), (9, 3, 3), (9, 9, MAX_REPLY_BYTES // len(data))]:
        limits = {"max_bytes": whole * len(data) + 1, "partition_max_bytes": partition * len(data)}
        # No wait could bring it to min_bytes.
        found = raw.fetch("t", 0, min_bytes=1 << 30, max_wait_ms=FOR_EVER_MS, **limits)
        assert len(found.records) == expected * len(data)


def test_a_wide_fetch_passes_one_page_and_still_keeps_to_the_clients_limit(log, raw):
    def served(**limits):
        reply = raw.call(fetch_request("wide", *[0] * 1100, **limits))
        return {p.partition_index: p.records for p in reply.responses[0].partitions if p.records}

    log.create_topic("wide", 1100)
    for index in range(1100):
        log.send("wide", b"%1000d" % index, partition=index)
    log.flush()
    everything = served(max_bytes=4 << 20)
    assert {index: values_in(records) for index, records in everything.items()} == {
        index: [b"%1000d" % index] for index in range(1100)
    }
    size = len(everything[0])
    for count in 1, 511, 512, 513, 700:
        assert count * 0.75 <= len(served(max_bytes=(count + 1) * size - 1)) <= count


def test_no_partition_starves_behind_others(log, raw):
    log.create_topic("three", 3)
    for index in range(3):
        log.append("three", b"a", partition=index)
    replies = [raw.call(fetch_request("three", 0, 0, 0, max_bytes=1)) for _ in range(100)]
    served = [p.partition_index for reply in replies for p in reply.responses[0].partitions if p.records]
    assert (len(served), set(served)) == (100, {0, 1, 2})


def test_a_fetch_waits_for_a_record_in_its_own_partitions(log, raw):
    raw.describe("t")
    raw.send(fetch_request("t", 0, max_wait_ms=FOR_EVER_MS))
    log.append("other", b"no")
    log.append("t", b"yes")
    assert values_in(first_partition(raw.receive()).records) == [b"yes"]


def test_a_fetch_waits_for_min_bytes_or_until_its_time_is_up(log, raw):
    raw.produce("t", batch(b"a"))
    assert values_in(raw.fetch("t", 0, min_bytes=1000, max_wait_ms=20).records) == [b"a"]
    assert not raw.fetch("t", 1, max_wait_ms=20).records
    assert not raw.fetch("t", 1, min_bytes=0, max_wait_ms=FOR_EVER_MS).records
    raw.send(fetch_request("t", 0, min_bytes=1000, max_wait_ms=FOR_EVER_MS))
    for value in b"b", b"c", bytes(800):
        log.append("t", value)
    assert values_in(first_partition(raw.receive()).records) == [b"a", b"b", b"c", bytes(800)]


def test_a_waiting_fetch_hears_of_a_move_and_of_a_deletion(log, raw):
    raw.describe("t")
    raw.send(fetch_request("t", 0, epoch=0, max_wait_ms=FOR_EVER_MS))
    move_partitions(log, "t")
    assert first_partition(raw.receive()).error_code == Code.FENCED_LEADER_EPOCH
    raw.send(fetch_request("t", 0, max_wait_ms=FOR_EVER_MS))
    log.delete_topic("t")
    assert first_partition(raw.receive()).error_code == Code.UNKNOWN_TOPIC_OR_PARTITION


def test_only_offsets_outside_the_partition_are_out_of_range(log, raw):
    log.trim("t", before=log.append_many("t", [b"a"] * 4)[2])
    move_partitions(log, "t")
    codes = [raw.fetch("t", offset).error_code for offset in range(-1, 6)]
    assert codes == [Code.OFFSET_OUT_OF_RANGE] * 3 + [0] * 3 + [Code.OFFSET_OUT_OF_RANGE]
    assert raw.fetch("t", 2).log_start_offset == 2


def test_there_are_no_sessions(raw):
    opening = raw.call(fetch_request("t", 0, session_epoch=0))
    assert (opening.error_code, opening.session_id, len(opening.responses)) == (0, 0, 1)
    going_on = raw.call(fetch_request("t", 0, session_id=5, session_epoch=1))
    assert (going_on.error_code, going_on.responses) == (Code.FETCH_SESSION_ID_NOT_FOUND, [])


def test_damage_is_an_error_and_never_skipped(server, raw):
    for value in b"first", b"to be damaged", b"third":
        raw.produce("t", batch(value, timestamps=[len(value)]))
    [path] = [p for p in server.data.rglob("*") if p.is_file() and b"to be damaged" in p.read_bytes()]
    with path.open("r+b") as file:
        file.seek(path.read_bytes().index(b"to be damaged"))
        file.write(b"T")
    assert values_in(raw.fetch("t", 0).records) == [b"first"]
    found = raw.fetch("t", 1, max_wait_ms=FOR_EVER_MS)
    assert (found.error_code, found.records) == (Code.CORRUPT_MESSAGE, b"")
    assert raw.offset("t", 10).error_code == Code.CORRUPT_MESSAGE


def test_every_move_raises_the_leader_epoch_and_each_epoch_has_its_end(log, raw):
    def end_of(epoch, **options):
        end = raw.call(epoch_request("t", epoch, **options)).topics[0].partitions[0]
        return end.error_code, end.leader_epoch, end.end_offset

    for epoch, count in enumerate([2, 0, 3]):
        assert raw.describe("t").partitions[0].leader_epoch == epoch
        log.append_many("t", [b"a"] * count)
        log.finalize_shard(log.describe_topic("t").partitions[0].shard)
    assert [read_header(raw.fetch("t", offset).records).leader_epoch for offset in (0, 2)] == [0, 2]
    assert [end_of(epoch) for epoch in range(4)] == [(0, 0, 2), (0, 1, 2), (0, 2, 5), (0, 3, 5)]
    assert end_of(-1) == end_of(4) == (0, -1, -1)
    for epoch, code in (2, Code.FENCED_LEADER_EPOCH), (3, Code.NONE), (4, Code.UNKNOWN_LEADER_EPOCH):
        assert raw.fetch("t", 0, epoch=epoch).error_code == code
        assert raw.offset("t", LATEST, epoch=epoch).error_code == code
        assert end_of(0, current=epoch)[0] == code


def test_offsets_by_time_before_and_after_a_trim(log, raw):
    def listed(*times):
        return [(found.offset, found.timestamp) for found in (raw.offset("t", time) for time in times)]

    assert listed(EARLIEST, LATEST, MAX_TIMESTAMP, 0) == [(0, -1), (0, -1), (-1, -1), (-1, -1)]
    raw.produce("t", batch(b"", b"", b"", timestamps=[10, 90, 20]))
    raw.produce("t", batch(b"", b"", b"", timestamps=[30, 50, 50]))
    assert listed(EARLIEST, LATEST, MAX_TIMESTAMP) == [(0, -1), (6, -1), (1, 90)]
    assert listed(0, 11, 91) == [(0, 10), (1, 90), (-1, -1)]
    log.trim("t", before=2)
    assert listed(EARLIEST, MAX_TIMESTAMP, 0, 51) == [(2, -1), (4, 50), (2, 20), (-1, -1)]
    assert raw.offset("t", -4).error_code == Code.UNSUPPORTED_VERSION
    assert raw.offset("missing", LATEST).error_code == Code.UNKNOWN_TOPIC_OR_PARTITION
