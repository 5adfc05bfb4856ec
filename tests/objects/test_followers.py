"""Followers of a map, for whom a writer can wait."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import plait
from tests.objects.test_locks import program


def test_changes_come_in_pages_and_by_prefix(plait_log):
    m = plait_log.map("m")
    start = m.position()
    m.put_many({"a/1": 1, "b/1": 2, 7: 3, "a/" + "x" * 300: 4})
    assert m.delete_many(["a/1", "b/1", "absent"]) == 2
    page = m.changes(start, prefixes=["a/"])
    assert [(c.key[:3], c.deleted) for c in page.changes] == [("a/1", False), ("a/x", False), ("a/1", True)]
    assert m.changes(page.next, wait=False) == ([], m.position(), False)

    m.put_many({f"b/{n}": bytes(1000) for n in range(600)} | {"a/last": 0})
    assert m.changes(page.next).more
    assert [change.key for change in m.changes(page.next, prefixes="a/").changes] == ["a/last"]
    with pytest.raises(TypeError):
        m.changes(start, prefixes=[1])


def test_a_writer_waits_until_the_followers_of_its_keys_ask_for_more(plait_log, other):
    m, theirs = plait_log.map("m"), other.map("m")
    with theirs.follower() as held:
        start = theirs.changes(0, prefixes=["a/"], follower=held, wait=False).next
        m.put_many({"a/1": 1, "b/1": 1})
        m.wait_for_followers(["b/1"], timeout=10)
        page = theirs.changes(start, prefixes=["a/"], follower=held)
        with pytest.raises(TimeoutError):
            m.wait_for_followers(["a/1"], timeout=0.2)
        theirs.changes(page.next, prefixes=["a/"], follower=held, wait=False)
        m.wait_for_followers(["a/1"], timeout=10)
        assert held.valid
    assert not held.valid
    with pytest.raises(plait.LockLost):
        theirs.changes(start, follower=held)


def test_a_follower_that_has_not_asked_yet_is_waited_for_until_it_leaves(plait_log, other):
    m = plait_log.map("m")
    with ThreadPoolExecutor() as pool:
        with other.map("m").follower():
            m.put("k", 1)
            waiting = pool.submit(m.wait_for_followers, ["k"])
            time.sleep(0.2)
            assert not waiting.done()
        waiting.result(10)


def test_a_hold_is_not_valid_after_a_pause_even_before_the_client_has_run(plait_log):
    code = """
sys.setswitchinterval(100)  # so that the client's thread cannot run first
with log.map("m").follower() as held:
    print(held.valid)
    import ctypes, signal
    ctypes.PyDLL(None).kill(os.getpid(), signal.SIGSTOP)  # without letting other threads run
    state = held.valid, held.lost.is_set()
    print(*state)
"""
    with program(plait_log.address, code) as child:
        assert child.stdout.readline().strip() == "True"
        plait_log.map("m").put("k", 1)
        plait_log.map("m").wait_for_followers(["k"], timeout=30)
        child.send_signal(signal.SIGCONT)
        assert child.stdout.readline().strip() == "False False"
