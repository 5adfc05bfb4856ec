"""A server's full garbage collections, in a process of their own and by a made-up clock."""

import subprocess
import sys

import pytest

SCRIPT = """
import gc, time, weakref
from plait.runtime.system import FULL_COLLECTION_SHARE, ration_full_collections

class Knot:
    def __init__(self):
        self.itself = self

now = worked = 0.0
time.monotonic, time.thread_time = lambda: now, lambda: worked

def take_a_second(phase, info):
    global now, worked
    if phase == "stop":
        worked += 1
        now += 60  # for the rest of it, the process was paused

def serve_wide_requests():
    for _ in range(5):
        request = [[] for _ in range(200_000)]

ration_full_collections()
knot = Knot()
gc.callbacks.insert(0, take_a_second)
gc.collect()
gc.callbacks.remove(take_a_second)
garbage, knot = weakref.ref(knot), None
serve_wide_requests()
print("kept" if garbage() else "freed")
now += 1 / FULL_COLLECTION_SHARE
serve_wide_requests()
print("kept" if garbage() else "freed")
"""


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="its collector may be incremental")
def test_the_next_waits_for_its_share_of_the_time_and_no_longer():
    assert subprocess.check_output([sys.executable, "-c", SCRIPT], text=True).split() == ["kept", "freed"]
