"""Kafka's transactions."""

import time

import pytest
from confluent_kafka import KafkaException, TopicPartition
from kafka.protocol import consumer as consuming
from kafka.protocol import producer as protocol

from plait.machines.coordinator import timers, writers
from plait.wire.batch import TRANSACTIONAL
from plait.wire.kafka.codes import Code
from tests.clients.drivers import Confluent, KafkaPython, move_partitions
from tests.clients.raw import CLASSES, FOR_EVER_MS, RawClient, altered, batch, fetch_request, values_in
from tests.clients.samples import build
from tests.servers import wait_until


def values(log, *topics):
    return [record.value for record in log.read(*topics)]


def transactional(client, name="x", **settings):
    producer = client.producer(transactional_id=name, **settings)
    producer.list_topics("t", 30)
    producer.init_transactions(30)
    return producer


def write(producer, *values, topic="t"):
    producer.begin_transaction()
    for value in values:
        producer.produce(topic, value)
    assert producer.flush(30) == 0


@pytest.mark.parametrize("driver", [Confluent, KafkaPython])
def test_only_committed_records_are_read_unless_all_are_asked_for(server, log, driver):
    producer = transactional(Confluent(server.address))
    for value in (b"commit 1", b"abort 2", b"abort 3", b"commit 4", b"abort 5"):
        write(producer, value)
        (producer.commit_transaction if b"commit" in value else producer.abort_transaction)(30)
        move_partitions(log, "t") if value == b"abort 2" else None
    log.append("t", b"plain")
    server.kill()
    server.start()
    client = driver(server.address)
    for level, expected in [
        ("read_committed", [b"commit 1", b"commit 4", b"plain"]),
        ("read_uncommitted", [b"commit 1", b"abort 2", b"abort 3", b"commit 4", b"abort 5", b"plain"]),
    ]:
        with client.consumer(isolation_level=level, group_id=level) as consumer:
            consumer.subscribe(["t"])
            assert [message.value for message in client.take(consumer, len(expected))] == expected
    assert values(log) == [b"commit 1", b"commit 4", b"plain"]


def test_kafka_python_commits_and_aborts(server, log):
    with KafkaPython(server.address).producer(transactional_id="x") as producer:
        producer.init_transactions()
        for value, end in [(b"no", producer.abort_transaction), (b"yes", producer.commit_transaction)]:
            producer.begin_transaction()
            producer.send("a", value).get(30)
            producer.send("b", value).get(30)
            end()
    assert values(log) == [b"yes", b"yes"]


def test_a_new_producer_fences_the_old_and_aborts_what_it_left(server, log):
    client = Confluent(server.address)
    old = transactional(client)
    write(old, b"old")
    new = transactional(client)
    write(new, b"new")
    new.commit_transaction(30)
    with pytest.raises(KafkaException, match="fenced"):
        old.commit_transaction(30)
    assert values(log) == [b"new"]


def test_a_producer_that_goes_silent_holds_readers_up_only_until_its_timeout(server, log):
    producer = transactional(Confluent(server.address), transaction_timeout_ms=1500)
    write(producer, b"abandoned")
    log.append("t", b"behind it")
    assert values(log) == [b"behind it"]
    with pytest.raises(KafkaException):
        producer.commit_transaction(30)


def test_a_transaction_outlasts_a_crash_and_commits_its_offsets_with_it(server, log):
    client = Confluent(server.address)
    log.append("in", b"x")
    # Once librdkafka has bootstrapped anew, it never sends a transaction's offsets to a coordinator it knew.
    producer = transactional(client, metadata_recovery_strategy="none")
    with client.consumer() as consumer:
        for offset, end in [(1, producer.commit_transaction), (2, producer.abort_transaction)]:
            write(producer, b"%d" % offset)
            group = consumer.consumer_group_metadata()
            producer.send_offsets_to_transaction([TopicPartition("in", 0, offset)], group, 30)
            server.kill()
            server.start()
            end(30)
            assert consumer.committed([TopicPartition("in", 0)], 30)[0].offset == 1
    assert values(log, "t") == [b"1"]


