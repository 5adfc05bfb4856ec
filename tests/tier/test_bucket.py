"""What every bucket must do, and what is said when one cannot."""

import asyncio
import subprocess
import sys
from collections import Counter
from random import Random
from types import SimpleNamespace

import pytest

from plait.errors import Invalid
from plait.runtime import bucket as buckets
from plait.runtime.bucket import BucketError, MissingObject, open_bucket
from tests.buckets import go_offline
from tests.simulation.bucket import BucketConnection, Objects


@pytest.fixture(params=["s3", "directory", "simulated"])
def bucket(request, tmp_path):
    if request.param == "simulated":
        network = SimpleNamespace(blocked=set(), kernel=SimpleNamespace(call_later=call_later))
        return BucketConnection(Objects(network, Random(0), Counter()), "server")
    if request.param == "s3":
        return open_bucket(request.getfixturevalue("s3").url.replace("?", "/some/prefix?"))
    return open_bucket(f"file://{tmp_path}/new%20one")


def call_later(seconds, work):
    asyncio.get_running_loop().call_later(seconds, work)


async def listing(bucket, folder=""):
    return sorted([tuple(found) async for found in bucket.list(folder)])


def test_objects_are_put_read_listed_and_deleted(bucket):
    async def main():
        assert await listing(bucket) == []
        await bucket.put("a/b", memoryview(b"0123456789"))
        assert await bucket.put_if_absent("ab/c", b"first")
        assert not await bucket.put_if_absent("ab/c", b"second")
        assert await bucket.get("ab/c") == b"first"
        ranges = [(2, 3), (8, 5), (7, None), (10, 1), (50, 1), (3, 0)]
        assert [await bucket.get("a/b", *each) for each in ranges] == [b"234", b"89", b"789", b"", b"", b""]
        assert await listing(bucket) == [("a/b", 10), ("ab/c", 5)]
        assert await listing(bucket, "a") == [("a/b", 10)]
        await bucket.delete(["never", "a/b"])
        assert await listing(bucket) == [("ab/c", 5)]
        with pytest.raises(MissingObject, match="a/b"):
            await bucket.get("a/b", 0, 1)

    asyncio.run(main())


def test_a_long_listing_is_whole_while_it_is_being_deleted(bucket):
    async def main():
        keys = [f"a/{number:02}" for number in range(20)]
        await asyncio.gather(*(bucket.put(key, b"") for key in keys))
        seen = []
        async for found in bucket.list("a"):
            seen.append(found.key)
            await bucket.delete([found.key])
        assert (sorted(seen), await listing(bucket)) == (keys, [])

    asyncio.run(main())


@pytest.mark.parametrize("method", ["put", "put_if_absent"])
def test_a_file_is_private_and_gets_its_name_only_once_it_is_synced(tmp_path, monkeypatch, method):
    def sync(path):
        synced.append((path.is_file() and path.read_bytes(), (tmp_path / "key").exists()))

    synced = []
    monkeypatch.setattr(buckets, "sync_path", sync)
    asyncio.run(getattr(open_bucket(str(tmp_path)), method)("key", b"data"))
    assert synced == [(b"data", False), (False, True)]
    assert [(path.name, path.stat().st_mode & 0o777) for path in tmp_path.iterdir()] == [("key", 0o600)]


def test_failures_name_the_bucket_and_the_cause(s3, monkeypatch):
    monkeypatch.setattr(buckets, "READ_SECONDS", 0.2)
    monkeypatch.setattr(buckets, "RETRIES", 0)

    async def failure(url):
        with pytest.raises(BucketError) as raised:
            await open_bucket(url).get("key")
        assert raised.value.layer == "bucket"
        return str(raised.value)

    async def main():
        with s3.relay.silent():
            assert await failure(s3.url) == f"cannot read in the bucket {s3.name}: it did not answer in time"
        monkeypatch.setattr(buckets, "READ_SECONDS", 30)
        assert "NoSuchBucket" in await failure(s3.url.replace("?", "-not?"))
        s3.relay.cut()
        assert s3.name in await failure(s3.url)

    asyncio.run(main())


def test_a_reason_holds_no_secret(monkeypatch):
    go_offline(monkeypatch)
    error = OSError("failed with dummy-secret at https://host/key?sig=hunter2 today\nDebug: hunter2")
    assert buckets._reason(error) == "failed with ... at https://host/key today"


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("", "empty"),
        ("ftp://host/path", "is not s3://BUCKET"),
        ("s3:/bucket/backups", "should begin with s3://"),
        ("gs//bucket", "should begin with gs://"),
        ("s3://", "is not s3://BUCKET"),
        ("s3://key:hunter2@bucket", "may not hold credentials"),
        ("s3://bucket?endpoint=http://key:hunter2@127.0.0.1", "may not hold credentials"),
        ("s3://bucket?secret=hunter2", "unknown option"),
        ("s3://bucket?endpoint=127.0.0.1:1", "must begin with"),
        ("s3://bucket?credentials=hunter2", "can only be `machine`"),
        ("s3://bucket", "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"),
        ("gs://bucket", "set GOOGLE_APPLICATION_CREDENTIALS"),
        ("az://container", "set AZURE_STORAGE_ACCOUNT_KEY"),
        (__file__, "cannot be used as a bucket"),
    ],
)
def test_a_bad_url_is_refused_before_any_client_is_made(url, words, monkeypatch):
    go_offline(monkeypatch)
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setattr(buckets, "_connect", lambda *_: pytest.fail("a client was made"))
    with pytest.raises(Invalid, match=words) as raised:
        open_bucket(url)
    assert "hunter2" not in str(raised.value)


def test_a_process_that_ends_right_after_a_call_does_not_abort(tmp_path):
    """One in three did, on a busy machine."""
    program = f"""
import asyncio
from plait.runtime.bucket import open_bucket
asyncio.run(open_bucket({str(tmp_path)!r}).get("a"))
"""
    (tmp_path / "a").write_text("x")
    processes = [subprocess.Popen([sys.executable, "-c", program]) for _ in range(8)]
    assert [process.wait() for process in processes] == [0] * 8
