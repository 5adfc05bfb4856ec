"""A real server in this process, with limits small enough to reach in a test."""

from contextlib import contextmanager

import plait
from plait.server.local import ServerThread
from plait.server.settings import Settings
from plait.storage.limits import Limits
from plait.wire.address import Address


@contextmanager
def open_log(data, **limits):
    settings = Settings(Address("127.0.0.1", 0), limits=Limits(**{"upkeep_seconds": 0.02, **limits}))
    server = ServerThread(data, settings)
    try:
        with plait.connect(str(server.address)) as log:
            yield log
    finally:
        server.close()


def stored_bytes(data):
    """The size of the data files, which the rewrite may be replacing meanwhile."""
    while True:
        try:
            return sum(path.stat().st_size for path in data.iterdir())
        except FileNotFoundError:
            continue
