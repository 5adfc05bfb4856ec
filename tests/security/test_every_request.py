"""Every type of request is tried without a login, and without a grant. A new one must be listed."""

from typing import get_args

import pytest

import plait
from plait.available import messages as a
from plait.client.machines import encoded
from plait.clocks.vector import VectorTime
from plait.cluster.messages import PeerCall
from plait.errors import Denied
from plait.log.queries import Query
from plait.wire import backups as b
from plait.wire import groups as g
from plait.wire import messages as m
from plait.wire import native
from plait.wire import objects as o
from plait.wire import users as u
from plait.wire.counts import GetCounts
from plait.wire.kafka.apis import SERVED, Api
from plait.wire.kafka.codes import Code
from plait.wire.topics import Retention
from tests.clients.raw import batch, metadata_request
from tests.clients.samples import Scene, build, sample_request, set_scene
from tests.clients.test_framing import error_codes
from tests.security.secured import PASSWORD, Line, unique

SECRET = b"the secret value"
SPACE = "objects.default"
# Grants on everything but what the requests name, so that only the exact check can refuse them.
ELSEWHERE = [
    f"manage {kind}:other*" for kind in ("topic", "group", "transaction", "job", "object", "available")
]


@pytest.fixture(scope="module")
def world(secured):
    """A topic, a group, a map, a counter and an open transaction, all called "t" and all the first user's."""
    with secured.connect() as log:
        topic = log.create_topic("t")
        position = log.append("t", SECRET)
        log.map("t").put("k", SECRET)
        log.available.counter("t").add(1)
        log.reset_group("t", "t", to=0)
    with Line(secured.address, secured.ca, secured.new_user("write topic:t")) as owner:
        transaction = owner.ask(m.Begin(77, 0, 600_000))
        yield topic, position, transaction, owner.ask(m.Ping()).log_id
        assert owner.ask(m.End(transaction, commit=True)) is True
    with secured.connect() as log:
        assert [record.value for record in log.read("t")] == [SECRET]
        assert log.describe_topic("t").retention == topic.retention
        assert (log.map("t").get("k", None) is not None) and log.available.counter("t").get() == 1
        assert log.describe_group("t").lag == 1


def with_batch(topic, machine, call):
    command = m.CallMachine(machine, encoded(call), m.Once(1, 1, 1, 0))
    return m.AppendAndDecide(m.OutgoingBatch(topic, 0, memoryview(batch(b"x"))), command)


def forbidden_requests(world):
    topic, _, transaction, log_id = world
    return [
        m.Seek(["t"], None, None, False, False),
        m.Read(["t"], m.Cursor(log_id, 0, None, 0), 0),
        m.Begin(78, 0, 1000, "objects.theirs"),
        m.End(transaction, commit=False),
        m.Abort(SPACE, transaction),
        m.FindMachine("objects.theirs"),
        m.CallMachine("objects.theirs", encoded(o.Inspect(None)), None),
        with_batch("t", "objects.theirs", o.Submit([], None, transaction)),
        with_batch("other", SPACE, o.Submit([o.Commit([], [])], None, transaction)),
        m.DescribeTopics("t"),
        m.FindTopic("t", None, create=False),
        m.FindTopic("new", None, create=True),
        m.CreateTopic("new", 1, 1, Retention()),
        m.ConfigureTopic("t", {"ms": 1}),
        m.DeleteTopic(topic.id),
        m.Trim("t", 1),
        m.Hold("t", "mine", 0),
        m.Hold("t", "job other", 0),
        m.AddShard(1),
        m.FinalizeShard(0),
        m.GetStatus(),
        GetCounts(),
        m.SetServerRole(0, "removed"),
        m.Recover([]),
        b.HoldForBackup(1, 0, tables=True),
        b.ReleaseBackup(1),
        b.GetStateForBackup(1, 1, 0),
        b.ScanForBackup(1, 1, [], True, 0, 1),
        b.GetAvailableForBackup(1, 0),
        u.EditUser(u.UserEdit("someone", None, (u.ADMIN,), 0, 1)),
    ]


def filtered_requests(world):
    """These succeed, and must show nothing of "t"."""
    _, position, _, log_id = world
    return [
        m.Ping(),
        m.Tail(),
        m.ListShards(),
        m.ListMachines(),
        m.DescribeTopics(None),
        m.RecordAt(int(position)),
        m.Seek([], None, 0, False, False),
        m.Read([], m.Cursor(log_id, 0, None, 0), 0),
        m.Read([], m.Cursor(log_id, 0, None, 0), 0, {world[0].id: {0: None}}),
        u.ListUsers(),
        m.CallMachine(g.COORDINATOR, encoded(g.DescribeGroups(None)), None),
        m.CallMachine(SPACE, encoded(o.Inspect(None)), None),
    ]


