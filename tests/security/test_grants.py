"""Each part of the product works with just the grants that the manual gives for it."""

import asyncio
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest

import plait
from plait.cli.mirror import mirror
from plait.wire.kafka.codes import Code
from tests.clients.raw import FOR_EVER_MS, fetch_request
from tests.security.secured import PASSWORD, Line, unique
from tests.servers import PLAIT, wait_until


def environment(secured, user):
    login = {"PLAIT_USER": user, "PLAIT_PASSWORD": PASSWORD, "PLAIT_CA": str(secured.ca)}
    return {"PLAIT_SERVER": secured.address, **login}


def test_a_refusal_names_a_grant_that_would_do_and_no_wider_one(secured):
    with secured.connect(secured.new_user("read topic:other")) as log:
        with pytest.raises(plait.Denied, match="such as `write object:default/NAME`"):
            log.counter("c").add(1)
        with pytest.raises(plait.Denied, match="the grant `write job:totals`"):
            log.append("job.totals.state", "1")


def test_writing_and_reading_are_granted_apart_and_by_prefix(secured, admin):
    stem = unique("orders")
    with (
        secured.connect(secured.new_user(f"write topic:{stem}.*")) as writer,
        secured.connect(secured.new_user(f"read topic:{stem}.eu", f"write group:{stem}")) as reader,
    ):
        writer.append(f"{stem}.eu", "1")
        hidden = writer.append(f"{stem}.us", "2")
        with writer.transaction() as transaction:
            transaction.append(f"{stem}.eu", "3")
            transaction.append(f"{stem}.us", "4")
        with pytest.raises(plait.Denied, match=f"lacks the grant `write topic:{stem}`"):
            writer.append(stem, "5")
        with pytest.raises(plait.Denied), writer.transaction() as transaction:
            transaction.append(f"{stem}.eu", "6")
            transaction.append(stem, "6")
        for refused in (
            lambda: list(writer.read(f"{stem}.eu")),
            lambda: writer.delete_topic(f"{stem}.eu"),
            lambda: reader.append(f"{stem}.eu", "7"),
        ):
            with pytest.raises(plait.Denied):
                refused()
        assert [record.value for record in reader.read()] == [b"1", b"3"]
        assert [topic.name for topic in reader.topics()] == [f"{stem}.eu"]
        assert list(writer.read()) == []
        with pytest.raises(plait.Trimmed):
            reader.record_at(hidden)
        with reader.subscribe(f"{stem}.eu", group=stem) as records:
            assert next(records).value == b"1"
        assert [group.name for group in reader.groups()] == [stem]


def test_objects_work_under_their_own_grants(secured):
    stem = unique("billing")
    user = secured.new_user(f"write object:{stem}/a*", f"write topic:{stem}", f"write available:{stem}")
    with secured.connect(user) as log:
        space = log.namespace(stem)
        with space.lock("a-lock").hold() as held:
            space.map("a-map").put("k", 1, fence=held)
            log.append(stem, "fenced", fence=held)
        space.atomically(lambda tx: (tx.map("a-map").put("k", 2), tx.append(stem, "atomic")))
        space.queue("a-queue").put(1)
        with space.queue("a-queue").take() as item:
            assert item == 1
        log.available.counter(stem).add(2)
        assert space.map("a-map").get("k") == log.available.counter(stem).get() == 2
        assert log.ids(stem).next()
        with pytest.raises(plait.Denied):
            space.map("b-map").get("k")
        with pytest.raises(plait.Denied):
            log.available.counter("else").add(1)


def test_one_refused_operation_does_not_fail_those_batched_with_it(secured):
    stem = unique("shared")
    login = plait.Login(secured.new_user(f"write object:{stem}"), PASSWORD, secured.ca)

    async def main():
        async with plait.aconnect(secured.address, login=login) as log:
            adds = [log.counter(name).add(1) for name in (stem, "not-mine", stem)]
            return await asyncio.gather(*adds, return_exceptions=True)

    first, refused, second = asyncio.run(main())
    assert (first, type(refused), second) == (1, plait.Denied, 2)


