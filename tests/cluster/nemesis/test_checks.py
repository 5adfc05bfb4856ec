"""The checks accept a sound history, and reject each kind of bad one for the right reason."""

import pytest

from tests.cluster.nemesis.checks import violations
from tests.cluster.nemesis.history import Append, History, Read, Seen, Tail


def log_of(*values):
    return [Seen(n, "t", 0, n, b"k", value) for n, value in enumerate(values)]


def sound():
    """b and c overlap, d is refused, e and f are in doubt, and g comes from a Kafka producer."""
    log = log_of(b"a", b"c", b"b", b"e", b"g")
    return History(
        appends=[
            Append("one", "t", b"k", b"a", 0, 1, "acknowledged", 0, (0, 0)),
            Append("one", "t", b"k", b"b", 2, 5, "acknowledged", 2, (0, 2)),
            Append("two", "t", b"k", b"c", 3, 4, "acknowledged", 1, (0, 1)),
            Append("two", "t", b"k", b"d", 6, 7, "refused"),
            Append("two", "t", b"k", b"e", 8, 9),
            Append("two", "t", b"k", b"f", 8, 9),
            Append("kafka", "t", b"k", b"g", 10, 11, "acknowledged", None, (0, 4)),
        ],
        reads=[Read("reader", 1, 6, 7, log[1:3], True), Read("cut short", 0, 12, 13, log[:1], False)],
        tails=[Tail("reader", 4.5, 4.7, 2)],
        final_reads=[Read(server, 0, 20, 21, list(log), True) for server in ("x", "y")],
        fetched={(r.topic, r.partition, r.offset, r.value) for r in log},
    )


def ending_with(*values):
    """Puts these in the place of the log's last record."""

    def damage(history):
        history.fetched = None
        for read in history.final_reads:
            read.records = log_of(b"a", b"c", b"b", b"e", *values)

    return damage


def setting(part, index, **changes):
    def damage(history):
        for name, value in changes.items():
            setattr(getattr(history, part)[index], name, value)

    return damage


def with_a_gap_in_the_offsets(history):
    history.fetched, history.appends[-1].place = None, (0, 5)
    for read in history.final_reads:
        read.records[-1] = read.records[-1]._replace(offset=5)


BAD = [
    ("lost", ending_with()),
    ("lost", setting("tails", 0, began=30, ended=31, position=6)),
    ("duplicate", ending_with(b"g", b"f", b"f")),
    ("phantom", ending_with(b"g", b"z")),
    ("refused but stored", ending_with(b"g", b"d")),
    ("moved", setting("appends", -1, place=(0, 3))),
    ("offsets", with_a_gap_in_the_offsets),
    ("skipped", setting("reads", 1, records=log_of(b"a", b"c", b"b")[::2])),
    ("disagreement", setting("reads", 1, records=log_of(b"f"))),
    ("disagreement", setting("final_reads", 1, records=log_of(b"a", b"c", b"b", b"f", b"g"))),
    ("disagreement", setting("appends", 4, position=0)),
    ("disagreement", lambda history: history.fetched.pop()),
    ("key order", setting("appends", 2, writer="one")),
    ("real-time order", setting("appends", 2, began=4.8, ended=4.9)),
    ("real-time order", setting("tails", 0, began=1.2, ended=1.5)),
    ("stale read", setting("reads", 1, finished=True)),
    ("stale read", setting("final_reads", 1, records=log_of(b"a"))),
    ("stale tail", setting("tails", 0, position=1)),
    ("no progress", lambda history: history.final_reads.clear()),
    ("no progress", lambda history: history.stalls.append("a writer")),
    ("fork", lambda history: history.forks.append("a halt")),
    ("failure", lambda history: history.failures.append("a crash")),
]


def among_other_topics(history):
    """Two records of theirs come before each of its own."""
    history.topics = ("t",)
    for read in (*history.reads, *history.final_reads):
        read.start *= 3
        read.records = [record._replace(position=3 * record.position + 2) for record in read.records]
    for append in history.appends:
        append.position = None if append.position is None else 3 * append.position + 2
    for tail in history.tails:
        tail.position *= 3
    return history


def test_a_sound_history_passes():
    assert list(violations(sound())) == list(violations(among_other_topics(sound()))) == []


@pytest.mark.parametrize(("kind", "damage"), BAD[:1] + BAD[2:])  # a long tail may be of the others' records
def test_a_bad_history_fails_among_other_topics(kind, damage):
    history = sound()
    damage(history)
    assert {found for found, _ in violations(among_other_topics(history))} & {kind, "skipped"}


@pytest.mark.parametrize(("kind", "damage"), BAD, ids=[kind for kind, _ in BAD])
def test_a_bad_history_fails(kind, damage):
    history = sound()
    damage(history)
    assert {found for found, _ in violations(history)} == {kind}
