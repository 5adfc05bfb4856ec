"""An etcd on a temporary folder."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import plait
from benchmarks.errors import BenchmarkError
from plait.runtime.local_etcd import LocalEtcd


@contextmanager
def running_etcd(scratch: Path, nodes: int = 3) -> Iterator[tuple[LocalEtcd, Path]]:
    with ExitStack() as stack:
        folder = Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="plait-benchmark-", dir=scratch))
        )
        try:
            etcd = stack.enter_context(LocalEtcd(folder, nodes))
        except plait.Error as error:
            raise BenchmarkError(str(error)) from None
        yield etcd, folder
