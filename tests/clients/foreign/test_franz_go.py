"""The Go client franz-go, which shares no code with the Java client or librdkafka."""

import subprocess

import pytest

from tests.clients.foreign.topics import create_topics, everything

pytestmark = pytest.mark.timeout(600)  # the first build downloads

LINES = [f"key-{n % 7} value-{n}" for n in range(60)]


@pytest.fixture
def franz(franz_program, server):
    """Runs the program in the folder `go`, after it has written LINES to the topic "in"."""

    def run(command, *flags, lines=()):
        done = subprocess.run(
            [franz_program, "-server", server.address, *flags, command],
            input="".join(f"{line}\n" for line in lines),
            stdout=subprocess.PIPE,
            text=True,
            timeout=60,
            check=True,
        )
        return done.stdout.splitlines()

    create_topics(server, "in", "out")
    run("produce", "-to=in", lines=LINES)
    return run


def by_key(lines):
    """Kafka keeps only the order within each key."""
    return sorted(lines, key=lambda line: line.split()[0])


def test_a_group_goes_on_where_it_committed(franz):
    first = franz("consume", "-from=in", "-group=g", "-count=25")
    rest = franz("consume", "-from=in", "-group=g", "-count=35")
    assert by_key(first + rest) == by_key(LINES)


def test_an_aborted_transaction_leaves_neither_records_nor_offsets(franz, server):
    copy = ["copy", "-from=in", "-to=out", "-group=copier"]
    assert franz(*copy, "-count=20") == ["committed: true"]
    assert franz(*copy, "-count=15", "-abort") == ["committed: false"]
    assert franz(*copy, "-count=40") == ["committed: true"]
    assert by_key(franz("consume", "-from=out", "-group=g", "-count=60")) == by_key(LINES)
    assert len(everything(server, "out", "read_uncommitted")) == 75


def test_a_group_reads_all_partitions_in_total_order(franz):
    assert franz("consume", "-from=in.ordered", "-group=g", "-count=25") == LINES[:25]
    assert franz("consume", "-from=in.ordered", "-group=g", "-count=35") == LINES[25:]
