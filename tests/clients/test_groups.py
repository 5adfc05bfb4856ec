"""Kafka's consumers in groups."""

import asyncio
import time
from contextlib import ExitStack

import aiokafka
import pytest
from confluent_kafka import KafkaException, TopicPartition
from confluent_kafka.admin import AdminClient
from kafka.protocol import admin
from kafka.protocol import consumer as protocol

import plait
from plait.wire.kafka.codes import Code
from tests.clients.drivers import Confluent, KafkaPython, gather
from tests.clients.raw import RawClient
from tests.servers import wait_until

QUICK = {"heartbeat_interval_ms": 100, "session_timeout_ms": 6000}


def fill(log, count=40, first=0):
    log.create_topic("t", 4)
    values = [b"%d" % n for n in range(first, first + count)]
    for partition in range(4):
        log.append_many("t", values[partition::4], partition=partition)
    return sorted(values)


def values_of(messages):
    return sorted(message.value for message in messages)


def shares(consumers):
    """Polls until the partitions are shared out evenly, and returns each one's."""

    def even():
        for consumer in consumers:
            consumer.poll(0.02)
        found = [{p.partition for p in consumer.assignment()} for consumer in consumers]
        return (
            all(len(share) == 4 // len(found) for share in found) and len(set().union(*found)) == 4 and found
        )

    return wait_until(even)


@pytest.mark.parametrize("driver", [Confluent, KafkaPython])
def test_a_group_goes_on_where_it_left_even_after_a_crash(server, log, driver):
    client = driver(server.address)
    for first in (0, 40):
        values = fill(log, first=first)
        with client.consumer(group_id="g") as consumer:
            consumer.subscribe(["t"])
            assert values_of(client.take(consumer, 40)) == values
        assert log.describe_group("g").lag == 0
        server.kill()
        server.start()


def test_aiokafka_reads_in_a_group(server, log):
    async def read():
        async with aiokafka.AIOKafkaConsumer(
            "t", bootstrap_servers=server.address, group_id="g", auto_offset_reset="earliest"
        ) as consumer:
            return [await consumer.getone() for _ in range(40)]

    values = fill(log)
    assert values_of(asyncio.run(asyncio.wait_for(read(), 30))) == values
    assert [offset.offset for offset in log.describe_group("g").offsets] == [10] * 4


@pytest.mark.parametrize("strategy", ["range", "cooperative-sticky"])
def test_members_share_the_partitions_as_they_come_and_go(server, log, strategy):
    log.create_topic("t", 4)
    client, revoked = Confluent(server.address), []
    with client.consumer(partition_assignment_strategy=strategy, **QUICK) as first:
        first.subscribe(["t"], on_revoke=lambda _, partitions: revoked.extend(partitions))
        shares([first])
        with client.consumer(partition_assignment_strategy=strategy, **QUICK) as second:
            second.subscribe(["t"])
            shares([first, second])
            assert len(revoked) == (4 if strategy == "range" else 2)
        shares([first])


def test_a_restart_of_the_server_causes_no_rebalance(server, log):
    log.create_topic("t", 4)
    client = Confluent(server.address)
    with client.consumer(**QUICK | {"session_timeout_ms": 30_000}) as consumer:
        consumer.subscribe(["t"])
        shares([consumer])
        before = log.describe_group("g")
        server.kill()
        server.start()
        values = fill(log)
        assert values_of(client.take(consumer, 40)) == values
        consumer.commit(asynchronous=False)
        after = log.describe_group("g")
    assert (after.generation, after.members, after.lag) == (before.generation, before.members, 0)


def test_a_static_member_restarts_without_a_rebalance(server, log):
    log.create_topic("t", 4)
    client = Confluent(server.address)
    settings = QUICK | {"session_timeout_ms": 30_000}
    with client.consumer(group_instance_id="stays", **settings) as stays:
        stays.subscribe(["t"])
        seen = []
        for _ in range(2):
            with client.consumer(group_instance_id="restarts", **settings) as restarts:
                restarts.subscribe(["t"])
                seen.append((shares([stays, restarts]), log.describe_group("g").generation))
    assert seen[0] == seen[1]


def test_offsets_do_not_outlive_their_topic(server, log):
    fill(log)
    with Confluent(server.address).consumer() as consumer:
        consumer.commit(offsets=[TopicPartition("t", 0, 7, "note")], asynchronous=False)
        [found] = consumer.committed([TopicPartition("t", 0)], 30)
        assert (found.offset, found.metadata) == (7, "note")
        log.delete_topic("t")
        fill(log)
        assert consumer.committed([TopicPartition("t", 0)], 30)[0].offset < 0


def test_groups_are_listed_described_and_deleted(server, log):
    fill(log)
    manager, client = AdminClient({"bootstrap.servers": server.address}), Confluent(server.address)
    with client.consumer(client_id="me") as consumer:
        consumer.subscribe(["t"])
        client.take(consumer, 40)
        assert [group.group_id for group in manager.list_consumer_groups().result(30).valid] == ["g"]
        [member] = manager.describe_consumer_groups(["g"])["g"].result(30).members
        assert (member.client_id, len(member.assignment.topic_partitions)) == ("me", 4)
        with pytest.raises(KafkaException, match="NON_EMPTY_GROUP"):
            manager.delete_consumer_groups(["g"])["g"].result(30)
    manager.delete_consumer_groups(["g"])["g"].result(30)
    assert log.groups() == []


class Member:
    """One that does just what a test says."""

    def __init__(self, raw, session_ms=30_000, rebalance_ms=30_000, instance=None, protocols=("p",)):
        self.raw, self.id, self.generation, self._instance = raw, "", -1, instance
        self._fields = {
            "session_timeout_ms": session_ms,
            "rebalance_timeout_ms": rebalance_ms,
            "protocols": [(name, b"") for name in protocols],
        }

    def ask_to_join(self):
        version, who = 5 if self._instance else 3, self._who(generation=False)
        self.raw.send(protocol.JoinGroupRequest(version=version, protocol_type="x", **who, **self._fields))

    def joined(self):
        reply = self.raw.receive()
        self.id, self.generation = reply.member_id, reply.generation_id
        return reply

    def join(self):
        self.ask_to_join()
        return self.joined()

    def sync(self, protocol_name=None, **assignments):
        return self.raw.call(
            protocol.SyncGroupRequest(
                version=5, protocol_name=protocol_name, assignments=list(assignments.items()), **self._who()
            )
        )

    def beat(self):
        return self.raw.call(protocol.HeartbeatRequest(version=3, **self._who())).error_code

    def commit(self, offset):
        who = self._who(generation=False) | {"generation_id_or_member_epoch": self.generation}
        request = protocol.OffsetCommitRequest(version=7, topics=[("t", [(0, offset, -1, "")])], **who)
        return self.raw.call(request).topics[0].partitions[0].error_code

    def _who(self, generation=True):
        who = {"group_id": "g", "member_id": self.id, "group_instance_id": self._instance}
        return who | ({"generation_id": self.generation} if generation else {})


@pytest.fixture
def member(server, log):
    log.create_topic("t")
    with ExitStack() as connections:
        yield lambda **options: Member(connections.enter_context(RawClient(server.address)), **options)


def test_a_member_that_dies_holds_the_others_up_only_for_its_session(member):
    dead, other = member(session_ms=1000), member()
    dead.join()
    dead.sync()
    assert [found.member_id for found in other.join().members] == [other.id]
    assert (dead.beat(), dead.commit(1)) == (Code.UNKNOWN_MEMBER_ID, Code.UNKNOWN_MEMBER_ID)


def test_a_member_that_beats_but_never_joins_again_is_left_behind(member):
    stuck, other = member(rebalance_ms=500), member(rebalance_ms=500)
    stuck.join()
    stuck.sync()
    other.ask_to_join()
    wait_until(lambda: stuck.beat() == Code.UNKNOWN_MEMBER_ID)
    assert other.joined().leader == other.id


def test_a_commit_stands_for_a_heartbeat(member):
    busy = member(session_ms=1000)
    busy.join()
    busy.sync()
    for offset in range(20):
        assert busy.commit(offset) == Code.NONE
        time.sleep(0.1)


def test_a_leader_that_never_assigns_is_left_behind(member):
    leader = member(rebalance_ms=500)
    leader.join()
    wait_until(lambda: leader.beat() == Code.UNKNOWN_MEMBER_ID)


@pytest.mark.parametrize("leader_syncs", [True, False])
def test_just_the_members_that_never_sync_are_left_behind(member, leader_syncs):
    leader, follower = member(rebalance_ms=1000), member(rebalance_ms=1000)
    leader.join()
    leader.sync()
    follower.ask_to_join()
    wait_until(lambda: leader.beat() == Code.REBALANCE_IN_PROGRESS)
    leader.join()
    follower.joined()
    prompt, idle = (leader, follower) if leader_syncs else (follower, leader)
    prompt.sync()
    wait_until(lambda: idle.beat() == Code.UNKNOWN_MEMBER_ID, 5)
    assert prompt.beat() == Code.REBALANCE_IN_PROGRESS


def test_a_member_that_has_synced_stays_even_after_a_crash(server, member):
    synced = member(rebalance_ms=500)
    synced.join()
    synced.sync()
    time.sleep(0.8)
    server.kill()
    server.start()
    with RawClient(server.address) as synced.raw:
        wait_until(lambda: synced.beat() == Code.NONE)
        time.sleep(0.8)
        assert synced.beat() == Code.NONE


def test_a_member_that_waits_in_a_rebalance_outlasts_its_session(member):
    slow, waiting = member(), member(session_ms=1000)
    slow.join()
    slow.sync()
    waiting.ask_to_join()
    wait_until(lambda: slow.beat() == Code.REBALANCE_IN_PROGRESS)
    time.sleep(2)
    assert len(slow.join().members) == 2
    assert waiting.joined().error_code == Code.NONE


def test_only_the_present_generation_commits(member, log):
    first, second, outsider = member(), member(), member()
    first.join()
    assert first.commit(1) == Code.REBALANCE_IN_PROGRESS
    first.sync()
    second.ask_to_join()
    wait_until(lambda: first.beat() == Code.REBALANCE_IN_PROGRESS)
    assert first.commit(2) == Code.NONE  # as it gives its partitions back
    first.join()
    first.sync(**{second.joined().member_id: b"yours"})
    assert second.sync().assignment == b"yours"
    assert second.sync(protocol_name="another").error_code == Code.INCONSISTENT_GROUP_PROTOCOL
    first.generation -= 1
    assert (first.commit(3), outsider.commit(4)) == (Code.ILLEGAL_GENERATION, Code.UNKNOWN_MEMBER_ID)
    assert log.describe_group("g").offsets[0].offset == 2


def test_a_static_member_fences_its_earlier_self(member):
    old, new = member(instance="i"), member(instance="i")
    old.join()
    old.sync(**{old.id: b"share"})
    assert new.join().generation_id == old.generation
    assert new.sync().assignment == b"share"
    assert (old.beat(), old.commit(1), old.join().error_code) == (Code.FENCED_INSTANCE_ID,) * 3


def test_a_join_that_cannot_work_is_refused_and_harms_nobody(member):
    first = member()
    first.join()
    first.sync()
    assert member(protocols=["other"]).join().error_code == Code.INCONSISTENT_GROUP_PROTOCOL
    assert member(protocols=[]).join().error_code == Code.INCONSISTENT_GROUP_PROTOCOL
    assert member(session_ms=1).join().error_code == Code.INVALID_SESSION_TIMEOUT
    assert first.beat() == Code.NONE


def test_plaits_own_client_shares_a_group_with_kafkas(server, log):
    log.create_topic("t", 4)
    client = Confluent(server.address)
    with client.consumer(**QUICK) as kafka, log.subscribe("t", group="g") as own:
        log.append("t", b"first", partition=0)
        assert next(own).value == b"first"
        own.commit()
        kafka.subscribe(["t"])
        wait_until(lambda: kafka.poll(0.02) or len(kafka.assignment()) == 2)
        values = fill(log)
        theirs = gather(20, lambda: kafka.consume(20, 0.05))
        ours = [next(own).value for _ in range(20)]
    assert sorted([message.value() for message in theirs] + ours) == values


def test_a_command_that_could_not_be_replayed_is_refused(member):
    assert member(instance="i" * 8001).join().error_code == Code.INVALID_REQUEST
    assert member().join().error_code == Code.NONE


def test_members_that_wait_to_join_take_no_room_from_other_replies(member):
    first = member()
    first.join()
    first.sync()
    for _ in range(16):
        waiting = member()
        waiting._fields["protocols"] = [("p", bytes(900_000))]
        waiting.ask_to_join()
    wait_until(
        lambda: (
            len(first.raw.call(admin.DescribeGroupsRequest(version=0, groups=["g"])).groups[0].members) == 17
        ),
        20,
    )


def test_an_offset_past_the_end_is_an_error_for_plaits_client(member, log):
    assert member().commit(5) == Code.NONE
    with pytest.raises(plait.Invalid, match="ends at offset 0"), log.subscribe("t", group="g") as records:
        next(records)