class Writer:
    """A transactional producer that does just what a test says."""

    def __init__(self, raw, timeout_ms=60_000, name="x"):
        self._raw, self._timeout_ms, self._name = raw, timeout_ms, name
        self.producer = self.epoch = -1
        assert self.init() == Code.NONE

    def init(self):
        fields = self._who() | {"transaction_timeout_ms": self._timeout_ms}
        reply = self._raw.call(protocol.InitProducerIdRequest(version=4, **fields))
        if not reply.error_code:
            self.producer, self.epoch, self.sequence = reply.producer_id, reply.producer_epoch, 0
        return reply.error_code

    def begin(self, topic="t"):
        fields = {f"v3_and_below_{name}": v for name, v in (self._who() | {"topics": [(topic, [0])]}).items()}
        reply = self._raw.call(protocol.AddPartitionsToTxnRequest(version=3, **fields))
        return reply.results_by_topic_v3_and_below[0].results_by_partition[0].partition_error_code

    def produce(self, value, topic="t"):
        data = batch(value, producer=self.producer, epoch=self.epoch, sequence=self.sequence)
        data = altered(data, attributes=TRANSACTIONAL)
        code = self._raw.produce(topic, data, transactional_id=self._name).error_code
        self.sequence += not code
        return code

    def stage(self, offset, **member):
        topics = [("t", [(0, offset, -1, "")])]
        request = protocol.TxnOffsetCommitRequest(
            version=3, group_id="g", topics=topics, **self._who(), **member
        )
        return self._raw.call(request).topics[0].partitions[0].error_code

    def end(self, commit):
        return self._raw.call(protocol.EndTxnRequest(version=3, committed=commit, **self._who())).error_code

    def _who(self):
        return {"transactional_id": self._name, "producer_id": self.producer, "producer_epoch": self.epoch}


def committed(raw, offset=0):
    return raw.fetch("t", offset, isolation_level=1)


def test_a_consumer_stops_at_the_first_open_record(raw, log):
    writer = Writer(raw)
    log.append("t", b"before")
    assert (writer.begin(), writer.produce(b"open")) == (0, 0)
    log.append("t", b"after")
    move_partitions(log, "t")
    found = committed(raw)
    assert (values_in(found.records), found.last_stable_offset, found.high_watermark) == ([b"before"], 1, 3)
    assert values_in(committed(raw, 1).records) == []
    assert writer.end(True) == Code.NONE
    assert values_in(committed(raw, 1).records) == [b"open", b"after"]


def test_a_consumer_at_the_tail_passes_any_number_of_aborted_transactions(raw, server, log):
    writer, client = Writer(raw), Confluent(server.address)
    with client.consumer(enable_partition_eof=True) as consumer:
        consumer.assign([TopicPartition("t", 0, 0)])
        for offset in range(20):
            end = consumer.poll(30)
            assert (end.error().name(), end.offset()) == ("_PARTITION_EOF", offset)
            assert (writer.begin(), writer.produce(b"aborted"), writer.end(False)) == (0, 0, 0)


def test_a_waiting_fetch_is_woken_by_the_commit(raw, server):
    writer = Writer(raw)
    writer.begin()
    writer.produce(b"a")
    with RawClient(server.address) as waiting:
        waiting.send(fetch_request("t", 0, isolation_level=1, max_wait_ms=FOR_EVER_MS))
        writer.begin()  # a round trip, during which the fetch begins to wait
        writer.end(True)
        assert values_in(waiting.receive().responses[0].partitions[0].records) == [b"a"]


