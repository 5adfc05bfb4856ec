"""Produce, request by request."""

import gzip

import pytest
from kafka.errors import for_code
from kafka.protocol.producer import InitProducerIdRequest

from plait import errors
from plait.wire.batch import MAX_BATCH_BYTES, TRANSACTIONAL
from plait.wire.kafka.codes import Code, code_of
from tests.clients.drivers import move_partitions
from tests.clients.raw import (
    RawClient,
    altered,
    batch,
    fetch_request,
    metadata_request,
    produce_request,
    values_in,
)


def stored(log):
    return [record.value for record in log.read("t")]


def outcome(answer):
    return answer.error_code, answer.base_offset


def test_each_of_the_last_five_batches_is_answered_with_its_offset_and_not_stored_again(server, log, raw):
    batches = [batch(b"a", b"b", producer=7, sequence=2 * number) for number in range(6)]
    for data in batches:
        raw.produce("t", data)
    move_partitions(log, "t")
    server.kill()
    with RawClient(server.start().address) as again:
        assert [outcome(again.produce("t", data)) for data in batches[1:]] == [
            (0, n) for n in (2, 4, 6, 8, 10)
        ]
    assert len(stored(log)) == 12


def test_a_retry_that_overlaps_its_original_is_stored_once(log, raw):
    raw.send(*[produce_request("t", batch(b"a", producer=7)) for _ in range(3)])
    assert [outcome(raw.receive().responses[0].partition_responses[0]) for _ in range(3)] == [(0, 0)] * 3
    assert stored(log) == [b"a"]


def test_sequences_and_epochs(log, raw):
    for epoch, sequence, expected in [
        (1, 40, (Code.NONE, 0)),  # a producer that is not known may begin anywhere
        (1, 42, (Code.OUT_OF_ORDER_SEQUENCE_NUMBER, -1)),
        (1, 41, (Code.NONE, 1)),
        (0, 42, (Code.INVALID_PRODUCER_EPOCH, -1)),
        (2, 42, (Code.OUT_OF_ORDER_SEQUENCE_NUMBER, -1)),
        (2, 0, (Code.NONE, 2)),
    ]:
        assert outcome(raw.produce("t", batch(b"a", producer=7, epoch=epoch, sequence=sequence))) == expected
    assert len(stored(log)) == 3


def test_producer_ids_differ(raw):
    replies = [raw.call(InitProducerIdRequest(version=4, transactional_id=None)) for _ in range(20)]
    assert len({reply.producer_id for reply in replies if reply.producer_id >= 0}) == 20


def test_acks_0_gets_no_reply_and_an_error_closes_the_connection(server, raw):
    raw.send(produce_request("t", batch(b"a"), acks=0))
    assert values_in(raw.fetch("t", 0).records) == [b"a"]  # the next reply is this one
    raw.send(produce_request("missing", batch(b"a"), acks=0))
    assert raw.read_frame() is None
    assert "acks=0 was refused: there is no topic 'missing'" in server.output()


def test_other_acks(log, raw):
    assert outcome(raw.produce("t", batch(b"a"), acks=1)) == (0, 0)
    assert raw.produce("t", batch(b"b"), acks=2).error_code == Code.INVALID_REQUIRED_ACKS
    assert stored(log) == [b"a"]


def test_replies_keep_the_order_of_requests_and_a_fetch_sees_what_went_before(raw):
    for number in range(20):
        refused = produce_request("t", b"rubbish", acks=5 if number % 2 else 1)
        raw.send(produce_request("t", batch(b"a")), refused, fetch_request("t", 0), metadata_request("t"))
    for number in range(20):
        _, _, fetched, _ = (raw.receive() for _ in range(4))  # each checks its correlation id
        assert fetched.responses[0].partitions[0].high_watermark == number + 1


def test_the_produce_requests_of_one_connection_share_commits(log, raw):
    raw.describe("t")
    before = log.status().cut
    raw.send(*[produce_request("t", batch(b"a")) for _ in range(100)])
    assert [raw.receive().responses[0].partition_responses[0].base_offset for _ in range(100)] == [
        *range(100)
    ]
    assert log.status().cut - before < 100


def test_a_bad_batch_is_refused_with_its_reason_and_harms_nothing_else(log, raw):
    log.create_topic("two", 2)
    good = batch(b"a", b"b")
    cases = [
        (good[:-1] + b"!", Code.CORRUPT_MESSAGE, "CRC"),
        (good[:-1], Code.INVALID_RECORD, "declares"),
        (None, Code.INVALID_RECORD, "cut short"),
        (good + good, Code.INVALID_RECORD, "exactly one batch"),
        (altered(good, count=3, last_offset_delta=2), Code.INVALID_RECORD, "3 records"),
        (altered(good, count=1, last_offset_delta=0), Code.INVALID_RECORD, "1 records"),
        (altered(good, count=3), Code.INVALID_RECORD, "last offset"),
        (altered(good, magic=1), Code.INVALID_RECORD, "format v1"),
        (altered(good, attributes=TRANSACTIONAL), Code.INVALID_RECORD, "negative producer id"),
        (altered(good, attributes=1), Code.INVALID_RECORD, "gzip"),
        (altered(good, gzip.compress(bytes(20 << 20), 1), attributes=1), Code.MESSAGE_TOO_LARGE, "expands"),
        (batch(bytes(MAX_BATCH_BYTES)), Code.MESSAGE_TOO_LARGE, "limit"),
    ]
    for data, code, reason in cases:
        refused, accepted = raw.call(produce_request("two", data, good)).responses[0].partition_responses
        assert (refused.error_code, refused.base_offset, accepted.error_code) == (code, -1, 0), reason
        assert reason in refused.error_message
    assert [partition.end_offset for partition in log.describe_topic("two").partitions] == [0, 2 * len(cases)]


def test_a_search_by_time_finds_a_record_that_its_batch_did_not_own_up_to(raw):
    raw.produce("t", altered(batch(b"a", b"b", b"c", timestamps=[10, 30, 20]), max_timestamp=20))
    raw.produce("t", batch(b"d", timestamps=[40]))
    assert raw.offset("t", 25).offset == 1


def test_produce_creates_no_topic_and_no_partition(log, raw):
    for name in "missing", "../t", "", "é" * 10_000:
        assert raw.produce(name, batch(b"a")).error_code == Code.UNKNOWN_TOPIC_OR_PARTITION
    answers = raw.call(produce_request("t", batch(b"a"), batch(b"b"))).responses[0].partition_responses
    assert [answer.error_code for answer in answers] == [0, Code.UNKNOWN_TOPIC_OR_PARTITION]
    assert [topic.name for topic in log.topics()] == ["t"]


@pytest.mark.parametrize(
    ("error", "retriable"),
    [
        (errors.Unavailable, True),
        (errors.OutcomeUnknown, True),
        (errors.WrongType, False),
        (errors.TooLarge, False),
        (errors.Denied, False),
        (errors.StaleProducer, False),
    ],
)
def test_clients_retry_only_what_may_succeed(error, retriable):
    assert for_code(code_of(error("why"))).retriable == retriable
