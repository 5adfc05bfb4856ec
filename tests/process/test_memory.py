"""What a server's process keeps of the memory that it has used."""

import platform
import sys

import psutil
import pytest

import plait
from tests.servers import Server, wait_until

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is about glibc's heap")

WATCHED = """
import atexit, ctypes, plait.cli, plait.runtime.heap
plait.runtime.heap.TRIM_SECONDS = 0.2
atexit.register(ctypes.CDLL(None).malloc_stats)
plait.cli.main()
"""


def test_a_server_has_one_heap_and_gives_back_what_a_burst_took(tmp_path):
    with Server(tmp_path, "--http", "off", command=[sys.executable, "-c", WATCHED]) as server:
        process = psutil.Process(server.process.pid)
        with plait.connect(server.address) as log:
            log.append("t", b"")
            before = process.memory_info().rss
            log.append_many("t", [bytes(4 << 20)] * 10)
            assert len(list(log.read("t"))) == 11
        wait_until(lambda: process.memory_info().rss < before + (5 << 20), 10)
        assert server.stop() == 0
    assert server.output().count("Arena ") == 1