def test_an_empty_transaction_and_a_repeated_end_succeed(raw, log):
    writer = Writer(raw)
    assert writer.end(True) == Code.NONE
    writer.begin()
    writer.produce(b"a")
    assert (writer.end(True), writer.end(True), values(log)) == (0, 0, [b"a"])


@pytest.mark.parametrize(("commit", "state"), [(True, "CompleteCommit"), (False, "CompleteAbort")])
def test_a_transaction_cannot_be_ended_the_other_way_afterwards(raw, server, commit, state):
    writer = Writer(raw)
    assert (writer.begin(), writer.produce(b"a"), writer.end(commit)) == (0, 0, 0)
    server.kill()
    server.start()
    with RawClient(server.address) as writer._raw:
        assert (writer.end(not commit), writer.end(commit)) == (Code.INVALID_TXN_STATE, Code.NONE)
        [found] = writer._raw.call(CLASSES["ListTransactionsRequest"](version=0)).transaction_states
    assert found.transaction_state == state


def test_a_late_batch_is_refused_and_hangs_nothing(raw, log, server):
    writer = Writer(raw)
    writer.begin()
    writer.end(False)
    assert writer.produce(b"late") == Code.INVALID_PRODUCER_EPOCH
    assert committed(raw).last_stable_offset == committed(raw).high_watermark
    writer.begin()
    assert (writer.produce(b"next"), writer.end(True)) == (0, 0)
    assert values_in(raw.fetch("t", 0).records) == values(log) == [b"next"]
    server.kill()
    server.start()
    assert values(log) == [b"next"]


def test_a_late_batch_does_not_join_the_next_transaction_in_another_partition(raw, log, server):
    log.create_topic("other")
    writer = Writer(raw)
    assert (writer.begin(), writer.end(False), writer.begin("other")) == (0, 0, 0)
    assert writer.produce(b"late") == Code.INVALID_PRODUCER_EPOCH
    server.kill()
    server.start()
    with RawClient(server.address) as writer._raw:
        assert writer.produce(b"late") == Code.INVALID_PRODUCER_EPOCH
        assert (writer.begin(), writer.produce(b"added")) == (0, 0)
        [found] = writer._raw.call(
            CLASSES["DescribeTransactionsRequest"](version=0, transactional_ids=["x"])
        ).transaction_states
    assert {topic.topic: topic.partitions for topic in found.topics} == {"t": [0], "other": [0]}
    assert 0 <= time.time() * 1000 - found.transaction_start_time_ms < 60_000
    with RawClient(server.address) as writer._raw:
        assert writer.end(True) == Code.NONE
    assert values(log) == [b"added"]


def test_a_delayed_end_cannot_commit_the_next_transaction(raw, server, log):
    writer = Writer(raw)
    writer.begin()
    with RawClient(server.address) as writer._raw:  # it has given the first connection up, and tries again
        assert (writer.end(True), writer.begin(), writer.produce(b"half")) == (0, 0, 0)
        raw.send(protocol.EndTxnRequest(version=3, committed=True, **writer._who()))
        assert raw.read_frame() is None
        assert writer.end(False) == Code.NONE
    assert values(log) == []


def test_a_timed_out_transaction_cannot_be_committed_as_an_empty_one(raw):
    writer = Writer(raw, timeout_ms=1)
    writer.begin()
    wait_until(lambda: writer.begin() == Code.PRODUCER_FENCED)
    assert (writer.end(True), writer.init()) == (Code.PRODUCER_FENCED,) * 2


def test_a_repeated_request_for_a_new_epoch_gets_the_same(raw):
    writer = Writer(raw)
    assert (writer.init(), writer.epoch) == (0, 1)
    writer.epoch = 0
    assert (writer.init(), writer.epoch) == (0, 1)


