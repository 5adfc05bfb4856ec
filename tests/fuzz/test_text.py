"""What people type or write into files is understood, or refused with one of Plait's errors."""

import json
from types import SimpleNamespace

import pytest

from plait.cache.feeds import SqsFeed
from plait.cache.names import names_of
from plait.cli import certificates, config, units
from plait.cli.failures import BadInput
from plait.cli.inputs.formats import Format
from plait.client.login import as_login
from plait.dashboard import messages as http
from plait.dashboard.access import _parse_login
from plait.errors import Invalid
from plait.runtime import bucket
from plait.runtime.etcd_settings import EtcdSettings
from plait.server.access import first_user
from plait.server.kafka import topic_settings
from plait.streams.times import microseconds
from plait.wire.address import Address
from plait.wire.kafka.codes import Refusal
from plait.wire.scram import HASHES, Verifier
from plait.wire.users import parse_grants
from tests.buckets import go_offline
from tests.fuzz.mutations import garbled, garbled_bytes, refused_only_by, rounds

SETTINGS = ["retention.ms=1000", "min.cleanable.dirty.ratio=0.5", "cleanup.policy=compact,delete"]
WORDS = {
    "duration": (units.parse_duration, ["1h30m", "1.5 days", "forever"]),
    "size": (units.parse_size, ["10GB", "1.5 MiB", "4096"]),
    "place": (units.parse_place, ["1200", "10m ago", "2026-03-01T12:00Z", "0001-01-01T00:00+01:00"]),
    "job's duration": (lambda text: microseconds("size", text), ["1h30m", "999999w"]),
    "address": (Address.parse, ["host:9092", "[::1]:0"]),
    "host": (certificates.parse_host, ["*.plait.internal", "10.0.0.1", "::1", "bücher.example"]),
    "etcd": (lambda text: EtcdSettings([text]), ["https://a:2379,[::1]:1"]),
    "grant": (lambda text: parse_grants(*text.partition(" ")[::2]), ["read,write object:a/b*"]),
    "HTTP login": (_parse_login, ["Basic YW5uOnNlY3JldA=="]),
    "setting": (lambda text: topic_settings.checked([text.partition("=")[::2]], 1), SETTINGS),
    "cached path": (
        lambda url: names_of(url.replace("\0", "")),
        ["s3://bucket/a/../b?versionId=1", "plait::file:///a/b", "memory://a"],
    ),
}
VERIFIERS = dict.fromkeys(HASHES, Verifier(bytes(16), 4096, bytes(32), bytes(32)))
FILES = {
    "settings": (config.load, 'data = "~/d"\nshards = 8\nbucket = "cold"\ninsecure = true\n'),
    "login": (as_login, 'user = "a"\npassword = "b"\nca = "~/ca.pem"\ntls = true\n'),
    "first user": (lambda path: first_user.watch(str(path)), first_user.encode("a", VERIFIERS).decode()),
}
INPUTS = {
    "csv": ({"csv": True, "key": "id"}, 'sep=;\nid;"na;me";\n1;"a\n""b";\r\n2;c;\n'),
    "plain csv": ({"csv": True}, "a, b\n1, 2\n"),
    "json": ({"key": "id"}, '{"id": "a\\u00e9", "b": [1, {"c": null}]}\n\n{"id": 1.50}\r\n'),
    "utf-16": ({"encoding": "utf-16"}, "\udcff\udcfea\0\n\0b\0"),
}


@pytest.mark.parametrize(("parse", "samples"), WORDS.values(), ids=WORDS)
def test_words(parse, samples, rng, outcomes):
    for _ in range(rounds(500)):
        with refused_only_by(
            (Invalid, Refusal, http.Refusal), text := garbled(rng.choice(samples), rng), outcomes
        ):
            parse(text)


def test_a_buckets_url(rng, outcomes, monkeypatch):
    go_offline(monkeypatch)
    for maker in ("_connect", "_Directory"):  # so that nothing is made or reached
        monkeypatch.setattr(bucket, maker, lambda *_: None)
    samples = ["s3://bucket/a?region=r&endpoint=http://127.0.0.1:1", "file:///a%20b", "~/a"]
    for _ in range(rounds(500)):
        with refused_only_by(Invalid, url := garbled(rng.choice(samples), rng), outcomes):
            bucket.open_bucket(url)


@pytest.mark.parametrize(("load", "sample"), FILES.values(), ids=FILES)
def test_files(load, sample, rng, outcomes, tmp_path):
    (path := tmp_path / "file").touch(0o600)
    for _ in range(rounds(400)):
        path.write_bytes(data := garbled_bytes(sample, rng))
        with refused_only_by(Invalid, data, outcomes):
            load(path)


@pytest.mark.parametrize(("options", "sample"), INPUTS.values(), ids=INPUTS)
def test_input_to_append(options, sample, rng, outcomes):
    for _ in range(rounds(500)):
        data, step = garbled_bytes(sample, rng), rng.choice([7, 1000])
        with refused_only_by(BadInput, data, outcomes):
            for chunk in Format(**options).chunks(data[at : at + step] for at in range(0, len(data), step)):
                assert chunk.keys is None or len(chunk.keys) == len(chunk.values)


def test_any_notification_from_a_queue_invalidates_something(rng):
    event = {"Records": [{"s3": {"bucket": {"name": "b"}, "object": {"key": "a+b%21"}}}]}
    samples = [json.dumps(event), json.dumps({"Type": "Notification", "Message": json.dumps(event)})]
    feed, found = SimpleNamespace(_url="s3://b"), set()
    for _ in range(rounds(500)):
        [url] = SqsFeed._urls(feed, garbled(rng.choice(samples), rng))
        found.update(names_of(url))
    assert {"s3/b", "s3/b/a b!"} <= found
