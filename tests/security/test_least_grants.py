"""Each request is allowed with the grants that the manual gives for it, and with none fewer or weaker.

`test_every_request.py` shows that the fronts ask; this shows that the answers are right.
"""

from types import SimpleNamespace

import pytest

from plait.available import messages as a
from plait.errors import Denied
from plait.server.access import kafka, native
from plait.server.access.permit import Permit
from plait.wire import groups as g
from plait.wire import messages as m
from plait.wire import objects as o
from plait.wire.batch import TRANSACTIONAL
from plait.wire.counts import GetCounts
from plait.wire.kafka import schemas
from plait.wire.kafka.apis import SERVED, Api
from plait.wire.kafka.codes import Code
from plait.wire.topics import INTERNAL_PREFIX, Retention
from plait.wire.users import User, parse_grants
from tests.clients.raw import altered, batch
from tests.clients.samples import Scene, build, sample_request
from tests.security import test_every_request as every
from tests.security.secured import Line, unique

STATE = SimpleNamespace(
    topics={f"{INTERNAL_PREFIX}objects.old"},
    deleted_topic_ids=(),
    transactions={},
    find=lambda _: SimpleNamespace(name="t"),
)
WEAKER = {"manage": ["write", "read"], "write": ["read"], "read": []}
ELSEWHERE = "manage topic:other"  # so that the user may write somewhere
CURSOR = m.Cursor("log", 0, None, 0)

# "see" is any grant on the thing.
OWN = [
    ("read topic:t", [m.Seek(["t"], None, None, False, False), m.Read(["t"], CURSOR, 0)]),
    ("see topic:t", [m.DescribeTopics("t"), m.FindTopic("t", None, create=False)]),
    ("write topic:t", [m.FindTopic("t", None, create=True), m.CreateTopic("t", 1, 1, Retention())]),
    ("manage topic:t", [m.ConfigureTopic("t", {}), m.DeleteTopic(1), m.Trim("t", 1), m.Hold("t", "mine", 0)]),
    ("read topic:t; write job:j", [m.Hold("t", "job j", 0)]),
    ("read cluster", [m.GetStatus(), GetCounts()]),
    ("manage cluster", [m.AddShard(1), m.FinalizeShard(0), m.SetServerRole(0, "removed"), m.Recover([])]),
    ("read object:new/t", [m.FindMachine("objects.new")]),
    ("see object:old/t", [m.FindMachine("objects.old")]),
    ("write object:t", [m.Begin(1, 0, 1000, every.SPACE), m.Abort(every.SPACE, m.TransactionId(1, 0, 1))]),
]
OF_GROUPS = [
    (
        "write group:t",
        [call for call in every.GROUP_CALLS if type(call) in (g.Join, g.Sync, g.Beat, g.Leave)],
    ),
    ("write group:t; read topic:t", [g.Commit(every.WHO, {"t": {}}), g.ResetGroup("t", ["t"], None, None)]),
    ("read group:t", [g.GetOffsets("t"), g.DescribeGroups("t")]),
    ("manage group:t", [g.DeleteGroup("t")]),
    ("read topic:t", [g.FindOffsets({"t": [0]}, 0, None, False), g.IdentifyTopics(["t"])]),
]
CHANGES = [
    op for op in every.WRITES if not isinstance(op, o.Delete) and op != o.Commit([(every.GET, b"")], [])
]
OF_OBJECTS = [
    ("read object:t", [*every.READS, o.Await("t", "latch"), o.Watch("t", "map", 0), o.Inspect("t")]),
    ("write object:t", [*CHANGES, o.Watch("t", "map", 0, follower=1), o.AwaitFollowers("t", [])]),
    ("write object:t", [o.OpenLease(1, 1000, "owner")]),
    ("manage object:t", [o.Delete("t")]),
]
AVAILABLE = [
    ("read available:t", [op for op in every.AVAILABLE if isinstance(op, a.Get | a.Scan)]),
    ("write available:t", [op for op in every.AVAILABLE if not isinstance(op, a.Get | a.Scan)]),
]
KAFKAS = [
    ("see topic:t", ["ListOffsets", "OffsetForLeaderEpoch", "DescribeConfigs"]),
    ("write topic:t-new", ["CreateTopics"]),
    ("manage topic:t", ["CreatePartitions", "DeleteRecords", "DeleteTopics"]),
    ("manage topic:t", ["AlterConfigs", "IncrementalAlterConfigs"]),
    ("write group:t", ["JoinGroup", "SyncGroup", "Heartbeat", "LeaveGroup"]),
    ("write group:t; read topic:t", ["OffsetCommit", "OffsetDelete"]),
    ("write group:t; read topic:t; write transaction:t", ["TxnOffsetCommit"]),
    ("read group:t", ["OffsetFetch", "DescribeGroups"]),
    ("manage group:t", ["DeleteGroups"]),
    ("write transaction:t", ["InitProducerId", "EndTxn"]),
    ("write transaction:t; write group:t", ["AddOffsetsToTxn"]),
    ("write transaction:t; write topic:t", ["AddPartitionsToTxn"]),
    ("read transaction:t", ["DescribeTransactions"]),
    ("read cluster", ["DescribeLogDirs", "ListPartitionReassignments"]),
]
ANSWERED_IN_PART = {Api.Produce, Api.Fetch, Api.Metadata}


