"""What one user has learnt of another, such as a producer's id or a fence, gives it no power."""

import tracemalloc

import pytest

import plait
from plait.client.machines import encoded
from plait.server.access.permit import Permit
from plait.wire import messages as m
from plait.wire import objects as o
from plait.wire.kafka.codes import Code
from plait.wire.users import User
from tests.clients.samples import build
from tests.clients.test_transactions import Writer
from tests.security.secured import Line, unique


@pytest.fixture
def writing(secured, admin):
    """A Kafka producer, and its topic."""
    admin.create_topic(topic := unique("t"))
    with Line(
        secured.address, secured.ca, secured.new_user("write transaction:x", f"write topic:{topic}")
    ) as line:
        yield Writer(line), topic


@pytest.mark.parametrize("later", [0, 1])
def test_a_transaction_begun_under_another_producers_id_does_not_capture_it(secured, admin, writing, later):
    writer, topic = writing
    with Line(secured.address, secured.ca, secured.new_user("write topic:else")) as other:
        squatting = other.ask(m.Begin(writer.producer, writer.epoch + later, 60_000))
        assert writer.begin(topic) == writer.produce(b"mine", topic) == writer.end(True) == Code.NONE
        other.ask(m.End(squatting, commit=False))
    assert [record.value for record in admin.read(topic)] == [b"mine"]


def test_a_new_transactional_id_cannot_abort_another_producers_transaction(secured, admin, writing):
    writer, topic = writing
    assert writer.begin(topic) == writer.produce(b"mine", topic) == Code.NONE
    name = unique("else")
    fields = {"transactional_id": name, "transaction_timeout_ms": 1000, "producer_epoch": 0}
    with Line(secured.address, secured.ca, secured.new_user(f"write transaction:{name}")) as other:
        for _ in range(2):  # the second looks like a retry
            other.call(build("InitProducerId", 4, producer_id=writer.producer, **fields))
    assert writer.end(True) == Code.NONE
    assert [record.value for record in admin.read(topic)] == [b"mine"]


def test_grants_on_objects_do_not_reach_the_coordinator(secured):
    with Line(secured.address, secured.ca, secured.new_user("write object:*")) as line:
        for request in (m.Begin(1, 0, 1000, "coordinator"), m.FindMachine("coordinator.second")):
            assert isinstance(line.ask(request), plait.Denied)


def test_a_user_who_only_watches_makes_no_namespace(secured, admin):
    there, absent = unique("there"), unique("absent")
    admin.namespace(there).counter("c").add(1)
    with secured.connect(secured.new_user("read cluster")) as log:
        assert [found.name for found in log.namespace(there).objects()] == ["c"]
        log.objects()
        with pytest.raises(plait.Denied):
            log.namespace(absent).objects()


def test_a_group_is_reset_only_for_topics_that_the_user_may_read(secured, admin):
    admin.append(name := unique("hidden"), "unread")
    admin.reset_group(name, name, to=0)
    with secured.connect(secured.new_user(f"write group:{name}")) as log, pytest.raises(plait.Denied):
        log.reset_group(name, to="latest")
    assert admin.describe_group(name).lag == 1


def test_a_follower_of_one_map_cannot_be_spoken_for_through_another(secured, admin):
    space = admin.namespace(name := unique("space"))
    users = (secured.new_user(f"write object:{name}/{own}") for own in ("theirs", "mine"))

    def ask(line, call):
        return line.ask(m.CallMachine(f"{o.OBJECTS}.{name}", encoded(call), None))

    with (
        Line(secured.address, secured.ca, next(users)) as writer,
        Line(secured.address, secured.ca, next(users)) as other,
        space.semaphore("theirs" + o.FOLLOWERS_SUFFIX, 10).hold() as follower,
    ):
        space.map("theirs").put("k", 1)
        ask(other, o.Watch("mine", "map", 0, prefixes=(), follower=follower.fence, wait=False))
        assert bytes(ask(writer, o.AwaitFollowers("theirs", [bytes(encoded("k"))]))) == bytes(encoded(False))


def test_refused_names_are_not_kept():
    permit = Permit(User("nobody", {}, ()))
    tracemalloc.start()
    try:
        assert not any(permit.may_read(f"{number}" * 100_000) for number in range(100))
        assert tracemalloc.get_traced_memory()[0] < 1 << 20
    finally:
        tracemalloc.stop()