def test_offsets_in_an_open_transaction_are_unstable(raw):
    def fetch(stable):
        request = consuming.OffsetFetchRequest(
            version=7, group_id="g", topics=[("t", [0])], require_stable=stable
        )
        found = raw.call(request).topics[0].partitions[0]
        return found.error_code, found.committed_offset

    writer = Writer(raw)
    assert writer.stage(5) == Code.INVALID_TXN_STATE
    writer.begin()
    assert writer.stage(5, generation_id=3, member_id="zombie") == Code.ILLEGAL_GENERATION
    assert writer.stage(6) == Code.NONE
    assert (fetch(True), fetch(False)) == ((Code.UNSTABLE_OFFSET_COMMIT, -1000), (0, -1))
    writer.end(True)
    assert fetch(True) == (0, 6)


def test_a_group_keeps_the_offset_that_was_sent_last_whichever_is_decided_last(raw, server, log):
    def offset():
        return log.describe_group("g").offsets[0].offset

    first, second = Writer(raw), Writer(raw, name="y")
    for commit, expected in [(True, 20), (False, 10)]:
        assert first.begin() == second.begin() == first.stage(10) == second.stage(20) == Code.NONE
        assert second.end(commit) == first.end(True) == Code.NONE
        assert offset() == expected
    assert first.begin() == first.stage(30) == Code.NONE
    log.reset_group("g", "t", to="earliest")
    assert first.end(True) == Code.NONE
    assert offset() == 0


@pytest.mark.parametrize("call", ["OffsetDelete", "DeleteGroups", "delete_group"])
def test_a_transaction_does_not_bring_back_offsets_that_were_deleted_meanwhile(raw, log, call):
    writer = Writer(raw)
    log.reset_group("g", "t", to="earliest")
    assert writer.begin() == writer.stage(30) == Code.NONE
    if call == "OffsetDelete":
        raw.call(build(call, 0, group_id="g", topics=[{"name": "t", "partitions": [{"partition_index": 0}]}]))
    elif call == "DeleteGroups":
        raw.call(build(call, 2, groups_names=["g"]))
    else:
        log.delete_group("g")
    assert writer.end(True) == Code.NONE
    assert [group.offsets for group in log.groups()] == ([[]] if call == "OffsetDelete" else [])


def test_offsets_staged_for_a_deleted_topic_do_not_replace_those_of_its_successor(raw, log):
    writer = Writer(raw)
    assert writer.begin() == writer.stage(30) == Code.NONE
    log.delete_topic("t")
    log.create_topic("t", 2)
    topics = [{"name": "t", "partitions": [{"partition_index": 1, "committed_offset": 7}]}]
    raw.call(build("OffsetCommit", 8, group_id="g", topics=topics))
    assert writer.end(True) == Code.NONE
    [topic] = raw.call(build("OffsetFetch", 7, group_id="g", topics=None)).topics
    assert [(found.partition_index, found.committed_offset) for found in topic.partitions] == [(1, 7)]


def test_a_transactional_id_does_not_expire_during_a_transaction(plait_log, monkeypatch):
    plait_log.create_topic("t")
    with RawClient(plait_log.address) as raw:
        writer = Writer(raw)
        assert writer.begin() == Code.NONE
        monkeypatch.setattr(writers, "WRITER_IDLE_MS", 0)
        monkeypatch.setattr(timers, "EXPIRY_CHECK_TICKS", timers.SESSION_CHECK_TICKS + 1)
        time.sleep(1)
        assert writer.end(True) == Code.NONE
        request = build("ListTransactions", 0)
        wait_until(lambda: not raw.call(request).transaction_states, seconds=10)


def test_bad_arguments_are_refused(raw):
    writer = Writer(raw)
    assert writer.begin("missing") == Code.UNKNOWN_TOPIC_OR_PARTITION
    writer.producer += 1
    assert writer.begin() == Code.INVALID_PRODUCER_ID_MAPPING
    writer._timeout_ms = 1 << 30
    assert writer.init() == Code.INVALID_TRANSACTION_TIMEOUT
    writer.epoch = -1
    assert writer.init() == Code.INVALID_REQUEST