def ask_available(permit, operation):
    for refusal in native.refusals_of(permit, [operation]).values():
        raise refusal.error()


def ask_kafka(permit, call):
    name, version = call
    request = sample_request(name, version, Scene("t"))
    request.with_header(correlation_id=1)
    decoded, _ = schemas.decode_request(Api[name], version, memoryview(request.encode(header=True)))
    kafka.check(permit, STATE, Api[name], decoded)


FRONTS = {
    "own": (OWN, lambda permit, call: native.check(permit, STATE, call)),
    "groups": (OF_GROUPS, lambda permit, call: native.check_machine_call(permit, STATE, g.COORDINATOR, call)),
    "objects": (OF_OBJECTS, lambda permit, call: native.check_machine_call(permit, STATE, every.SPACE, call)),
    "available": (AVAILABLE, ask_available),
    "kafka": (
        [(grants, [(n, v) for n in names for v in SERVED[Api[n]]]) for grants, names in KAFKAS],
        ask_kafka,
    ),
}


def short_of(grant):
    """What is nearly this grant, and must not do instead."""
    action, thing = grant.split()
    yield []
    weaker = ["write"] if action == "read" and thing.startswith("topic") else WEAKER.get(action, [])
    yield from ([f"{other} {thing}"] for other in weaker if (other, thing) != ("write", "cluster"))
    if action != "see" and thing != "cluster":
        yield ["read cluster"]


@pytest.mark.parametrize(("table", "ask"), FRONTS.values(), ids=FRONTS)
def test_a_request_needs_just_its_grants(table, ask):
    def allows(grants, call):
        parsed = [one for grant in grants for one in parse_grants(*grant.replace("see ", "read ").split())]
        try:
            ask(Permit(User("user", {}, tuple(parsed))), call)
        except Denied:
            return False
        return True

    for needed, calls in table:
        grants = needed.split("; ")
        for call in calls:
            assert allows(grants, call), call
            for grant in grants:
                others = [other for other in grants if other != grant]
                assert not [less for less in short_of(grant) if allows([*others, *less, ELSEWHERE], call)], (
                    call,
                    grant,
                )
                if grant.startswith("see "):
                    assert allows([*others, "read cluster"], call), call


def test_the_table_has_each_of_kafkas_calls():
    listed = {Api[name] for _, names in KAFKAS for name in names}
    assert listed | ANSWERED_IN_PART | every.KAFKA_FILTERED | every.LOGIN == SERVED.keys()


def test_kafkas_fetch_needs_read_and_its_produce_needs_write(secured, admin):
    admin.append(topic := unique("t"), "x")
    for action, fetched, produced in [
        ("read", Code.NONE, Code.TOPIC_AUTHORIZATION_FAILED),
        ("write", Code.TOPIC_AUTHORIZATION_FAILED, Code.NONE),
    ]:
        with Line(secured.address, secured.ca, secured.new_user(f"{action} topic:{topic}")) as line:
            assert line.fetch(topic, 0).error_code == line.fetch(f"{topic}.ordered", 0).error_code == fetched
            assert line.produce(topic, batch(b"y")).error_code == produced


def test_a_transactional_batch_needs_the_grant_for_its_id(secured, admin):
    admin.create_topic(name := unique("t"))
    user = secured.new_user(f"write topic:{name}", f"write transaction:{name}")
    with Line(secured.address, secured.ca, user) as line:
        while (given := line.call(sample_request("InitProducerId", 4, Scene(name)))).error_code:
            line.call(build("FindCoordinator", 3, key=name))
        writer = {"transactional_id": name, "producer_id": given.producer_id, "producer_epoch": 0}
        added = writer | {"topics": [{"name": name, "partitions": [0]}]}
        line.call(build("AddPartitionsToTxn", 3, **{f"v3_and_below_{k}": v for k, v in added.items()}))

        def send(sequence, **options):
            data = batch(bytes(2 << 20), producer=given.producer_id, sequence=sequence)  # larger than a call
            return line.produce(name, altered(data, attributes=TRANSACTIONAL), **options).error_code

        refused = Code.TRANSACTIONAL_ID_AUTHORIZATION_FAILED
        assert send(0) == send(0, transactional_id="another") == refused
        assert send(0, transactional_id=name) == Code.NONE
        admin.users.revoke(user, "write", f"transaction:{name}")
        assert send(1, transactional_id=name) == refused
        assert line.produce(name, batch(b"plain"), transactional_id=name).base_offset == 1


def test_one_who_may_write_nowhere_begins_no_transaction():
    reader = Permit(User("user", {}, tuple(parse_grants("read", "topic:*"))))
    with pytest.raises(Denied):
        native.check(reader, STATE, m.Begin(1, 0, 1000))