def test_a_job_runs_with_its_grant_and_those_on_its_topics(secured, admin, tmp_path):
    name = unique("job")
    admin.append_many(f"{name}-in", [b'{"ts": %d, "user": "a"}' % n for n in range(5)])
    (tmp_path / "job.py").write_text(
        "import polars as pl\nfrom plait.streams import Job, agg\n"
        f"job = Job({name!r})\n"
        f"events = job.source('{name}-in', schema={{'ts': pl.Int64, 'user': pl.String}}, time='ts')\n"
        f"events.key_by('user').window('10s').agg(n=agg.count()).sink('{name}-out')\n"
    )
    user = secured.new_user(f"write job:{name}", f"read topic:{name}-in", f"write topic:{name}-out")
    command = [*PLAIT, "run", tmp_path / "job.py", "--until-end"]
    done = subprocess.run(command, env=environment(secured, user), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [b'"n":5' in record.value for record in admin.read(f"{name}-out")] == [True]


def test_the_cache_works_with_a_grant_on_its_namespace(secured, tmp_path, monkeypatch):
    for name, value in environment(secured, secured.new_user("write object:plait-cache/*")).items():
        monkeypatch.setenv(name, value)
    fs = fsspec.filesystem(
        "plait", target_protocol="file", cache_dir=tmp_path / "cache", skip_instance_cache=True
    )
    for content in (b"old", b"new"):
        fs.pipe(str(tmp_path / "file"), content)
        assert fs.cat(str(tmp_path / "file")) == content
    fs.close()


def test_a_mirror_logs_in_and_works_with_its_grants(secured, admin, plait_log, monkeypatch):
    plait_log.append(topic := unique("copied"), "from afar")
    user = secured.new_user(f"write topic:{topic}", "read,write topic:plait-mirror")
    for name, value in environment(secured, user).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(plait.Denied, match="transaction:plait-mirror-"):
        mirror(plait_log.address, topic, once=True)
    admin.users.grant(user, "write", "transaction:plait-mirror-*")
    mirror(plait_log.address, topic, once=True)
    assert [record.value for record in admin.read(topic)] == [b"from afar"]


def test_a_read_that_waits_does_not_outlast_its_grant(secured, admin):
    topic = unique("feed")
    admin.append(topic, "before")
    user, seen = secured.new_user(f"read topic:{topic}", f"read object:{topic}"), []

    def follow(items):
        try:
            seen.extend(items)
        except plait.Denied as refusal:
            seen.append(refusal)

    with secured.connect(user) as log, Line(secured.address, secured.ca, user) as kafka:
        records, changes = log.subscribe(topic), log.map(topic).watch()
        assert next(records).value == b"before"
        threads = [threading.Thread(target=follow, args=[items], daemon=True) for items in (records, changes)]
        for thread in threads:
            thread.start()
        kafka.send(fetch_request(topic, 1, max_wait_ms=FOR_EVER_MS))
        admin.users.revoke(user, "read", f"topic:{topic}")
        admin.users.revoke(user, "read", f"object:{topic}")
        admin.append(topic, "after")
        admin.map(topic).put("k", "after")
        for thread in threads:
            thread.join(30)
        assert kafka.receive().responses[0].partitions[0].error_code == Code.TOPIC_AUTHORIZATION_FAILED
    assert list(map(type, seen)) == [plait.Denied] * 2


def test_a_lock_does_not_outlast_its_grant(secured, admin):
    name = unique("lock")
    user = secured.new_user(f"write object:{name}", "write object:other")
    with secured.connect(user, lease=2) as log:
        with log.lock(name).hold() as held:
            admin.users.revoke(user, "write", f"object:{name}")
            assert held.lost.wait(10)
        with admin.lock(name).hold(timeout=10), log.lock("other").hold(timeout=10):
            pass


def test_a_worker_that_waits_gets_no_item_once_its_grant_is_gone(secured, admin):
    name = unique("queue")
    user = secured.new_user(f"write object:{name}", "write object:other")
    with secured.connect(user, lease=600) as log, ThreadPoolExecutor() as pool:  # so that it renews nothing
        taking = pool.submit(lambda: log.queue(name).take(timeout=20).__enter__())
        wait_until(lambda: any(found.name == name and found.waiters for found in admin.objects()))
        admin.users.revoke(user, "write", f"object:{name}")
        admin.queue(name).put("secret")
        with pytest.raises(plait.Denied):
            taking.result()
    with admin.queue(name).take(timeout=10) as item:
        assert item == "secret"


@pytest.mark.parametrize("change", ["remove", "set_password"])
def test_a_client_is_refused_once_its_user_or_password_is_gone(secured, admin, change):
    topic = unique("t")
    user = secured.new_user(f"write topic:{topic}")
    with secured.connect(user) as log:
        log.append(topic, "before")
        getattr(admin.users, change)(user, *["another password"] * (change == "set_password"))
        for call in (log.tail, lambda: log.append(topic, "after")):
            with pytest.raises(plait.Denied, match="removed, or has a new password"):
                call()
    assert len(list(admin.read(topic))) == 1


def test_a_user_may_change_its_own_password_and_nothing_else(secured):
    user, other = secured.new_user(), secured.new_user()
    with secured.connect(user) as log:
        assert [found.name for found in log.users.all()] == [user]
        with pytest.raises(plait.Denied):
            log.users.grant(user, "manage", "cluster")
        with pytest.raises(plait.Denied):
            log.users.set_password(other, "another password")
        log.users.set_password(user, "another password")
    secured.connect(user, "another password").close()
