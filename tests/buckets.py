"""Buckets on moto's S3 server, on loopback and with dummy credentials.

Import the fixtures `moto` and `s3` into a test module or a conftest.py.
"""

import os
import urllib.request
from itertools import count

import pytest

from tests.cache.stores import OFFLINE, Moto, Relay

_numbers = count()


class S3:
    """An empty bucket. `url` passes through `relay`, which a test may cut; `direct_url` does not."""

    def __init__(self, moto, relay):
        self.name = f"s3://bucket-{next(_numbers)}"
        self.relay = relay
        self.url = f"{self.name}?endpoint=http://{relay.address}"
        self.direct_url = f"{self.name}?endpoint={moto.url}"
        create = urllib.request.Request(f"{moto.url}/{self.name.removeprefix('s3://')}", method="PUT")
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(create).close()


def go_offline(patch):
    """Only dummy credentials, for this process and those that it starts."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "GOOGLE_", "AZURE_")) or name.lower().endswith("_proxy"):
            patch.delenv(name)
    for name, value in OFFLINE.items():
        patch.setenv(name, value)


@pytest.fixture(scope="session")
def moto(tmp_path_factory):
    with Moto(tmp_path_factory.mktemp("moto")) as running:
        yield running


@pytest.fixture
def s3(moto, monkeypatch):
    go_offline(monkeypatch)
    with Relay(moto.url.removeprefix("http://")) as relay:
        yield S3(moto, relay)
