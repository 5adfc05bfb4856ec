"""A peer that vanishes without a word does not keep its connection."""

import os
import subprocess
import sys

import pytest

from tests.cluster.nemesis.network import obstacle

SCRIPT = """
import asyncio, socket, subprocess, uvloop
from plait.runtime import system

system.IDLE_SECONDS = system.PROBE_SECONDS = system.PROBES = 1

async def main():
    made, lost = asyncio.Event(), asyncio.Event()

    class Accepted(asyncio.Protocol):
        def connection_made(self, transport):
            self.transport = transport
            made.set()

        def connection_lost(self, error):
            lost.set()

    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    listener = await system.SystemRuntime().listen("127.0.0.1", 0, Accepted)
    with socket.create_connection(("127.0.0.1", listener.port)):
        await made.wait()
        rules = "table ip t { chain c { type filter hook input priority 0; policy drop; }; }"
        subprocess.run(["nft", rules], check=True)
        await asyncio.wait_for(lost.wait(), 30)

uvloop.run(main())
"""


def test_the_connection_of_a_silent_machine_is_closed():
    if reason := obstacle():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    subprocess.run(["unshare", "--net", sys.executable, "-c", SCRIPT], check=True)
