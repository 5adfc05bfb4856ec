"""What a server's process keeps of the memory that it has used."""

import platform
import sys

import pytest

import plait
from tests.servers import Server

LISTING_HEAPS = (
    "import atexit, ctypes, plait.cli; atexit.register(ctypes.CDLL(None).malloc_stats); plait.cli.main()"
)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc has a heap for each thread")
def test_the_threads_of_a_server_share_one_heap(tmp_path):
    with Server(tmp_path, "--http", "off", command=[sys.executable, "-c", LISTING_HEAPS]) as server:
        with plait.connect(server.address) as log:
            log.append("t", bytes(500_000))
        assert server.stop() == 0
    assert server.output().count("Arena ") == 1