WHO, TICKET, LIMITS = g.Who("t"), o.Ticket(1, 1), o.QueueLimits()
GET, PUT = o.Get("t", "map", [b"k"]), o.Put("t", "map", [(b"k", None)])
GROUP_CALLS = [
    g.Join(WHO, True, "", "", 10_000, 10_000, "consumer", {"p": b""}),
    g.Sync(WHO, {}),
    g.Beat(WHO),
    g.Leave(WHO),
    g.Commit(WHO, {}),
    g.Commit(g.Who("other"), {"t": {0: g.Committed(1)}}),
    g.GetOffsets("t"),
    g.DescribeGroups("t"),
    g.ResetGroup("t", [], None, None),
    g.ResetGroup("other", ["t"], None, None),
    g.FindOffsets({"t": [0]}, 0, None, False),
    g.IdentifyTopics(["t"]),
    g.DeleteGroup("t"),
]
READS = [GET, o.Scan("t", "map", None), o.Size("t", "map"), o.Remaining("t", 1), o.Leader("t")]
READS += [o.ReadIf([(GET, b"")], None), o.ReadIf([], GET)]
WRITES = [
    PUT,
    o.Swap(PUT, [None]),
    o.Add("t", 1),
    o.CountDown("t", 1),
    o.Enqueue("t", [b""], LIMITS),
    o.Commit([(GET, b"")], []),
    o.Commit([], [PUT]),
    o.Delete("t"),
    o.Acquire("t", "lock", TICKET, False, 1, 1, b""),
    o.Take("t", TICKET, False, LIMITS),
]
OBJECT_CALLS = [
    *(o.Query([read]) for read in READS),
    *(o.Submit([o.Add("other", 1), write], None) for write in WRITES),
    o.Await("t", "latch"),
    o.Watch("t", "map", 0),
    o.AwaitFollowers("t", [b"k"]),
    o.Inspect("t"),
]
# They name no object, and a lease's id is known only to its client.
ON_LEASES = {o.Now, o.OpenLease, o.CloseLease, o.Release, o.Renew, o.Listen}
COUNTER, NOTHING = a.Target("counter", "t"), VectorTime()
AVAILABLE = [
    a.Add(COUNTER, 1),
    a.Insert(a.Target("set", "t"), [b"k"]),
    a.Put(a.Target("map", "t"), b"k", b"v", None, None),
    a.Remove(COUNTER, [b""], None, NOTHING),
    a.Get(COUNTER, b"", NOTHING),
    a.Scan(a.Target("map", "t"), None, NOTHING),
]


def kinds(*lists):
    return {type(one) for some in lists for one in some}


def test_the_tables_have_every_type_of_request(world):
    others = {m.Append, u.Authenticate}
    assert kinds(forbidden_requests(world), filtered_requests(world)) | others == set(
        m.Request.__subclasses__()
    )
    assert kinds(GROUP_CALLS) == set(g.GroupCall.__subclasses__())
    every = {*o.ObjectCall.__subclasses__(), *get_args(o.Write), *get_args(o.Read), o.ReadIf}
    assert kinds(OBJECT_CALLS, READS, WRITES) | ON_LEASES == every
    assert kinds(AVAILABLE) | {a.TakeIds, a.ListObjects} == set(get_args(a.Operation))


def test_a_stranger_gets_nothing_by_plaits_own_calls(secured, world):
    append = m.Append([m.OutgoingBatch("t", 0, memoryview(batch(b"x")))])
    with Line(secured.address, secured.ca) as line:
        for request in [*forbidden_requests(world), *filtered_requests(world), append, a.Apply(AVAILABLE)]:
            assert "needs a login" in str(line.ask(request)), request


def test_a_user_gets_nothing_without_its_grant_by_plaits_own_calls(secured, world):
    calls = [(g.COORDINATOR, call) for call in GROUP_CALLS] + [(SPACE, call) for call in OBJECT_CALLS]
    calls.append((SPACE, o.Submit([o.Commit([], [])], None, world[2])))
    on_machines = [m.CallMachine(name, encoded(call), m.Once(1, 1, 1, 0)) for name, call in calls]
    with Line(secured.address, secured.ca, secured.new_user(*ELSEWHERE)) as line:
        for request in forbidden_requests(world) + on_machines:
            assert isinstance(line.ask(request), Denied), request
        for request in filtered_requests(world):
            reply = line.ask(request)
            assert not isinstance(reply, plait.Error), request
            sent = bytes(native.encode_reply(0, reply))
            assert SECRET not in sent and b"\xa1t" not in sent and b"admin" not in sent, request
        batches = [m.OutgoingBatch(topic, 0, memoryview(batch(b"x"))) for topic in ("t", world[0].id, "none")]
        assert [result.kind for result in line.ask(m.Append(batches)).results] == ["Denied"] * 3
        own = line.ask(m.Begin(79, 0, 1000, SPACE))
        assert line.ask(with_batch("t", SPACE, o.Submit([o.Commit([], [])], None, own))) is None
        allowed = [a.Add(a.Target("counter", "other"), 1), a.ListObjects()]
        *refused, added, listed = line.ask(a.Apply([*AVAILABLE, *allowed])).results
        assert [failure.kind for failure in refused] == ["Denied"] * len(AVAILABLE)
        assert added.cells and [one.name for one in listed.objects] == ["other"]


