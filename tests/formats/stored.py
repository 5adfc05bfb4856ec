"""The samples' archives, and etcd's keys as a file."""

import tarfile
from contextlib import asynccontextmanager
from pathlib import Path

from plait import Login
from plait.runtime.etcd import Etcd
from plait.runtime.etcd_settings import EtcdSettings

SAMPLES = Path(__file__).with_name("samples")
VERSIONS = sorted(path.name.removesuffix(".tar.xz") for path in SAMPLES.glob("*.tar.xz"))
ADMIN, READER = (Login(user, "only for the samples", tls=False) for user in ("admin", "reader"))


def unpack(version, folder):
    with tarfile.open(SAMPLES / f"{version}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@asynccontextmanager
async def _connected(urls):
    etcd = Etcd(EtcdSettings(urls))
    try:
        yield etcd
    finally:
        await etcd.close()


async def dump_etcd(urls):
    async with _connected(urls) as etcd:
        return {key.decode(): value.hex() for key, value in await etcd.range(b"\0", None, 10_000)}


async def load_etcd(urls, dump):
    async with _connected(urls) as etcd:
        for key, value in dump.items():
            assert await etcd.swap(key.encode(), None, {key.encode(): bytes.fromhex(value)})
