"""What every bucket must do, and what is said when one cannot."""

import asyncio
import subprocess
import sys
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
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


class StrictS3(BaseHTTPRequestHandler):
    """What moto does not play: Object Lock, a race of two puts, and a narrow policy."""

    def do_GET(self):
        if "prefix=mine" in self.path:
            entry = "<Key>mine/there</Key><Size>1</Size><LastModified>2026-01-01T00:00:00Z</LastModified>"
            self.answer(200, f"<ListBucketResult><Contents>{entry}</Contents></ListBucketResult>")
        else:
            self.refuse(403, "AccessDenied")

    def do_PUT(self):
        if not (self.headers["Content-MD5"] or self.headers["x-amz-checksum-sha256"]):
            self.refuse(400, "InvalidRequest")
        elif self.headers["If-None-Match"]:
            self.refuse(409, "ConditionalRequestConflict")
        else:
            self.answer(200, "")

    def do_POST(self):
        error = "<Error><Key>mine/there</Key><Code>AccessDenied</Code><Message>no</Message></Error>"
        self.answer(200, f"<DeleteResult>{error}</DeleteResult>")

    def refuse(self, status, code):
        self.answer(status, f"<Error><Code>{code}</Code></Error>")

    def answer(self, status, body):
        self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", '"1"')
        self.end_headers()
        self.wfile.write(body.encode())


@pytest.fixture
def strict(monkeypatch):
    go_offline(monkeypatch)
    with ThreadingHTTPServer(("127.0.0.1", 0), StrictS3) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield open_bucket(f"s3://bucket?endpoint=http://127.0.0.1:{server.server_port}")
        server.shutdown()


@pytest.mark.parametrize(
    ("key", "error"), [("mine/gone", MissingObject), ("mine/there", BucketError), ("theirs/x", BucketError)]
)
def test_a_refused_read_is_of_a_missing_object_only_if_a_listing_shows_that(strict, key, error):
    with pytest.raises(error):
        asyncio.run(strict.get(key))


def test_a_bucket_with_object_lock_takes_a_put_and_a_conflict_does_not_count_as_an_object(strict):
    asyncio.run(strict.put("mine/new", b"data"))
    with pytest.raises(BucketError, match="ConditionalRequestConflict"):
        asyncio.run(strict.put_if_absent("mine/new", b"data"))


def test_a_deletion_that_is_refused_within_a_reply_of_200_fails(strict):
    with pytest.raises(BucketError, match="AccessDenied"):
        asyncio.run(strict.delete(["mine/there"]))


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