@pytest.mark.parametrize("family", [PeerCall, Query, a.ExchangeCall])
@pytest.mark.parametrize("grants", [None, ["manage cluster"]])
def test_not_even_an_administrator_may_make_a_servers_calls(secured, family, grants):
    class Any(m.Call[None]):  # the refusal comes before the request is read
        API_KEY = family.API_KEY

    with Line(secured.address, secured.ca, grants and secured.new_user(*grants)) as line:
        assert "only the cluster's own servers" in str(line.ask(Any()))
        assert line.read_frame() is None


LOGIN = {Api.ApiVersions, Api.SaslHandshake, Api.SaslAuthenticate}
# They succeed, and must not name the group or transaction.
KAFKA_FILTERED = {
    Api.FindCoordinator,
    Api.DescribeCluster,
    Api.DescribeAcls,
    Api.ListGroups,
    Api.ListTransactions,
}
REFUSALS = {
    Code.TOPIC_AUTHORIZATION_FAILED,
    Code.GROUP_AUTHORIZATION_FAILED,
    Code.TRANSACTIONAL_ID_AUTHORIZATION_FAILED,
    Code.CLUSTER_AUTHORIZATION_FAILED,
}


def test_a_stranger_gets_nothing_by_kafkas_calls(secured, world):
    for api in map(Api, SERVED.keys() - LOGIN):
        with Line(secured.address, secured.ca) as line:
            line.send(sample_request(api.name, SERVED[api][-1]))
            assert line.read_frame() is None, api


def test_a_user_gets_nothing_without_its_grant_by_kafkas_calls(secured, world, admin):
    with (
        Line(secured.address, secured.ca, secured.new_user(*ELSEWHERE)) as line,
        Line(secured.address, secured.ca, secured.new_user("manage cluster")) as owner,
    ):
        for api in map(Api, SERVED.keys() - LOGIN):
            scene = set_scene(owner, admin, api.name, unique("theirs"))
            for version in SERVED[api]:
                reply = line.call(sample_request(api.name, version, scene))
                if api is Api.FindCoordinator or api not in KAFKA_FILTERED:
                    codes = set(error_codes(reply.to_dict(json=False))) - {Code.NONE}
                    assert codes <= REFUSALS and bool(codes) == (api not in KAFKA_FILTERED), reply
                else:
                    assert "theirs" not in str(reply)
        listed = line.call(build("Metadata", 12, topics=None)).topics
        assert all(topic.name.startswith("other") for topic in listed)
        assert line.describe("t.ordered").error_code == Code.TOPIC_AUTHORIZATION_FAILED
        assert line.fetch("t.ordered", 0).error_code == Code.TOPIC_AUTHORIZATION_FAILED
        assert SECRET in owner.fetch("__ordered", int(world[1])).records
        assert SECRET not in line.fetch("__ordered", int(world[1])).records
        [by_id] = line.call(
            build("Metadata", 12, topics=[{"topic_id": owner.describe("t").topic_id, "name": None}])
        ).topics
        assert (by_id.error_code, by_id.name) == (Code.TOPIC_AUTHORIZATION_FAILED, None)


def test_a_reader_does_not_create_topics(secured, admin):
    name = unique("unmade")
    with Line(secured.address, secured.ca, secured.new_user(f"read topic:{name}")) as line:
        [topic] = line.call(metadata_request(name, create=True)).topics
    assert topic.error_code == Code.UNKNOWN_TOPIC_OR_PARTITION
    assert name not in [topic.name for topic in admin.topics()]


@pytest.mark.parametrize("version", SERVED[Api.SaslAuthenticate])
def test_each_version_of_kafkas_login_works(secured, version):
    def exchange(step):
        return line.call(build("SaslAuthenticate", version, auth_bytes=step.token)).auth_bytes

    with Line(secured.address, secured.ca) as line:
        assert line.call(build("SaslHandshake", 1, mechanism="SCRAM-SHA-256")).error_code == Code.NONE
        line.log_in(secured.new_user(), PASSWORD, exchange)
        assert line.call(sample_request("DescribeCluster", 0, Scene())).error_code == Code.NONE
