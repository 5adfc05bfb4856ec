import signal

import pytest

from plait import Record
from plait.cli.tour.trial import checks


def test_the_demo_passes_and_cleans_up(shell):
    out = shell("demo", env={"TMPDIR": str(shell.folder), "PLAIT_SHARDS": "nonsense"})
    assert b"kill -9" in out and b"The order is intact" in out
    assert b"4. The file cache" in out and b"Left out" not in out
    assert not list(shell.folder.iterdir())


def test_the_demo_cleans_up_after_ctrl_c(shell):
    demo = shell.start("demo", env={"TMPDIR": str(shell.folder)})
    assert b"server runs" in demo.stdout.readline()
    demo.send_signal(signal.SIGINT)
    assert (demo.wait(), demo.stderr.read()) == (-signal.SIGINT, b"")
    assert not list(shell.folder.iterdir())


def history(*numbers):
    return [Record(at, "demo", 0, at, None, b"ada #%d" % n, [], 0) for at, n in enumerate(numbers)]


@pytest.mark.parametrize(
    ("read", "followed", "verdicts"),
    [
        ((1, 2), (1, 2), [True, True, True, True]),
        ((1,), (1,), [False, True, True, True]),
        ((1, 2, 2), (1, 2, 2), [True, False, True, True]),
        ((2, 1), (2, 1), [False, True, False, True]),
        ((1, 2), (2, 1), [True, True, True, False]),
    ],
)
def test_the_checks_reject_bad_histories(read, followed, verdicts):
    results = checks({b"ada #1": 0, b"ada #2": 1}, history(*read), history(*followed))
    assert list(results.values()) == verdicts
