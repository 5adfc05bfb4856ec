"""A write past the kernel's cache leaves a file as one through it would."""

import errno
import fcntl
import os
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from plait.runtime import writing
from plait.runtime.writing import PAGE_BYTES, DirectWriter

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has direct writes")


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "STAGE_BYTES", 4 * PAGE_BYTES)
    descriptor = os.open(tmp_path / "file", os.O_RDWR | os.O_CREAT)
    yield descriptor
    os.close(descriptor)


def is_direct(descriptor):
    return bool(fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT)


def test_any_pieces_at_any_place(file):
    dice, writer = random.Random(1), DirectWriter()
    model = bytearray(dice.randbytes(40 * PAGE_BYTES))
    os.pwrite(file, model, 0)

    def size():
        return max(
            0, dice.choice([0, 1, 4, 5]) * PAGE_BYTES + dice.choice([-1, 0, 0, 1, dice.randrange(999)])
        )

    for _ in range(200):
        at, pieces = size(), [dice.randbytes(size()) for _ in range(dice.randrange(5))]
        writer.write(file, at, [dice.choice([bytes, bytearray, memoryview])(piece) for piece in pieces])
        model[at : at + sum(map(len, pieces))] = b"".join(pieces)
        assert os.pread(file, 2 * len(model), 0) == model
    assert not is_direct(file)


def test_a_reader_that_runs_ahead_leaves_no_stale_pages(file, tmp_path):
    writer, data = DirectWriter(), os.urandom(400 * 10_007)
    os.posix_fallocate(file, 0, len(data))
    end = 0

    def read_ahead():
        with (tmp_path / "file").open("rb", buffering=0) as reader:
            while (known := end) < len(data):
                start = max(0, known - 20_000)
                assert os.pread(reader.fileno(), 60_000, start)[: known - start] == data[start:known]

    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(read_ahead)
        try:
            for at in range(0, len(data), 10_007):
                writer.write(file, at, [data[at : at + 10_007]])
                end = at + 10_007
        finally:
            end = len(data)
        reading.result()
    assert os.pread(file, len(data), 0) == data


@pytest.mark.parametrize("outcome", ["refused", "short", "failed"])
def test_when_the_disk_does_not_take_the_pages(file, monkeypatch, outcome):
    writer, data, write = DirectWriter(), os.urandom(3 * PAGE_BYTES), os.pwrite

    def pwrite(descriptor, pages, at):
        if outcome == "short":
            return write(descriptor, pages[:PAGE_BYTES], at)
        raise OSError(errno.EINVAL if outcome == "refused" else errno.EIO, outcome)

    monkeypatch.setattr(os, "pwrite", pwrite)
    if outcome == "failed" and _takes_the_flag(file):
        with pytest.raises(OSError, match="failed"):
            writer.write(file, 7, [data])
    else:
        writer.write(file, 7, [data])
        assert os.pread(file, 2 * len(data), 7) == data
        assert writer.works == (outcome == "short" and _takes_the_flag(file))
    assert not is_direct(file)


def _takes_the_flag(descriptor):
    try:
        os.close(os.open(f"/proc/self/fd/{descriptor}", os.O_RDWR | os.O_DIRECT))
    except OSError:
        return False
    return True
